"""The termination message of a pod that validates a fleet."""

from gpuvalidate.fleet.summary import Fleet
from gpuvalidate.text import some_of
from gpuvalidate.writers.fleet_terminal import with_nodes
from gpuvalidate.writers.termination import SIGNATURE as SIGNATURE
from gpuvalidate.writers.termination import within_limit


def render(fleet: Fleet) -> str:
    lines = ["; ".join([f"{fleet.verdict.upper()} {fleet.headline}", *fleet.reservations])]
    if fleet.nodes and not fleet.kernels.shortfall:
        lines.append(f"NOTE {fleet.kernels.summary}")
    lines += [f"UNDECIDED {problem}" for problem in fleet.problems]
    if fleet.dry_run:
        lines += [f"DRY RUN {with_nodes(text, nodes)}" for text, nodes in fleet.gating.items()]
    for group in fleet.causes:
        lines += [f"FAIL {group.code}: {group.summary} [{some_of(group.nodes) or 'fleet'}]"]
        lines += [*(f"  {line}" for line in group.evidence[:1]), f"  Fix: {group.fix}"]
    lines += [f"UNDECIDED {why} [{some_of(nodes)}]" for why, nodes in fleet.undecided.items()]
    lines += [f"LEFT OUT {why} [{some_of(nodes)}]" for why, nodes in fleet.left_out.items()]
    lines += [f"WARN {group.code}: {group.summary} [{some_of(group.nodes)}]" for group in fleet.warnings]
    lines += [f"SKEW {skew.key}: {', '.join(skew.versions)}" for skew in fleet.skew_to_show]
    return within_limit(lines)

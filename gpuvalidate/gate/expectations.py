"""Tell a wrong expectation from a lost part: a node that once met `expect-ports: 8`, and now does not, lost a port.

What a node has met is a list of texts such as `expect-ports=8`. Each gate keeps one for each node.
"""

from collections.abc import Collection

from gpuvalidate.gate.flaws import Flaw, option_of
from gpuvalidate.report.model import Expectation, Report

COUNTS = ("expect-gpus", "expect-ports")
MOST_REMEMBERED = 30


def met_after(met: Collection[str], report: Report) -> list[str]:
    """Return what the node has ever met, with what this report shows. Of a count, only the highest is kept."""
    stated = [each.stated for each in report.expectations if _is_met(each, report)]
    kept: list[str] = []
    for new in [*met, *stated, *_counts_in(report)]:
        if not any(_includes(old, new) for old in kept):
            kept = [old for old in kept if not _includes(new, old)] + [new]
    return kept[-MOST_REMEMBERED:]


def was_never_met(flaw: Flaw, met: Collection[str]) -> bool:
    """Whether the flaw comes from an expectation that may simply be wrong."""
    if not flaw.expected:
        return False
    if flaw.warning:  # the node has more than was expected
        return flaw.expected not in met
    return not any(_includes(each, flaw.expected) for each in met)


def is_withdrawn(flaw: Flaw, report: Report, met: Collection[str]) -> bool:
    """Whether the config file that asked for what the node never had has stopped asking."""
    if not flaw.config or flaw.config != report.config or not was_never_met(flaw, met):
        return False
    option = option_of(flaw.expected)
    if option in report.configured or option in (option_of(each.stated) for each in report.expectations):
        return False  # another value may be expected now, so the check must pass
    unasked = ("not-applicable", "not-selected")
    return any(result.id in flaw.checks and result.skip_kind in unasked for result in report.checks)


def _is_met(expectation: Expectation, report: Report) -> bool:
    statuses = {result.status for result in report.checks if result.id in expectation.checks} - {"skipped"}
    return bool(statuses) and statuses <= {"passed", "warned"}


def _counts_in(report: Report) -> list[str]:
    """Return the counts that the node meets, whether or not anybody expects them yet."""
    seen = report.seen
    counts = []
    if seen.gpu_count is not None:
        counts.append(f"expect-gpus={seen.gpu_count}")
    if seen.adapters:
        ports = [port for adapter in seen.adapters if adapter.for_jobs for port in adapter.ports]
        counts.append(f"expect-ports={sum(port.state == 'ACTIVE' for port in ports)}")
    return counts


def _includes(met: str, expected: str) -> bool:
    """Whether a node that met the first has also met the second. One that had 8 ports has had 7."""
    option, _, had = met.partition("=")
    other_option, _, wanted = expected.partition("=")
    if option == other_option and option in COUNTS and had.isdecimal() and wanted.isdecimal():
        return int(had) >= int(wanted)
    return met == expected

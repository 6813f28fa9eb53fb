"""gpuvalidate demo [NAME]: the real checks, on captures of simulated nodes, and the summary of a simulated fleet."""

import os
import shlex
import sys

from gpuvalidate import signals
from gpuvalidate.api import values
from gpuvalidate.commands.shared.node_reports import reports_in
from gpuvalidate.commands.shared.replaying import judge, load_built_in_validators
from gpuvalidate.errors import unknown
from gpuvalidate.fleet.summary import summarize
from gpuvalidate.inputs.replay import open_replay
from gpuvalidate.options.parser import Parser
from gpuvalidate.report.model import Report
from gpuvalidate.run.engine.catalog import BUILT_IN
from gpuvalidate.writers import fleet_terminal, terminal
from gpuvalidate.writers.files import write_stream
from gpuvalidate.writers.style import BOLD, CYAN, DIM, Style

# scripts/make_demo.py makes a capture for each.
STORIES = {
    "healthy": "A healthy node with eight H100s",
    "nested": "A container passed its driver mounts on to a nested one",
    "jail": "Nodes with drivers 535 and 550 share one jail, and here nvidia-smi exits 12",
    "reboot": "CentOS 7 has rebooted, and no container starts, not even the driver's",
    "libc": "nvidia-smi crashes in a container on a Tesla P4. And can that GPU time-slice?",
    "flatcar": "Flatcar, where modprobe cannot find the loaded modules and /dev/char has no links",
    "pytorch": "The node is sound, and the image has PyPI's default PyTorch",
}
FLEET = "fleet"  # its file holds the nodes' reports
FLEET_STORY = "Eight new nodes pass a load test, but one GPU is slower than its peers"
NAMES = [*STORIES, FLEET]


def capture_path(name: str) -> str:
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "demo", f"{name}.json.gz")


def replay(name: str) -> Report:
    """Judge one demo's capture. A site's own validators are left out, as they would find none of their facts in it."""
    return judge(open_replay(capture_path(name)), name, only=BUILT_IN)


def main(arguments: list[str]) -> int:
    parser = Parser("gpuvalidate demo", "Show the reports of simulated nodes. Needs no GPU and no root.")
    parser.add_argument("name", metavar="NAME", nargs="?", help=f"only one of: {', '.join(NAMES)}")
    chosen = parser.parse_args(arguments).name
    names = NAMES
    if chosen:
        names = [values.name(chosen)]
    if names[0] not in NAMES:
        raise unknown("demo", names[0], NAMES)

    load_built_in_validators()
    style = Style.of(sys.stdout, os.environ)
    for name in names:
        story = _story(name, style)
        if signals.received():
            return 3
        if not write_stream(sys.stdout, story):
            return 0  # the reader, such as head, has seen enough
    write_stream(sys.stdout, style.paint(_hint(names), DIM) + "\n")
    return 0


def _hint(names: list[str]) -> str:
    """Return the closing line: what to try next."""
    if len(names) > 1:
        return "To judge this machine: gpuvalidate"
    path = shlex.quote(capture_path(names[0]))
    if names == [FLEET]:
        return f"See its plots: gpuvalidate merge {path} --html fleet.html"
    return f"Try any option on it: gpuvalidate --replay {path}"


def _story(name: str, style: Style) -> str:
    """Return one demo's title and report."""
    if name == FLEET:
        return _fleet_story(style)
    report = replay(name)
    lines = style.block(f"== {name} (simulated): ", CYAN, STORIES[name], BOLD)
    lines += ["", terminal.render(report, style)]
    if name == "libc":
        lines += _time_slicing(report, style)
    return "\n".join([*lines, ""])


def _fleet_story(style: Style) -> str:
    fleet = summarize(reports_in(capture_path(FLEET), problems=[]))
    lines = style.block(f"== {FLEET} (simulated, with made-up figures): ", CYAN, FLEET_STORY, BOLD)
    return "\n".join([*lines, "", fleet_terminal.render(fleet, style), ""])


def _time_slicing(report: Report, style: Style) -> list[str]:
    """A sentence for each GPU model on whether it can be shared."""
    verbs = {True: "can", False: "cannot"}
    lines = []
    for model, features in report.seen.gpu_features.items():
        shared, adjusted = verbs[features.time_slicing], verbs[features.set_time_slice]
        text = f"{shared} be shared by time-slicing, and the slice's length {adjusted} be set"
        lines += [*style.block(f"{model}: ", CYAN, text), ""]
    return lines

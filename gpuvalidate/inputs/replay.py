"""Open a file that stands for a node: a capture, a bug report or the output of nvidia-smi."""

import functools
from typing import Any

from msgspec import Struct

from gpuvalidate.capture.file import Capture, capture_from
from gpuvalidate.errors import UsageError
from gpuvalidate.inputs import kinds
from gpuvalidate.inputs.hosts import first_complaint, only_host
from gpuvalidate.inputs.reading import Input, read_input
from gpuvalidate.node.access.facts import Malformed
from gpuvalidate.report.model import CAPTURE
from gpuvalidate.writers import json

CUT_SHORT = "The file is cut short, so it cannot show that the node is sound"
SMI_BROKE_OFF = "nvidia-smi was run, but its answer is missing or stops halfway, so the GPUs may not work"
SMI_NOT_RUN = "The file holds no answer from nvidia-smi, so nothing shows that the GPUs work"
HOST_FAILED = "The file also says that the command failed on a host"
PROBLEMS = (CUT_SHORT, SMI_BROKE_OFF, SMI_NOT_RUN, HOST_FAILED)
OUR_KINDS = "a file from gpuvalidate capture"
WRITER_SECONDS = 2


class Replay(Struct, kw_only=True):
    """What a file says about a node."""

    facts: dict[str, Any]  # as Facts takes them
    source: str  # the kind of file
    notices: list[str] = []  # what a reader should know of the file
    problems: list[str] = []  # why the file cannot give a pass, such as that it is cut short
    capture: Capture | None = None

    @property
    def is_cut_short(self) -> bool:
        return CUT_SHORT in self.problems


@functools.lru_cache(maxsize=1)
def open_replay(path: str) -> Replay:
    """Read and parse a file once, since stdin or a pipe cannot be read again. Raises UsageError."""
    given = only_host(read_input(path, writer_seconds=WRITER_SECONDS))
    if replay := from_nvidia_tools(given):
        if first_complaint(given.data):
            replay.problems.append(HOST_FAILED)
        return replay
    if not kinds.is_json(given.whole()):
        raise kinds.refusal(given.name, given.data, OUR_KINDS)
    content = json.load(given.data, given.name)
    if capture := capture_from(content, given.name):
        return from_capture(capture)
    if isinstance(content, dict) and "schema" in content:
        raise UsageError(f"{given.name} is not a capture, and seems to be a JSON report. {kinds.accepted(OUR_KINDS)}")
    raise kinds.refusal(given.name, given.data, OUR_KINDS)


def from_capture(capture: Capture) -> Replay:
    replay = Replay(facts=capture.facts, source=CAPTURE, capture=capture)
    if capture.report.is_from_nvidia_tools:  # a capture of another file shows no more than that file
        replay.source = capture.report.source
        said = capture.report.problems + capture.report.notices  # release 0.1.0 only noted that nvidia-smi was not run
        replay.problems = [sentence for sentence in said if sentence in PROBLEMS]
        replay.notices = [notice for notice in capture.report.notices if notice not in replay.problems]
    return replay


def from_nvidia_tools(given: Input) -> Replay | None:
    """The replay of a bug report or of nvidia-smi's output. None for any other file. Raises UsageError."""
    kind = kinds.nvidia_kind(given.data)
    if not kind:
        return None
    # Imported here, so that a live run does not pay for the parsers.
    from gpuvalidate.inputs.importing import import_file

    try:
        imported = import_file(given, kind)
    except Malformed as error:
        raise UsageError(f"{given.name} seems to be from {kind}, but {error}") from None
    replay = Replay(facts=imported.facts, source=kind, notices=imported.notices)
    if given.damaged or not imported.whole:
        replay.problems.append(CUT_SHORT)
    elif imported.smi_broke_off:
        replay.problems.append(SMI_BROKE_OFF)
    elif imported.smi_not_run:
        replay.problems.append(SMI_NOT_RUN)
    return replay

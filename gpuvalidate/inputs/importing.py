"""Turn a bug report or nvidia-smi's output into facts."""

import os
import re
from typing import Any, NamedTuple

from gpuvalidate.inputs import kinds
from gpuvalidate.inputs.bug_report.facts import record_bug_report
from gpuvalidate.inputs.bug_report.sections import Sections
from gpuvalidate.inputs.reading import Input
from gpuvalidate.inputs.recording import Recording
from gpuvalidate.inputs.smi.survey import read_output
from gpuvalidate.node.access.formats import decode
from gpuvalidate.node.probes.nvml import Nvml, printed_survey
from gpuvalidate.node.system.machine import host_name
from gpuvalidate.report.inventory import ONLY_SOME_LISTED


class Imported(NamedTuple):
    facts: dict[str, Any]
    whole: bool  # the file is not cut short
    notices: list[str]
    smi_broke_off: bool = False  # in a bug report, nvidia-smi gave neither a whole answer nor an error
    smi_not_run: bool = False  # as under --safe-mode, or where it is not installed


def import_file(given: Input, kind: str) -> Imported:
    """The facts in a file of one of NVIDIA's kinds. Raises Malformed."""
    recording = Recording()
    recording.add(host_name, value=given.host or _name_of_file(given.name))  # a bug report has the real one
    if kind == kinds.BUG_REPORT:
        report = Sections(given.data)
        output = record_bug_report(recording, report)
        whole = report.whole
    else:
        output = read_output(decode(given.data))
        whole = output.whole
    if output.survey:
        recording.add(printed_survey, value=output.survey)
    if not whole:
        return Imported(recording.facts, whole, notices=[])
    if not output.whole:
        return Imported(recording.facts, whole, notices=[], smi_broke_off=True)
    if not output.survey:
        return Imported(recording.facts, whole, notices=[], smi_not_run=True)
    return Imported(recording.facts, whole, _notices(output.survey))


def _name_of_file(path: str) -> str:
    """The file's name without its endings, which stands for the node's."""
    if path.startswith(("/dev/fd/", "/proc/self/fd/")):  # as the shell's <(...) gives
        return f"pipe-{os.path.basename(path)}"
    return re.sub(r"(?<=.)(\.(txt|xml|log|out))?(\.gz)?$", "", os.path.basename(path))


def _notices(survey: Nvml) -> list[str]:
    """What a reader should know of nvidia-smi's answer in a whole file."""
    if survey.is_partial:
        return [f"{ONLY_SOME_LISTED} {len(survey.gpus)} of {survey.attached} attached GPUs; the rest are not judged"]
    return []

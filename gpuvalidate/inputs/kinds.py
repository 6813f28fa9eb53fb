"""Tell by its content what kind of file this is."""

import codecs
import re

from gpuvalidate.errors import UsageError

# The values of Report.source, beside CAPTURE.
BUG_REPORT = "nvidia-bug-report.log"
SMI_TEXT = "nvidia-smi -q"
SMI_XML = "nvidia-smi -q -x"

HEAD = 1 << 14  # a file shows its kind within this many bytes
BUG_REPORT_START = b"Start of NVIDIA bug report log file"
NVIDIA_MARKS = (b"=NVSMI LOG=", b"<nvidia_smi_log>", BUG_REPORT_START)
JSON_START = re.compile(rb'\s*(\{\s*["}]|\[\s*[\[{\]"])')
FLEET_REPORT_START = re.compile(rb'\{\s*"schema": \d+,\s*"kind": "fleet"')
SMI_TEXT_START = re.compile(rb"=NVSMI LOG=|^Attached GPUs +:", re.MULTILINE)
# How the errors start that nvidia-smi prints in place of its answer.
SMI_ERRORS = (
    b"Failed to initialize NVML",
    b"NVIDIA-SMI has failed",
    b"NVIDIA-SMI couldn't find",
    b"No devices were found",
    b"Unable to determine the device handle",
    b"Unable to determine the number of available GPUs",
)
SMI_ERROR_START = re.compile(rb"(.*nvidia-smi.*\n)?\s*(%b)" % b"|".join(SMI_ERRORS))  # a shell's prompt may be first
PICTURE = rb"\A(\x89PNG|\xff\xd8\xff|%PDF)"
# Files that people send by mistake. The first match counts.
OTHER_KINDS = {
    rb"\A\s*\Z": "empty",
    rb"\A(PK\x03\x04|\xfd7zXZ|BZh\d|\x28\xb5\x2f\xfd|\x1f\x8b|(?s:.{257})ustar)": "an archive, which you must unpack",
    PICTURE: "a picture or a PDF",
    rb"\0": "binary data",
    rb"\| NVIDIA-SMI \d": "the table that nvidia-smi prints without -q",
    rb"(?m)^GPU \d+: .*\(UUID: ": "the list that nvidia-smi prints for -L or nvlink",
    rb"(?i)<!DOCTYPE html|<html": "a web page",
    rb"\A\s*<": "XML from another program",
    rb"(?m)^\[ *\d+\.\d+\] | kernel: ": "a kernel log",
    rb"\A[^\n,]+(, [^\n,]+)+\r?\n": "CSV, such as nvidia-smi --query-gpu prints",
    rb"nvidia-smi.{0,20}not found": "a shell's message that nvidia-smi is not installed",
}


def is_bug_report(data: bytes) -> bool:
    return BUG_REPORT_START in data[:HEAD]


def is_fleet_report(data: bytes) -> bool:
    return bool(FLEET_REPORT_START.match(_head(data)))


def has_nvidia_output(data: bytes, start: int = 0) -> bool:
    """Whether a bug report or nvidia-smi's output begins anywhere from `start` on."""
    return any(data.find(mark, start) >= 0 for mark in NVIDIA_MARKS)


def is_json(data: bytes) -> bool:
    return bool(JSON_START.match(_head(data)))


def nvidia_kind(data: bytes) -> str | None:
    """BUG_REPORT, SMI_XML or SMI_TEXT. None for a file that NVIDIA's tools did not write."""
    head = _head(data)
    if is_json(head):  # a capture may quote any of the marks below
        return None
    if is_bug_report(head):
        return BUG_REPORT
    if b"<nvidia_smi_log" in head or b"<!DOCTYPE nvidia_smi_log" in head:
        return SMI_XML
    if SMI_TEXT_START.search(head) or SMI_ERROR_START.match(head):
        return SMI_TEXT
    return None


def refusal(name: str, data: bytes, our_kinds: str) -> UsageError:
    """The error for any other file: what it seems to be, and what is accepted."""
    head = _head(data)
    seems = next((words for mark, words in OTHER_KINDS.items() if re.search(mark, head)), "some other text")
    if is_json(head):
        seems = "JSON of another kind"
    return UsageError(f"{name} is not from gpuvalidate, and seems to be {seems}. {accepted(our_kinds)}")


def accepted(our_kinds: str) -> str:
    """A sentence that lists what a command reads. `our_kinds` are those of them that gpuvalidate writes."""
    return f"Give {our_kinds}, nvidia-bug-report.log[.gz], or the output of nvidia-smi -q or nvidia-smi -q -x"


def _head(data: bytes) -> bytes:
    return data[:HEAD].removeprefix(codecs.BOM_UTF8)

"""The errors that nvidia-smi prints in place of its answer, or before it."""

import re

import pynvml

from gpuvalidate.inputs.smi.layout import ADDRESS
from gpuvalidate.inputs.smi.values import RETURN_CODES
from gpuvalidate.node.probes.answers import Failure
from gpuvalidate.node.probes.nvml import Gpu, sysfs_address

NO_DEVICES = re.compile(r"^ *No devices were found", re.MULTILINE)
SENTENCES = {
    "NVIDIA-SMI has failed because it couldn't communicate with": pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    "NVIDIA-SMI couldn't find": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
}
NOT_STARTED = re.compile(
    r"^ *(?:Failed to initialize NVML|Unable to determine the number of available GPUs): (.*)", re.MULTILINE
)
# Drivers write `GPU 0000:0f:00.0`, `GPU0000:0F:00.0`, `GPU2: 0000:0F:00.0` or `GPU2`.
NO_HANDLE = re.compile(
    rf"Unable to determine the device handle for GPU ?(?:(?P<index>\d{{1,3}}): )?(?:(?P<address>{ADDRESS}): )?"
    r"(?P<reason>.*)",
    re.IGNORECASE,
)


def start_failure(text: str) -> Failure | None:
    """Why NVML did not start, if it did not."""
    if found := NOT_STARTED.search(text):
        return _failure(found[1])
    for sentence, code in SENTENCES.items():
        if found := re.search(rf"^ *({sentence}.{{0,80}}?)(\. |$)", text, re.MULTILINE):
            return Failure("nvidia-smi", code, found[1])
    return None


def stops_inside_an_error(text: str) -> bool:
    """Whether the text ends with only the first part of a reason why NVML did not start."""
    found = NOT_STARTED.search(text)
    if not found or found.end() < len(text) or found[1].lower() in RETURN_CODES:
        return False
    return any(words.startswith(found[1].lower()) for words in RETURN_CODES)


def unreachable_gpus(text: str) -> list[Gpu]:
    """The GPUs that nvidia-smi counted but could not open."""
    gpus = {}
    for line in NO_HANDLE.finditer(text):
        index = address = None
        if line["index"]:
            index = int(line["index"])
        if line["address"]:
            address = sysfs_address(line["address"])
        gpus[index, address] = Gpu(index=index, address=address, failure=_failure(line["reason"]))
    return list(gpus.values())


def _failure(reason: str) -> Failure:
    """Return the Failure for an error that nvidia-smi printed.

    `reason` may go on with advice, as in `GPU is lost. Reboot the system`.
    """
    words = reason.partition(".")[0].strip()[:200]
    return Failure("nvidia-smi", RETURN_CODES.get(words.lower()) or pynvml.NVML_ERROR_UNKNOWN, words)

"""What nvidia-smi -q prints, or its error in place of that."""

import re

from gpuvalidate.inputs.kind import Kind, Shows
from gpuvalidate.inputs.nvidia import replay_of_smi

ERRORS = (
    b"Failed to initialize NVML",
    b"NVIDIA-SMI has failed",
    b"NVIDIA-SMI couldn't find",
    b"No devices were found",
    b"Unable to determine the device handle",
    b"Unable to determine the number of available GPUs",
)
ANSWER = re.compile(rb"=NVSMI LOG=|^Attached GPUs +:", re.MULTILINE)
ERROR = re.compile(rb"(.*nvidia-smi.*\n)?\s*(%b)" % b"|".join(ERRORS))  # a shell's prompt may be first

KIND = Kind(
    name="the output of nvidia-smi -q",
    shows=Shows.FACTS,
    marks=(b"=NVSMI LOG=", b"Attached GPUs"),
    errors=ERRORS,
    recognize=lambda given: ANSWER.search(given.plain_head) or ERROR.match(given.plain_head),
    open=lambda given: [replay_of_smi(given, "nvidia-smi -q")],
)

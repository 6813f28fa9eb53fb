"""What nvidia-smi -q -x prints."""

from gpuvalidate.inputs.kind import Kind, Shows
from gpuvalidate.inputs.nvidia import replay_of_smi

KIND = Kind(
    name="the output of nvidia-smi -q -x",
    shows=Shows.FACTS,
    marks=(b"<nvidia_smi_log", b"<!DOCTYPE nvidia_smi_log"),
    open=lambda given: [replay_of_smi(given, "nvidia-smi -q -x")],
    order=48,  # an error may stand above it, as above the text
)

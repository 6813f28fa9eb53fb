"""A GPU's Fabric section, as NVML's numbers."""

import contextlib
from xml.etree.ElementTree import Element

import pynvml

from gpuvalidate.inputs.smi.values import RETURN_CODES, Absent, choice, printed, text, total

STATES = {
    "not started": pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED,
    "in progress": pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS,
    "completed": pynvml.NVML_GPU_FABRIC_STATE_COMPLETED,
}
# Each of these conditions has two bits in the health mask, and all use the same two values.
TRUE = pynvml.NVML_GPU_FABRIC_HEALTH_MASK_DEGRADED_BW_TRUE
FALSE = pynvml.NVML_GPU_FABRIC_HEALTH_MASK_DEGRADED_BW_FALSE
CONDITION_VALUES = {"true": TRUE, "degraded": TRUE, "false": FALSE, "full": FALSE}
CONDITION_SHIFTS = {
    "bandwidth": pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_DEGRADED_BW,
    "route_recovery_in_progress": pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_RECOVERY,
    "route_unhealthy": pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY,
    "access_timeout_recovery": pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ACCESS_TIMEOUT_RECOVERY,
}
# The mask's bits for an incorrect configuration, by a word that nvidia-smi prints.
CONFIGURATIONS = {
    "none": pynvml.NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_NONE,
    "guid": pynvml.NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_INCORRECT_SYSGUID,
    "chassis": pynvml.NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_INCORRECT_CHASSIS_SN,
    "partition": pynvml.NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_NO_PARTITION,
    "nvlink": pynvml.NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_INSUFFICIENT_NVLINKS,
    # The oldest pynvml that we allow has no names for these.
    "firmware": 6,
    "location": 7,
}
CONFIGURATION_UNKNOWN = 15
CONFIGURATION_SHIFT = pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_INCORRECT_CONFIGURATION


def state(gpu: Element) -> int | None:
    return choice(gpu, STATES, "fabric/state")


def status(gpu: Element) -> int | None:
    """The return code of the GPU's registration. Here an error is the value, and not a query that failed."""
    words = printed(gpu, "fabric/status").lower().removeprefix("nvml_error_").removeprefix("nvml_").replace("_", " ")
    if words in ("", "n/a"):
        return None
    return int(RETURN_CODES.get(words, pynvml.NVML_ERROR_UNKNOWN))


def health(gpu: Element) -> int | None:
    """NVML's health mask."""
    text(gpu, "fabric/health")  # raises if the section is absent, or is one error
    parts = []
    for name, shift in CONDITION_SHIFTS.items():
        with contextlib.suppress(Absent):
            if value := choice(gpu, CONDITION_VALUES, f"fabric/health/{name}"):
                parts.append(value << shift)
    with contextlib.suppress(Absent):
        if words := text(gpu, "fabric/health/incorrect_configuration"):
            parts.append(_configuration(words.lower()) << CONFIGURATION_SHIFT)
    return total(parts)


def _configuration(words: str) -> int:
    """Return NVML's number for the words that nvidia-smi prints under Incorrect Configuration."""
    return next((value for word, value in CONFIGURATIONS.items() if word in words), CONFIGURATION_UNKNOWN)

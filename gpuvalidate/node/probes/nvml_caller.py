"""Call NVML through pynvml, and tell a query that does not apply from one that was refused or failed."""

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml

from gpuvalidate.node.probes.answers import CallFailed, Failure
from gpuvalidate.node.probes.nvml import Gpu
from gpuvalidate.node.probes.probe import Probe

ERROR_NAMES = {value: name for name, value in vars(pynvml).items() if name.startswith("NVML_ERROR_")}
# In answer to any query, these mean that the whole GPU fails.
GPU_FAILED = (
    pynvml.NVML_ERROR_INSUFFICIENT_POWER,
    pynvml.NVML_ERROR_IRQ_ISSUE,
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED,
)
DOES_NOT_APPLY = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,  # as for a link that this GPU does not have
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_DEPRECATED,
)
UNEXPLAINED = (pynvml.NVML_ERROR_TIMEOUT, pynvml.NVML_ERROR_UNKNOWN)


class NvmlCaller:
    """Makes the calls about one GPU, or about the system, and remembers those that failed."""

    def __init__(self, probe: Probe, about: str = "") -> None:
        self.probe = probe
        self.about = about  # such as " for GPU 0", to tell where a probe hung
        self.unanswered: list[str] = []
        self.declined: dict[str, Failure] = {}

    def must(self, call: str, *arguments: Any) -> Any:
        """The result of the pynvml function of this name. Raises CallFailed."""
        self.probe.calling(call + self.about)
        try:
            return getattr(pynvml, call)(*arguments)
        except pynvml.NVMLError as error:
            raise CallFailed(failure_of(call, error.value)) from None

    def ask(self, field: str, call: str, *arguments: Any) -> Any:
        """As `must`, but None where there is no answer. A refusal or error is noted under `field`."""
        try:
            return self.must(call, *arguments)
        except CallFailed as failed:
            self.note(field, failed.failure)
            return None

    def fill(self, field: str, call: str, handle: Any, struct: Any) -> Any:
        """As `ask`, for a call that fills in a struct. Returns the struct."""
        if self.ask(field, call, handle, ctypes.byref(struct)) is None:
            return None
        return struct

    def text(self, field: str, call: str, subject: Any) -> str | None:
        """As `ask`, for a call that gives text. Some drivers give text that is not UTF-8, on which pynvml raises."""
        buffer = ctypes.create_string_buffer(pynvml.NVML_DEVICE_NAME_V2_BUFFER_SIZE)
        if not (get_text := self.symbol(call)):
            return None
        if code := get_text(subject, buffer, len(buffer)):
            self.note(field, failure_of(call, code))
            return None
        return buffer.value.decode(errors="replace")

    def symbol(self, call: str) -> Callable[..., int] | None:
        """The library's own function, for a call that pynvml gets wrong. None if this driver lacks it."""
        self.probe.calling(call + self.about)
        return getattr(self.probe.loaded, call, None)

    def note(self, field: str, failure: Failure) -> None:
        """Remember why a field has no value. Raises CallFailed if the whole GPU has failed."""
        if failure.code in GPU_FAILED:
            raise CallFailed(failure)
        if failure.code not in DOES_NOT_APPLY:
            self.declined.setdefault(field, failure)
        if failure.code in UNEXPLAINED and str(failure) not in self.unanswered:
            self.unanswered.append(str(failure))


def is_forbidden(gpu: Gpu) -> bool:
    """Return whether NVML lists the GPU, but this process may not open it."""
    return bool(gpu.failure and gpu.failure.code == pynvml.NVML_ERROR_NO_PERMISSION)


def failure_of(call: str, code: int) -> Failure:
    """Return the Failure of a call that returned this code."""
    return Failure(call, code, ERROR_NAMES.get(code, ""))

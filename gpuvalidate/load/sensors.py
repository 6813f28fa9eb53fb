"""What NVML says of a GPU before, during and after the load. This runs only in a probe's child."""

import contextlib
import ctypes
import statistics
import time
from collections import Counter
from typing import Any

import pynvml

from gpuvalidate.load.results import Conditions, Link, Reading
from gpuvalidate.node.driver.libraries import NVML
from gpuvalidate.node.probes.answers import CallFailed
from gpuvalidate.node.probes.nvml_caller import NvmlCaller
from gpuvalidate.node.probes.nvml_health import nvlink_fields
from gpuvalidate.node.probes.probe import Probe

SAMPLE_SECONDS = 0.5


def start_nvml(probe: Probe) -> bool:
    """Whether NVML started. The probe has loaded the node's library, so its name finds that one."""
    with contextlib.suppress(OSError, CallFailed):
        pynvml.nvmlLib = ctypes.CDLL(NVML)
        NvmlCaller(probe).must("nvmlInitWithFlags", 0)
        return True
    return False


class Sensors:
    """One GPU's. No query raises: what the GPU does not tell is None, and so is everything without an `index`."""

    def __init__(self, probe: Probe, index: int | None) -> None:
        self._nvml = NvmlCaller(probe, f" for GPU {index}")
        self._handle = None
        if index is not None:
            with contextlib.suppress(CallFailed):
                self._handle = self._nvml.must("nvmlDeviceGetHandleByIndex", index)
        self.link = Link()
        self._samples: list[Reading] = []
        self._milliwatts: list[int | None] = []
        self._next_sample = 0.0

    def _ask(self, call: str, *arguments: Any) -> Any:
        if self._handle is not None:
            with contextlib.suppress(CallFailed):
                return self._nvml.must(call, self._handle, *arguments)
        return None

    def read_link(self) -> None:
        self.link = Link(
            width=self._ask("nvmlDeviceGetCurrPcieLinkWidth"),
            generation=self._ask("nvmlDeviceGetCurrPcieLinkGeneration"),
            max_width=self._ask("nvmlDeviceGetMaxPcieLinkWidth"),
            max_generation=self._ask("nvmlDeviceGetMaxPcieLinkGeneration"),
        )

    def sample(self) -> bool:
        """Note the heat, clock and power, unless that was done a moment ago. Return whether it was done now."""
        if time.monotonic() < self._next_sample:
            return False
        self._samples.append(Reading(**self._heat()))
        self._milliwatts.append(self._ask("nvmlDeviceGetPowerUsage"))
        self._next_sample = time.monotonic() + SAMPLE_SECONDS
        return True

    def conditions(self) -> Conditions:
        """The samples in short."""
        clocks = [each.clock for each in self._samples if each.clock]
        milliwatts = [each for each in self._milliwatts if each]
        return Conditions(
            clock_events=dict(Counter(each.clock_events for each in self._samples if each.clock_events is not None)),
            hottest=max((each.temperature for each in self._samples if each.temperature), default=None),
            median_clock=statistics.median_low(clocks or [0]) or None,
            max_clock=self._ask("nvmlDeviceGetMaxClockInfo", pynvml.NVML_CLOCK_SM),
            median_watts=_watts(statistics.median_low(milliwatts or [0]) or None),
            most_watts=_watts(max(milliwatts, default=None)),
            power_limit=_watts(self._ask("nvmlDeviceGetEnforcedPowerLimit")),
        )

    def reading(self) -> Reading:
        """Read the GPU's temperature, clock and error counters now."""
        _corrected, remapped_rows, _pending, _failed = self._ask("nvmlDeviceGetRemappedRows") or [None] * 4
        return Reading(
            **self._heat(),
            uncorrected=self._ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            corrected=self._ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            remapped_rows=remapped_rows,
            replays=self._ask("nvmlDeviceGetPcieReplayCounter"),
            **self._nvlinks(),
        )

    def _nvlinks(self) -> dict[str, Any]:
        if self._handle is not None:
            with contextlib.suppress(CallFailed):
                return nvlink_fields(self._nvml, self._handle)
        return {}

    def _ecc_errors(self, kind: int) -> Any:
        return self._ask("nvmlDeviceGetTotalEccErrors", kind, pynvml.NVML_VOLATILE_ECC)

    def _heat(self) -> dict[str, Any]:
        """Read the temperature, the SM clock and why the clock is lowered."""
        events = self._ask("nvmlDeviceGetCurrentClocksEventReasons")
        if events is None:  # its name before driver 535
            events = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons")
        return {
            "temperature": self._ask("nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU),
            "clock": self._ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM),
            "clock_events": events,
        }


def _watts(milliwatts: int | None) -> int | None:
    if milliwatts is None:
        return None
    return round(milliwatts / 1000)

"""The NVML queries about one GPU's memory, condition and links. Each function returns fields of `Gpu`."""

import uuid
from typing import Any

import pynvml

from gpuvalidate.node.probes.answers import CallFailed
from gpuvalidate.node.probes.nvml_caller import NvmlCaller, failure_of

RETIREMENT_CAUSES = (
    pynvml.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS,
    pynvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR,
)
ECC_KINDS = {
    "ecc_errors": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
    "ecc_corrected": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
}
PCIE_QUERIES = {
    "pcie_width": "nvmlDeviceGetCurrPcieLinkWidth",
    "pcie_max_width": "nvmlDeviceGetMaxPcieLinkWidth",
    "pcie_generation": "nvmlDeviceGetCurrPcieLinkGeneration",
    "pcie_max_generation": "nvmlDeviceGetMaxPcieLinkGeneration",
    "pcie_replays": "nvmlDeviceGetPcieReplayCounter",
}
# The fields with each link's error counts. Blackwell has only the second set.
NVLINK_ERROR_FIELDS = (
    {
        "replays": pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
        "recoveries": pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
        "crc_errors": pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
    },
    {
        "recoveries": pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
        "receive_errors": pynvml.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS,
        "symbol_errors": pynvml.NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS,
    },
)
# For a GPU or a driver that has none of those fields.
NVLINK_ERROR_COUNTERS = {
    "replays": pynvml.NVML_NVLINK_ERROR_DL_REPLAY,
    "recoveries": pynvml.NVML_NVLINK_ERROR_DL_RECOVERY,
    "crc_errors": pynvml.NVML_NVLINK_ERROR_DL_CRC_FLIT,
    "data_crc_errors": pynvml.NVML_NVLINK_ERROR_DL_CRC_DATA,
}
POWER_QUERIES = {
    "power_limit_watts": "nvmlDeviceGetEnforcedPowerLimit",
    "requested_power_limit_watts": "nvmlDeviceGetPowerManagementLimit",
    "default_power_limit_watts": "nvmlDeviceGetPowerManagementDefaultLimit",
}
TEMPERATURE_LIMITS = {
    "slowdown_temperature": pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN,
    "max_operating_temperature": pynvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX,
}


def health_fields(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    """Return the fields of all the queries below."""
    fields: dict[str, Any] = {}
    for query in (_memory_errors, _remapped_rows, _retired_pages, _condition, _limits, _links, _fabric):
        fields |= query(nvml, handle)
    return fields


def flag(value: int | None) -> bool | None:
    """Return NVML's 0 or 1 as a bool. None stays None."""
    if value is None:
        return None
    return bool(value)


def _memory_errors(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    fields = {
        field: nvml.ask(field, "nvmlDeviceGetTotalEccErrors", handle, kind, pynvml.NVML_VOLATILE_ECC)
        for field, kind in ECC_KINDS.items()
    }
    sram = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    if nvml.fill("sram_worn", "nvmlDeviceGetSramEccErrorStatus", handle, sram):
        fields["sram_worn"] = bool(sram.bThresholdExceeded)
    return fields


def _remapped_rows(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    if not (rows := nvml.ask("remap_failed", "nvmlDeviceGetRemappedRows", handle)):
        return {}
    corrected, uncorrected, pending, failed = rows
    fields = {
        "remapped_rows": uncorrected,
        "remapped_rows_corrected": corrected,
        "remap_pending": bool(pending),
        "remap_failed": bool(failed),
    }
    if banks := nvml.ask("full_banks", "nvmlDeviceGetRowRemapperHistogram", handle):
        fields["full_banks"] = banks.none
    return fields


def _retired_pages(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    pending = nvml.ask("retirement_pending", "nvmlDeviceGetRetiredPagesPendingStatus", handle)
    fields: dict[str, Any] = {"retirement_pending": flag(pending)}
    by_cause = [nvml.ask("retired_pages", "nvmlDeviceGetRetiredPages", handle, cause) for cause in RETIREMENT_CAUSES]
    if None not in by_cause:
        fields["retired_pages"] = sum(len(pages) for pages in by_cause)
    return fields


def _condition(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    """Return the GPU's state now: recovery, clocks, temperature and use."""
    events = nvml.ask("clock_events", "nvmlDeviceGetCurrentClocksEventReasons", handle)
    if events is None:  # its name before driver 535
        events = nvml.ask("clock_events", "nvmlDeviceGetCurrentClocksThrottleReasons", handle)
    return {
        "inforom_corrupt": _inforom_corrupt(nvml, handle),
        "recovery_action": _recovery_action(nvml, handle),
        "clock_events": events,
        "temperature": nvml.ask("temperature", "nvmlDeviceGetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU),
        "performance_state": nvml.ask("performance_state", "nvmlDeviceGetPerformanceState", handle),
        "sm_clock_mhz": nvml.ask("sm_clock_mhz", "nvmlDeviceGetClockInfo", handle, pynvml.NVML_CLOCK_SM),
        "utilization": _utilization(nvml, handle),
    }


def _utilization(nvml: NvmlCaller, handle: Any) -> int | None:
    if rates := nvml.ask("utilization", "nvmlDeviceGetUtilizationRates", handle):
        return int(rates.gpu)
    return None


def _limits(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    """Return the temperature and power limits."""
    fields = {
        field: nvml.ask(field, "nvmlDeviceGetTemperatureThreshold", handle, which)
        for field, which in TEMPERATURE_LIMITS.items()
    }
    for field, call in POWER_QUERIES.items():
        if milliwatts := nvml.ask(field, call, handle):
            fields[field] = milliwatts // 1000
    return fields


def _inforom_corrupt(nvml: NvmlCaller, handle: Any) -> bool | None:
    try:
        nvml.must("nvmlDeviceValidateInforom", handle)
    except CallFailed as failed:
        if failed.failure.code == pynvml.NVML_ERROR_CORRUPTED_INFOROM:
            return True
        nvml.note("inforom_corrupt", failed.failure)
        return None
    return False


def _recovery_action(nvml: NvmlCaller, handle: Any) -> int | None:
    call = "nvmlDeviceGetFieldValues"
    if not (values := nvml.ask("recovery_action", call, handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])):
        return None
    code = values[0].nvmlReturn
    if code == pynvml.NVML_SUCCESS:
        return int(values[0].value.uiVal)
    if code == pynvml.NVML_ERROR_NO_PERMISSION:  # any other may only mean that this driver is older than the field
        nvml.note("recovery_action", failure_of(call, code))
    return None


def _links(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    """Return the state of the PCIe link and of each NVLink."""
    fields = {field: nvml.ask(field, call, handle) for field, call in PCIE_QUERIES.items()}
    return fields | nvlink_fields(nvml, handle)


def nvlink_fields(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    """Return which NVLinks are up, and their error counters."""
    numbers = range(pynvml.NVML_NVLINK_MAX_LINKS)
    states = [nvml.ask("nvlinks", "nvmlDeviceGetNvLinkState", handle, link) for link in numbers]
    fields: dict[str, Any] = {"nvlinks": [bool(state) for state in states if state is not None]}
    if up := [link for link in numbers if states[link]]:
        fields["nvlink_errors"] = _nvlink_error_fields(nvml, handle, up) or _nvlink_error_counters(nvml, handle, up)
    return fields


def _nvlink_error_fields(nvml: NvmlCaller, handle: Any, links: list[int]) -> dict[str, int] | None:
    """Return each kind of error, summed over these links, from the first set of fields that the GPU has."""
    call = "nvmlDeviceGetFieldValues"
    for field_ids in NVLINK_ERROR_FIELDS:
        totals = {}
        for kind, field_id in field_ids.items():
            values = nvml.ask("nvlink_errors", call, handle, [(field_id, link) for link in links]) or []
            codes = {value.nvmlReturn for value in values}
            if codes == {pynvml.NVML_SUCCESS}:  # a sum that lacks a link would look like growth in the next run
                totals[kind] = sum(map(_count_in, values))
            elif pynvml.NVML_ERROR_NO_PERMISSION in codes:
                nvml.note("nvlink_errors", failure_of(call, pynvml.NVML_ERROR_NO_PERMISSION))
        if totals:
            return totals
    return None


def _count_in(field: Any) -> int:
    if field.valueType == pynvml.NVML_VALUE_TYPE_UNSIGNED_INT:
        return int(field.value.uiVal)
    return int(field.value.ullVal)


def _nvlink_error_counters(nvml: NvmlCaller, handle: Any, links: list[int]) -> dict[str, int] | None:
    """As `_nvlink_error_fields`, by the older call."""
    call = "nvmlDeviceGetNvLinkErrorCounter"
    totals = {}
    for kind, counter in NVLINK_ERROR_COUNTERS.items():
        counts = [nvml.ask("nvlink_errors", call, handle, link, counter) for link in links]
        if None not in counts:
            totals[kind] = sum(counts)
    return totals or None


def _fabric(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    """Return the GPU's state in the NVLink fabric, with its health where the driver tells that."""
    # Version 2 of the struct is the oldest with a health mask, so the most drivers accept it.
    if info := nvml.fill("fabric_health", "nvmlDeviceGetGpuFabricInfoV", handle, pynvml.c_nvmlGpuFabricInfo_v2_t()):
        return _membership(info) | {"fabric_health": info.healthMask}
    if info := nvml.fill("fabric_state", "nvmlDeviceGetGpuFabricInfo", handle, pynvml.c_nvmlGpuFabricInfo_t()):
        return _membership(info)
    return {}


def _membership(info: Any) -> dict[str, Any]:
    """Return the fields that both versions of NVML's fabric struct hold."""
    fields = {"fabric_state": info.state, "fabric_status": info.status}
    if info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        fields["fabric_clique"] = info.cliqueId
        if any(bytes(info.clusterUuid)):
            fields["fabric_cluster"] = str(uuid.UUID(bytes=bytes(info.clusterUuid)))
    return fields

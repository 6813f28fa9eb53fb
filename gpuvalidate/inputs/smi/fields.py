"""Where nvidia-smi prints each field of a Gpu. A field that READERS lacks counts as not asked.

A reader names the XML's path first and then the text's, as `layout.parse_text` spells it.
"""

import contextlib
import re
from collections.abc import Callable
from xml.etree.ElementTree import Element

import pynvml

from gpuvalidate.inputs.smi import fabric
from gpuvalidate.inputs.smi.values import Absent, choice, flag, number, text, total
from gpuvalidate.node.probes.nvml import GpuProcess, program_name

VIRTUALIZATION = {
    "none": pynvml.NVML_GPU_VIRTUALIZATION_MODE_NONE,
    "pass-through": pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH,
    "vgpu": pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
    "host vgpu": pynvml.NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU,
    "host vsga": pynvml.NVML_GPU_VIRTUALIZATION_MODE_HOST_VSGA,
}
COMPUTE_MODES = {
    "default": pynvml.NVML_COMPUTEMODE_DEFAULT,
    "exclusive thread": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD,
    "prohibited": pynvml.NVML_COMPUTEMODE_PROHIBITED,
    "exclusive process": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
}
RECOVERY_ACTIONS = {
    "none": pynvml.NVML_GPU_RECOVERY_ACTION_NONE,
    "reset": pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET,
    "gpu reset": pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET,
    "reboot": pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT,
    "node reboot": pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT,
    "drain p2p": pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_P2P,
    "drain and reset": pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET,
    "recover imex domain": 5,  # the oldest pynvml that we allow has no name for it
}
# Before driver 570, these two lines stood in place of the recovery action.
RESET_STATUS = {
    "gpu_reset_status/reset_required": pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET,
    "gpu_reset_status/drain_and_reset_recommended": pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET,
}
# By the end of the line's name. Driver 535 renamed "throttle reasons" to "event reasons".
CLOCK_EVENTS = {
    "idle": pynvml.nvmlClocksEventReasonGpuIdle,
    "applications_clocks_setting": pynvml.nvmlClocksEventReasonApplicationsClocksSetting,
    "sw_power_cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "hw_slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
    "sync_boost": pynvml.nvmlClocksEventReasonSyncBoost,
    "sw_thermal_slowdown": pynvml.nvmlClocksEventReasonSwThermalSlowdown,
    "hw_thermal_slowdown": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "hw_power_brake_slowdown": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "display_clock_setting": pynvml.nvmlClocksEventReasonDisplayClockSetting,
    "display_clocks_setting": pynvml.nvmlClocksEventReasonDisplayClockSetting,
}
CLOCK_SECTIONS = ("clocks_event_reasons", "clocks_throttle_reasons")
# Drivers and GPUs each print some of these, and none of them is a part of another.
UNCORRECTED_COUNTERS = (
    "double_bit/total",
    "dram_uncorrectable",
    "sram_uncorrectable",
    "sram_uncorrectable_parity",
    "sram_uncorrectable_secded",
    "sram_uncorrectable_sec_ded",
)
CORRECTED_COUNTERS = ("single_bit/total", "dram_correctable", "sram_correctable")
XML_LINK, TEXT_LINK = "pci/pci_gpu_link_info", "pci/gpu_link_info"


def ecc_errors(gpu: Element, counters: tuple[str, ...]) -> int | None:
    """The errors of one kind since the driver loaded."""
    counts = []
    for counter in counters:
        with contextlib.suppress(Absent):
            counts.append(number(gpu, f"ecc_errors/volatile/{counter}"))
    if not counts:
        raise Absent
    return total(counts)


def retired_pages(gpu: Element) -> int | None:
    """The pages that were retired, for either cause."""
    single = number(gpu, "retired_pages/multiple_single_bit_retirement/retired_count", "retired_pages/single_bit_ecc")
    double = number(gpu, "retired_pages/double_bit_retirement/retired_count", "retired_pages/double_bit_ecc")
    return total([single, double])


def retirement_pending(gpu: Element) -> bool | None:
    names = ("pending_retirement", "pending_blacklist", "pending_page_blacklist", "pending")
    return flag(gpu, *(f"retired_pages/{name}" for name in names))


def clock_events(gpu: Element) -> int | None:
    """NVML's mask of the reasons that hold the clocks down."""
    text(gpu, *CLOCK_SECTIONS)  # raises if the section is absent, or is one error
    bits = []
    for section in CLOCK_SECTIONS:
        for line in gpu.iterfind(f"{section}//*"):
            bit = next((bit for name, bit in CLOCK_EVENTS.items() if line.tag.endswith(name)), None)
            if bit and (active := flag(line, ".")) is not None:
                bits.append(bit * active)
    return total(list(set(bits)))


def recovery_action(gpu: Element) -> int | None:
    """NVML's recovery action. Raises Absent if an older driver's output asks for no reset."""
    if gpu.find("gpu_recovery_action") is not None:
        return choice(gpu, RECOVERY_ACTIONS, "gpu_recovery_action")
    for path, action in RESET_STATUS.items():
        with contextlib.suppress(Absent):  # the second line came with a later driver
            if flag(gpu, path):
                return int(action)
    # "No" covers fewer faults than the recovery action "None", so it does not stand for that.
    raise Absent


def running(gpu: Element) -> list[GpuProcess]:
    """The processes on the whole GPU."""
    found = []
    for entry in gpu.iterfind("processes/*"):
        pid = (entry.findtext("pid") or entry.text or "").strip()
        name = entry.findtext("process_name") or entry.findtext("name") or ""
        if re.fullmatch("[0-9]{1,10}", pid):
            found.append(GpuProcess(int(pid), program_name(name), graphics=entry.findtext("type") == "G"))
    return found


def _licence_status(gpu: Element) -> str | None:
    """What a vGPU says of its licence. Other GPUs print no such section."""
    with contextlib.suppress(Absent):
        return text(gpu, "vgpu_software_licensed_product/license_status", "grid_licensed_product/license_status")
    return None


def licensed(gpu: Element) -> bool | None:
    if status := _licence_status(gpu):
        return status.startswith("Licensed")
    return None


def unlicensed_as(gpu: Element) -> str | None:
    """The status of a vGPU without a licence, which tells whether it is already slowed."""
    if licensed(gpu):
        return None
    return _licence_status(gpu)


def inforom_corrupt(gpu: Element) -> bool:
    """True if nvidia-smi calls the InfoROM corrupt. Otherwise raises Absent, since its silence proves nothing."""
    for line in gpu.iter():
        words = f"{line.tag} {line.text}".lower().replace("_", " ")
        if "inforom is corrupted" in words or "corrupted inforom" in words:
            return True
    raise Absent


def power_limit(gpu: Element, name: str, old_name: str) -> int | None:
    """One power limit in whole watts. Driver 535 renamed the section and most of its lines, and 610 moved them."""
    return number(
        gpu,
        f"gpu_power_readings/gpu_ceiling_power_limit/{name}",
        f"gpu_power_readings/{name}",
        f"gpu_power_readings/{old_name}",
        f"power_readings/{old_name}",
    )


def fabric_cluster(gpu: Element) -> str | None:
    """The UUID of the NVLink domain. None for zeros, which a node prints whose links lead to no other node."""
    printed = text(gpu, "fabric/clusterUuid", "fabric/clusteruuid") or ""
    if printed.strip("0-"):
        return printed.lower()
    return None


def device_id(gpu: Element) -> int | None:
    """The PCI device id. nvidia-smi prints the PCI device id and then the vendor's, as in 0x233010DE."""
    found = re.fullmatch(r"(?:0x)?([0-9a-f]{4})10de", (text(gpu, "pci/pci_device_id", "pci/device_id") or "").lower())
    if not found:
        return None
    return int(found[1], 16)


READERS: dict[str, Callable[[Element], object]] = {
    "uuid": lambda gpu: text(gpu, "uuid", "gpu_uuid"),
    "name": lambda gpu: text(gpu, "product_name"),
    "device_id": device_id,
    "serial": lambda gpu: text(gpu, "serial", "serial_number"),
    "vbios": lambda gpu: text(gpu, "vbios_version"),
    "memory_mib": lambda gpu: number(gpu, "fb_memory_usage/total"),
    "virtualization": lambda gpu: choice(gpu, VIRTUALIZATION, "gpu_virtualization_mode/virtualization_mode"),
    "licensed": licensed,
    "unlicensed_as": unlicensed_as,
    "compute_mode": lambda gpu: choice(gpu, COMPUTE_MODES, "compute_mode"),
    "persistence": lambda gpu: flag(gpu, "persistence_mode"),
    "mig": lambda gpu: flag(gpu, "mig_mode/current_mig", "mig_mode/current"),
    "mig_pending": lambda gpu: flag(gpu, "mig_mode/pending_mig", "mig_mode/pending"),
    "ecc_errors": lambda gpu: ecc_errors(gpu, UNCORRECTED_COUNTERS),
    "ecc_corrected": lambda gpu: ecc_errors(gpu, CORRECTED_COUNTERS),
    "sram_worn": lambda gpu: flag(gpu, "ecc_errors/aggregate/sram_threshold_exceeded"),
    "remapped_rows": lambda gpu: number(gpu, "remapped_rows/remapped_row_unc", "remapped_rows/uncorrectable_error"),
    "remapped_rows_corrected": lambda gpu: number(
        gpu, "remapped_rows/remapped_row_corr", "remapped_rows/correctable_error"
    ),
    "full_banks": lambda gpu: number(
        gpu,
        "remapped_rows/row_remapper_histogram/row_remapper_histogram_none",
        "remapped_rows/bank_remap_availability_histogram/none",
    ),
    "remap_pending": lambda gpu: flag(gpu, "remapped_rows/remapped_row_pending", "remapped_rows/pending"),
    "remap_failed": lambda gpu: flag(
        gpu, "remapped_rows/remapped_row_failure", "remapped_rows/remapping_failure_occurred"
    ),
    "retired_pages": retired_pages,
    "retirement_pending": retirement_pending,
    "inforom_corrupt": inforom_corrupt,
    "recovery_action": recovery_action,
    "clock_events": clock_events,
    "temperature": lambda gpu: number(gpu, "temperature/gpu_temp", "temperature/gpu_current_temp"),
    # From Ada and Hopper on, nvidia-smi prints only distances to these limits.
    "slowdown_temperature": lambda gpu: number(
        gpu, "temperature/gpu_temp_slow_threshold", "temperature/gpu_slowdown_temp"
    ),
    "max_operating_temperature": lambda gpu: number(
        gpu, "temperature/gpu_temp_max_gpu_threshold", "temperature/gpu_max_operating_temp"
    ),
    "power_limit_watts": lambda gpu: power_limit(gpu, "current_power_limit", "enforced_power_limit"),
    "requested_power_limit_watts": lambda gpu: power_limit(gpu, "requested_power_limit", "power_limit"),
    "default_power_limit_watts": lambda gpu: power_limit(gpu, "default_power_limit", "default_power_limit"),
    "sm_clock_mhz": lambda gpu: number(gpu, "clocks/sm_clock", "clocks/sm"),
    "utilization": lambda gpu: number(gpu, "utilization/gpu_util", "utilization/gpu"),
    "performance_state": lambda gpu: number(gpu, "performance_state"),
    "pcie_width": lambda gpu: number(
        gpu, f"{XML_LINK}/link_widths/current_link_width", f"{TEXT_LINK}/link_width/current"
    ),
    "pcie_max_width": lambda gpu: number(gpu, f"{XML_LINK}/link_widths/max_link_width", f"{TEXT_LINK}/link_width/max"),
    "pcie_generation": lambda gpu: number(
        gpu, f"{XML_LINK}/pcie_gen/current_link_gen", f"{TEXT_LINK}/pcie_generation/current"
    ),
    "pcie_max_generation": lambda gpu: number(
        gpu, f"{XML_LINK}/pcie_gen/max_link_gen", f"{TEXT_LINK}/pcie_generation/max"
    ),
    "pcie_replays": lambda gpu: number(gpu, "pci/replay_counter", "pci/replays_since_reset"),
    "fabric_cluster": fabric_cluster,
    "fabric_clique": lambda gpu: number(gpu, "fabric/cliqueId", "fabric/cliqueid"),
    "fabric_state": fabric.state,
    "fabric_status": fabric.status,
    "fabric_health": fabric.health,
}

"""Read a report's inventory. Any release or validator may have written it, so a key may be missing or of any type."""

from typing import Any

from gpuvalidate.report.model import Report

Entry = dict[str, Any]  # a GPU, an adapter or a port
ONLY_SOME_LISTED = "nvidia-smi lists only"  # how the notice on the output of nvidia-smi -i begins


def entries(holder: Entry, key: str) -> list[Entry]:
    """The tables in the list under this key."""
    items = holder.get(key)
    if not isinstance(items, list):
        return []
    return [item for item in items if isinstance(item, dict)]


def number(value: Any) -> float | None:
    """The value if it is a finite number, or else None."""
    if isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e300:
        return value
    return None


def word(value: Any) -> str:
    """A string or a number as text. Empty for anything else."""
    if isinstance(value, str) or number(value) is not None:
        return str(value)
    return ""


def gpu_count(report: Report) -> int | None:
    """How many GPUs the driver lists, or else the PCI bus. None if the report does not show them all."""
    counts = []
    if "gpus" in report.inventory and not any(notice.startswith(ONLY_SOME_LISTED) for notice in report.notices):
        counts.append(len(entries(report.inventory, "gpus")))
    if isinstance(report.inventory.get("gpu_count"), int):
        counts.append(report.inventory["gpu_count"])
    return min(counts, default=None)


def measuring_caveat(report: Report) -> str:
    """What a reader should know of the report's measurements. Empty if there is nothing."""
    match report.inventory:
        case {"load_test": {"calibrated": False}}:
            return "The load test is not yet calibrated on a real GPU"
    return ""


def gpu_subject(gpu: Entry) -> str:
    return f"gpu {word(gpu.get('address')) or word(gpu.get('index'))}"


def adapter_subject(adapter: Entry) -> str:
    return f"adapter {_address_or_name(adapter)}"


def port_subject(adapter: Entry, port: Entry) -> str:
    return f"port {_address_or_name(adapter)}/{word(port.get('number'))}"


def _address_or_name(adapter: Entry) -> str:
    """As the network validator's findings name it."""
    return word(adapter.get("address")) or word(adapter.get("name"))

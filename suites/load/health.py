"""After the load, the GPUs are as healthy as the next plain run will demand: load.NAME runs health.NAME again."""

from collections.abc import Callable

from msgspec.structs import asdict, replace

from gpuvalidate import Examined, Fault, Findings, Root, Settings, check
from gpuvalidate.arguments import IfRecorded, arguments_of
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.probes.nvml import Nvml

from ..cuda import fabric_health as fabric
from ..driver.silent_gpus import silent_gpus
from ..health import errors, heat_and_power, link_wear, memory, memory_wear, modes
from ..health import nvlink as links
from .outcome import LoadTest

WHEN = "read after the load test"
Check = Callable[..., Findings]


@check(workload=True, repeats="health.answered")
def answered(load: LoadTest, nvml_after_load: Nvml, node: Root, settings: Settings, driver: Driver) -> Findings:
    """After the load, every GPU still answers NVML."""
    yield from map(_dated, silent_gpus(node, settings, driver, nvml_after_load))
    yield from (Examined(gpu.subject) for gpu in load.gpus)
    load.require_whole_load()


def _again(original: Check, validator: str = "health") -> Check:
    """Return a check that is this one, on what NVML and the kernel say after the load.

    A finding from before the load keeps its summary, so the report shows it once.
    """
    original_id = f"{validator}.{original.__name__.replace('_', '-')}"
    as_written = getattr(original, "as_written", original)

    def run(
        load: LoadTest, nvml_after_load: Nvml, node: Root, settings: Settings, gpus: IfRecorded[list[PciDevice]]
    ) -> Findings:
        fixtures = {
            "node": node.with_facts(node.facts.later()),
            "settings": settings,
            "gpus": gpus,
            "nvml": nvml_after_load,
            "nvml_gpus": [gpu for gpu in nvml_after_load.working if gpu.is_among(settings.gpus)],
        }
        # A GPU that was left out may have a fault, but its pass says nothing of how it takes a load.
        unloaded = {gpu.subject for gpu in nvml_after_load.gpus} - {gpu.subject for gpu in load.gpus}
        # Its notes and what it remembers would only repeat those of its first run.
        for found in as_written(*(fixtures[name] for name in arguments_of(original))):
            if isinstance(found, Fault):
                yield _dated(found)
            elif isinstance(found, Examined) and found.subject not in unloaded:
                yield found
        load.require_whole_load()

    run.__name__ = original.__name__
    run.__doc__ = f"After the load, {original_id} still passes."
    options = replace(vars(original)["check_options"], workload=True, repeats=original_id, skip_heals=False)
    return check(**asdict(options))(run)


def _dated(fault: Fault) -> Fault:
    return replace(fault, evidence=[*fault.evidence, WHEN])


# The other health checks are about an idle GPU or the node's set-up, or the load test has its own for their subject.
lost = _again(errors.lost)
recovery = _again(errors.recovery)
spare_memory = _again(memory.spare_memory)
wear = _again(memory.wear)
remapped_rows = _again(memory_wear.remapped_rows)
host_memory = _again(memory_wear.host_memory)
nvlink = _again(links.nvlink)
pcie_errors = _again(link_wear.pcie_errors)
power_limit = _again(heat_and_power.power_limit)
vgpu_licence = _again(modes.vgpu_licence)
fabric_health = _again(fabric.fabric_health, validator="cuda")

"""The other health checks judge the GPUs that answer. This one keeps their passes from standing for the rest."""

from gpuvalidate import Examined, Findings, Missing, Root, Settings, Unreadable, check
from gpuvalidate.arguments import IfKnown, IfRecorded, Lazy
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.probes.nvml import Nvml

from ..driver.adapters import NO_SMI_ANSWER, failed_starts
from ..driver.silent_gpus import require_answers


@check()
def answered(
    node: Root,
    settings: Settings,
    nvml_answer: IfRecorded[Nvml],
    nvml: Lazy[Nvml],
    driver: Lazy[IfKnown[Driver]],
    module: Lazy[LoadedModule | None],
    gpus: Lazy[list[PciDevice]],
    installed_driver: Lazy[IfRecorded[Driver]],
) -> Findings:
    """Every GPU answers NVML, so that its health can be judged."""
    if not nvml_answer:
        if loaded := module():  # the kernel log may show a GPU that could not have answered
            for fault in failed_starts(node, gpus(), loaded, installed_driver(), nvml=None):
                raise Missing(fault)
        raise Unreadable(NO_SMI_ANSWER)
    survey = nvml()
    require_answers(node, settings, driver(), survey)
    for gpu in survey.working:
        if gpu.is_among(settings.gpus):
            yield Examined(gpu.subject)

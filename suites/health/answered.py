"""The other health checks judge the GPUs that answer. This one keeps their passes from standing for the rest."""

import pytest

from gpuvalidate import Examined, Findings, Missing, Root, Settings, Unreadable, check
from gpuvalidate.node.probes.nvml import Nvml

from ..driver.adapters import NO_SMI_ANSWER, failed_starts
from ..driver.silent_gpus import require_answers


@check()
def answered(
    request: pytest.FixtureRequest, node: Root, settings: Settings, nvml_answer_if_known: Nvml | None
) -> Findings:
    """Every GPU answers NVML, so that its health can be judged."""
    if not nvml_answer_if_known:
        _require_no_failed_start(request, node)
        raise Unreadable(NO_SMI_ANSWER)
    nvml: Nvml = request.getfixturevalue("nvml")
    require_answers(node, settings, request.getfixturevalue("probed_driver"), nvml)
    for gpu in nvml.working:
        if gpu.is_among(settings.gpus):
            yield Examined(gpu.subject)


def _require_no_failed_start(request: pytest.FixtureRequest, node: Root) -> None:
    """Raise Missing if the kernel log shows a GPU that could not have answered."""
    if module := request.getfixturevalue("module"):
        gpus, driver = request.getfixturevalue("gpus"), request.getfixturevalue("driver_if_known")
        for fault in failed_starts(node, gpus, module, driver, nvml=None):
            raise Missing(fault)

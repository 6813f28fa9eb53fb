"""GPUs in Confidential Computing mode are ready for work, and stay so."""

from gpuvalidate import (
    GPU,
    SOME_GPU,
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    Missing,
    NotApplicable,
    Settings,
    Unreadable,
    check,
)
from gpuvalidate.node.access.facts import NotRecorded
from gpuvalidate.node.probes.nvml import Nvml

NOT_READY = Code(
    "cuda.confidential-not-ready",
    "In Confidential Computing mode the GPUs take no work until they are set ready, which attestation usually does."
    " Until then cuInit gives 802.",
    action="reconfigure",
)
NO_PERSISTENCE = Code(
    "cuda.confidential-without-persistence",
    "In Confidential Computing mode, a GPU without persistence mode loses its session keys when its last user closes"
    " it, and then needs a reset. So CUDA is left untested.",
    action="reconfigure",
    rule="It warns. Under --require-workload the run is undecided.",
)


@check(breaks=GPU, skip_heals=True)
def confidential(nvml: Nvml) -> Findings:
    """GPUs in Confidential Computing mode have been set ready, and have persistence mode."""
    if "confidential" not in nvml.asked:
        raise NotRecorded("the file does not hold the state of Confidential Computing")
    if not nvml.confidential:
        raise NotApplicable("the driver reports no Confidential Computing")
    if caution := _without_persistence(nvml):
        yield caution
    if nvml.confidential_ready is None:
        raise Unreadable("NVML does not tell whether the confidential GPUs are ready")
    yield Examined()
    if not nvml.confidential_ready:
        yield Fault(
            "The GPUs are in Confidential Computing mode, and have not been set ready",
            evidence=["nvmlSystemGetConfComputeGpusReadyState: not accepting work"],
            fix="Attest the GPUs. Once that succeeds: nvidia-smi conf-compute -srs 1. Both are needed after each boot",
            code=NOT_READY,
            subject=SOME_GPU,
            heals=True,
        )


def require_persistence(settings: Settings, nvml: Nvml) -> None:
    """Raises if starting CUDA could leave a confidential GPU unusable."""
    if not (caution := _without_persistence(nvml)):
        return
    if settings.require_workload:
        raise Unreadable(caution.summary)
    raise Missing(caution)


def _without_persistence(nvml: Nvml) -> Caution | None:
    """Return a warning if a confidential GPU has persistence mode off."""
    exposed = [gpu for gpu in nvml.working if gpu.persistence is False]
    if not nvml.confidential or not exposed:
        return None
    return Caution(
        "CUDA was not tested: without persistence mode, using a confidential GPU can leave it unusable",
        evidence=[f"{gpu.label}: Confidential Computing on, persistence mode off" for gpu in exposed],
        fix="Have nvidia-persistenced start at boot with --uvm-persistence-mode, then drain the node and reboot it",
        code=NO_PERSISTENCE,
    )

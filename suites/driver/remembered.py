"""The node still has the GPUs that earlier runs saw."""

import shlex

from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate import GPU, SOME_GPU, Code, Examined, Fault, Findings, NotApplicable, Root, Settings, check
from gpuvalidate.arguments import IfKnown, Lazy
from gpuvalidate.history.past import UNTIL_ACCEPTED, Remember, recall_or_raise
from gpuvalidate.node.kernel.loaded import known_driver_gpus
from gpuvalidate.node.kernel.pci import DEVICES, pci_gpus
from gpuvalidate.node.probes.nvml import Gpu, Nvml, unknown_names

from .presence import FIND_THE_GPU

MISSING = Code(
    "driver.gpu-missing",
    "The PCI bus has fewer GPUs than an earlier run with this --state-dir saw.",
    action="inspect-hardware",
    kind="gpu-count",
    rule="It fails until the GPU is back, or until gpuvalidate accept is run. A GPU that was replaced, moved to"
    " another slot or given to a virtual machine is not missing. With --expect-gpus, that number is judged"
    " instead.",
)
KEY = "gpus"


class SeenGpu(Struct, frozen=True):
    address: str
    uuid: str | None = None


@check(scope="node", required=False, gives_way_to="driver.expected-gpus")
def remembered_gpus(node: Root, settings: Settings, nvml: Lazy[IfKnown[Nvml]]) -> Findings:
    """The bus has as many GPUs as before. One that was replaced, moved or given to a virtual machine still counts."""
    if not (past := recall_or_raise(node, settings)):
        raise NotApplicable("no history: --state-dir keeps one")
    earlier = past.get(KEY, list[SeenGpu]) or []
    present = _on_the_bus(node, earlier)
    if not earlier and not present:
        raise NotApplicable("no GPU is on the PCI bus")
    if len(present) >= len(earlier):
        yield Remember(key=KEY, value=present, seconds=UNTIL_ACCEPTED)
    elif settings.expect_gpus is not None:
        raise NotApplicable("--expect-gpus says how many GPUs there must be")
    elif missing := _asked_for(nvml, settings, _missing(earlier, present)):
        yield _fault(node, settings, missing, f"This node had {len(earlier)} GPUs before, and has {len(present)} now")
    elif settings.gpus:
        raise NotApplicable("the GPU that is missing is not among --gpus")
    yield Examined()


def _asked_for(nvml: Lazy[Nvml | None], settings: Settings, missing: list[Gpu]) -> list[Gpu]:
    """Return the missing GPUs that --gpus may mean. One that is gone has no number, so any unanswered name counts."""
    named = [gpu for gpu in missing if gpu.is_among(settings.gpus)]
    if not named and settings.gpus and lacks_one_of(settings.gpus, nvml()):
        return missing
    return named


def lacks_one_of(names: tuple[str, ...], nvml: Nvml | None) -> bool:
    """Whether a GPU that was asked for, such as a Slurm job's, is not there."""
    return bool(nvml and unknown_names(nvml.gpus, names))


def _on_the_bus(node: Root, earlier: list[SeenGpu]) -> list[SeenGpu]:
    """Return the GPUs that are there now.

    Until the module has started a GPU, it keeps the UUID that was last seen at its address.
    """
    uuids = {gpu.address: gpu.uuid for gpu in earlier}
    uuids |= {gpu.address: gpu.uuid for gpu in known_driver_gpus(node) if gpu.uuid}
    return [SeenGpu(device.address, uuids.get(device.address)) for device in pci_gpus(node)]


def _missing(earlier: list[SeenGpu], present: list[SeenGpu]) -> list[Gpu]:
    """Return the earlier GPUs that are gone.

    Go by UUID where it is known, since the others' addresses can shift when a device is gone.
    """
    names = {gpu.uuid or gpu.address for gpu in present}
    gone = [gpu for gpu in earlier if (gpu.uuid or gpu.address) not in names]
    return [Gpu(address=gpu.address, uuid=gpu.uuid) for gpu in gone]


def _fault(node: Root, settings: Settings, missing: list[Gpu], summary: str) -> Fault:
    """Return the fault for these missing GPUs."""
    accept = f"gpuvalidate accept --state-dir {shlex.quote(settings.state_dir or 'DIR')}"
    fault = Fault(
        summary,
        evidence=[f"{gpu.label} is missing from {DEVICES}" for gpu in missing],
        fix=f"{FIND_THE_GPU}. If it was removed on purpose: {accept}",
        code=MISSING,
    )
    held = {gpu.address for gpu in known_driver_gpus(node)}
    if held - {device.address for device in pci_gpus(node)}:  # it left in this boot, so a lost GPU explains it
        return replace(fault, subject=SOME_GPU, needs=GPU)
    return fault

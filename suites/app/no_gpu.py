"""A running container was given a GPU."""

from gpuvalidate import (
    DEVICES,
    LIBRARIES,
    MODULE,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Root,
    Settings,
    check,
)
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.driver.containers import other_containers
from gpuvalidate.node.engines.discovery import find_engines
from gpuvalidate.node.system.machine import platform
from gpuvalidate.node.system.processes import launchers, process_variable

NO_GPU = Code(
    "app.no-gpu",
    "The container of a --pid was given no GPU. It asked for none, or a runtime that does not inject GPUs started it.",
    action="recreate-container",
    rule="driver.libraries raises it too, where that container also lacks the driver's libraries.",
    kind="application",
)
VARIABLE = "NVIDIA_VISIBLE_DEVICES"
ASKS_FOR_NONE = ("", "void", "none")
A_LIMIT = "Give the container a nvidia.com/gpu limit in the pod's spec"
A_RUNTIME_CLASS = "runtimeClassName: nvidia"
WITH_GPUS = "Recreate the container with docker run --gpus all, or podman run --device nvidia.com/gpu=all"


@check(required=False, reads=["pid"])
def gpu_access(node: Root, settings: Settings) -> Findings:
    """The container of each --pid has a GPU's device file."""
    processes = [(each.pid, each.root) for each in other_containers(node, settings) if each.pid]
    if not processes or platform(node) == "tegra":
        raise NotApplicable("no --pid whose GPUs have device files")
    for pid, root in processes:
        if not root.names("/dev", "nvidia[0-9]*") and not root.stat("/dev/dxg"):
            yield without_a_gpu(node, settings, pid)
        yield Examined(f"root {root.name}")


def without_a_gpu(node: Root, settings: Settings, pid: int) -> Fault:
    """Return the fault of a process that has no GPU, with the reason that its variables and the node's engines show."""
    asked = _variable(node, pid, VARIABLE)
    evidence = [f"no /proc/{pid}/root/dev/nvidia0, nor any other GPU", f"{VARIABLE}={asked or '(unset)'}"]
    plain_defaults = []
    if settings.scope == "node":
        plain_defaults = _engines_without_nvidia_default(node)
    if (asked or "") not in ASKS_FOR_NONE:
        evidence += plain_defaults
    reason, fix = _reason_and_fix(asked or "", launchers(node, pid), needs_a_class=bool(plain_defaults))
    return Fault(
        f"Process {pid} was given no GPU: {reason}",
        evidence=evidence,
        fix=fix,
        code=NO_GPU,
        subject=f"root /proc/{pid}/root",
        needs=MODULE | DEVICES,
        breaks=LIBRARIES | DEVICES,
    )


def _reason_and_fix(asked: str, started_by: list[str], needs_a_class: bool) -> tuple[str, str]:
    """`asked` is the value of the toolkit's variable."""
    if "Kubernetes" in started_by:
        return _of_a_pod(asked, needs_a_class)
    if "Apptainer" in started_by:
        return "Apptainer was not told to pass one on", "Start it with apptainer --nv, in a job that asks for a GPU"
    if "Slurm" in started_by:
        return "its job's container got none", f"Ask for a GPU with --gres=gpu:1, and set {VARIABLE}=all in the image"
    if asked in ASKS_FOR_NONE:
        return "it asked for none", WITH_GPUS
    return "it was started without --gpus or the nvidia runtime", WITH_GPUS


def _of_a_pod(asked: str, needs_a_class: bool) -> tuple[str, str]:
    limit_and_class = f"{A_LIMIT}, and the pod {A_RUNTIME_CLASS}"
    if asked in ASKS_FOR_NONE and needs_a_class:
        return "its pod asked for none", limit_and_class
    if asked in ASKS_FOR_NONE:
        return "its pod asked for none", A_LIMIT
    if asked == "all":  # CUDA's images set that, and the device plugin would have replaced it
        return "its pod has no GPU limit, and did not get the nvidia runtime", limit_and_class
    return "its pod was allotted one, but did not get the nvidia runtime", f"Set {A_RUNTIME_CLASS} in the pod's spec"


_variable = if_known(otherwise=None)(process_variable)


@if_known(otherwise=[])
def _engines_without_nvidia_default(node: Root) -> list[str]:
    """Return a line of evidence for each engine in use whose default runtime injects no GPU."""
    engines = [each for each in find_engines(node) if each.serves and each.understood]
    plain = [each for each in engines if not each.nvidia_default and not each.hooks]
    return [f"the default runtime of {each.title} is {each.default}" for each in plain]

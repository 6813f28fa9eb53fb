"""The variables that select GPUs name GPUs that are there."""

import re

from gpuvalidate import (
    DEVICES,
    GPU,
    LIBRARIES,
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Root,
    Settings,
    check,
)
from gpuvalidate.node.driver.containers import other_containers
from gpuvalidate.node.probes.nvml import Gpu, Nvml
from gpuvalidate.node.system.machine import variable
from gpuvalidate.node.system.processes import process_variable

from ..driver.slurm_job import our_job

HIDDEN = Code(
    "cuda.devices-hidden",
    "CUDA_VISIBLE_DEVICES or NVIDIA_VISIBLE_DEVICES leaves a program without a GPU.",
    action="reconfigure",
    rule="It fails when CUDA_VISIBLE_DEVICES hides every GPU in our own container or in a --pid. It warns when the"
    " variable hides only some GPUs that it names, or is only set in the shell that validates a node. It also fails"
    " when NVIDIA_VISIBLE_DEVICES of a --pid asks for no GPU of the node, and that container has none.",
    kind="application",
)
RENUMBER = "unset CUDA_VISIBLE_DEVICES, or count from 0: a container or job numbers only its own GPUs"
ASKS_FOR_NONE = ("", "void", "none")


@check(needs=DEVICES | GPU, required=False, reads=["pid"])
def variables(node: Root, settings: Settings, nvml: Nvml) -> Findings:
    """CUDA_VISIBLE_DEVICES, here and in each --pid, selects GPUs that are there. So does NVIDIA_VISIBLE_DEVICES."""
    for pid in settings.pid:
        yield from _judge_variables_of(node, settings, pid, nvml.gpus)
    if (job := our_job(node, settings)) and job.hook:
        if not settings.pid:
            raise NotApplicable("CUDA_VISIBLE_DEVICES is meant for the Slurm job, not for its prolog or epilog")
    elif (value := variable(node, "CUDA_VISIBLE_DEVICES")) is not None:
        yield from _judge_our_variable(settings, value, nvml.gpus)
    elif not settings.pid:
        raise NotApplicable("CUDA_VISIBLE_DEVICES is not set")


def _judge_our_variable(settings: Settings, value: str, gpus: list[Gpu]) -> Findings:
    """Warn if our own CUDA_VISIBLE_DEVICES names GPUs that are not there."""
    yield Examined()
    count = _device_count(gpus)
    selected, flaw = _selection(value, gpus, count)
    if not flaw or (settings.scope == "container" and not selected):  # there, cuda.init fails with the real error
        return
    yield Caution(
        f"CUDA_VISIBLE_DEVICES hides {_how_many(selected)} from programs that are started here",
        evidence=[f"CUDA_VISIBLE_DEVICES={value}", flaw],
        fix=RENUMBER,
        code=HIDDEN,
    )


def _judge_variables_of(node: Root, settings: Settings, pid: int, gpus: list[Gpu]) -> Findings:
    """Judge both variables of one --pid."""
    name = f"/proc/{pid}/root"
    root = next(each.root for each in other_containers(node, settings) if each.root.name == name)
    subject = f"root {name}"
    for_cuda = process_variable(node, pid, "CUDA_VISIBLE_DEVICES")
    for_toolkit = process_variable(node, pid, "NVIDIA_VISIBLE_DEVICES")
    device_files = root.names("/dev", "nvidia[0-9]*")
    yield Examined(subject)

    # The toolkit reads its variable only as it creates a container, and CDI then sets it to void.
    has_gpu = device_files or root.stat("/dev/dxg")
    if not has_gpu and (flaw := _toolkit_flaw(for_toolkit, gpus)):
        yield Fault(
            f"NVIDIA_VISIBLE_DEVICES gives process {pid} no GPU",
            evidence=[f"/proc/{pid}/environ: NVIDIA_VISIBLE_DEVICES={for_toolkit}", flaw, f"no {name}/dev/nvidia0"],
            fix="Recreate the container with a GPU: docker run --gpus all, or a nvidia.com/gpu limit",
            code=HIDDEN,
            subject=subject,
            breaks=DEVICES | LIBRARIES,
            action="recreate-container",
        )
        return
    if for_cuda is not None:
        count = _device_count(gpus)
        if device_files and not any(gpu.mig for gpu in gpus):
            count = min(count, len(device_files))
        yield from _hidden_from_process(pid, subject, for_cuda, *_selection(for_cuda, gpus, count))


def _hidden_from_process(pid: int, subject: str, value: str, selected: int, flaw: str) -> Findings:
    """Yield a fault if the flaw leaves the process no GPU, or a warning if it leaves some."""
    if not flaw:
        return
    summary = f"CUDA_VISIBLE_DEVICES hides {_how_many(selected)} from process {pid}"
    evidence = [f"/proc/{pid}/environ: CUDA_VISIBLE_DEVICES={value}", flaw]
    fix = f"Where the process is started: {RENUMBER}. Then restart it"
    if selected:
        yield Caution(summary, evidence=evidence, fix=fix, code=HIDDEN, subject=subject)
    else:
        yield Fault(summary, evidence=evidence, fix=fix, code=HIDDEN, subject=subject)


def _selection(value: str, gpus: list[Gpu], count: int) -> tuple[int, str]:
    """How many devices this CUDA_VISIBLE_DEVICES selects out of `count`, and what is wrong with it, if anything.

    CUDA takes the entries before the first that is not valid, and does not start if one is repeated.
    """
    if not value.strip():
        return 0, "an empty value selects no GPU"
    entries = [entry.strip() for entry in value.strip().rstrip(",").split(",")]
    for position, entry in enumerate(entries):
        if not _exists(entry, gpus, count):
            return position, f"{entry!r} is none of the {count} devices, which are numbered from 0"
        if entry in entries[:position]:
            return 0, f"{entry!r} is named twice"
    return len(entries), ""


def _toolkit_flaw(value: str | None, gpus: list[Gpu]) -> str:
    """Why this NVIDIA_VISIBLE_DEVICES asks for no GPU of the node. Empty if it does, or may."""
    if value is None:
        return ""
    if value in ASKS_FOR_NONE:
        return "that value asks for no GPU"
    for entry in value.split(","):
        if re.fullmatch(r"\d+|(GPU|MIG)-.*", entry) and not _exists(entry, gpus, len(gpus)):
            return f"{entry!r} is none of the node's {len(gpus)} GPUs"
    return ""


def _exists(entry: str, gpus: list[Gpu], count: int) -> bool:
    """Whether an entry names a device: by its index, by the start of its UUID, or as MIG-GPU-UUID/1/0."""
    if index := re.match(r"[0-9]{1,9}", entry):
        return int(index[0]) < count
    if not entry.startswith(("GPU-", "MIG-")):
        return False
    start = entry.replace("MIG-GPU-", "GPU-").partition("/")[0].lower()
    uuids = [gpu.uuid or "" for gpu in gpus] + [each.uuid for gpu in gpus for each in gpu.instances]
    return any(uuid.lower().startswith(start) for uuid in uuids)


def _device_count(gpus: list[Gpu]) -> int:
    """Return how many devices CUDA can number: MIG instances, and GPUs that have none."""
    return sum(len(gpu.instances) or 1 for gpu in gpus)


def _how_many(selected: int) -> str:
    """Return in words how many GPUs are hidden, when `selected` are left."""
    if selected:
        return "some of the GPUs that it names"
    return "every GPU"

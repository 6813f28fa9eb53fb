"""A container may open its GPUs."""

from gpuvalidate import DEVICES, GPU, Code, Examined, Fault, Findings, NotApplicable, Root, check
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.probes.probe import CONTROL
from gpuvalidate.node.probes.stuck import process_age
from gpuvalidate.node.system.machine import variable

JUST_STARTED = 10  # seconds: the period of the CPU manager, the quickest thing that takes access away
NEVER_GRANTED = Code(
    "driver.access-never-granted",
    "The device cgroup of a container that has only just started refuses its GPUs. The toolkit mounted the device"
    " files without allowing them, as it does under no-cgroups = true.",
    action="reconfigure",
    rule=f"The container is under {JUST_STARTED} s old. That is the period of the CPU manager, the quickest"
    " thing that takes access away.",
)
CPU_MANAGER = Code(
    "driver.access-lost-to-cpu-manager",
    "The device cgroup of a pod with pinned CPUs refuses its GPUs. The kubelet's static CPU manager rewrites the"
    " cgroup, and drops the devices that only the toolkit's hook had allowed.",
    action="recreate-container",
    rule=f"The container is a Kubernetes pod of {JUST_STARTED} s or more that may use only some of the CPUs.",
)
RELOAD = Code(
    "driver.access-lost-to-reload",
    "The device cgroup of a running container refuses its GPUs. Most often systemd reloaded, and dropped the devices"
    " that have no link in /dev/char or that only the toolkit's hook had allowed.",
    action="recreate-container",
    rule="It is named when neither of the other two reasons fits.",
)
PASS_DEVICES = "have the engine itself grant the devices: use CDI, or set PASS_DEVICE_SPECS=true on the device plugin"
NO_CGROUPS = "nvidia-ctk config --in-place --set nvidia-container-cli.no-cgroups=false"


@check(breaks=DEVICES | GPU, scope="container")
def device_cgroup(node: Root, nvml_answer: Nvml) -> Findings:
    """The container's device cgroup lets it open its GPUs. If not, NVML says only "Unknown Error".

    A container cannot see the node's config, so this names the likeliest reason. To be sure, run gpuvalidate on the
    node.
    """
    refused = nvml_answer.refused
    if nvml_answer.failure:
        refused = nvml_answer.failure.refused
    if nvml_answer.failure and nvml_answer.failure.code is None:
        raise NotApplicable("NVML did not return, so the device files were not tried")
    yield Examined()
    denied = [path for path, error in refused.items() if error == "EPERM"]
    # Slurm shows a job every device file, and denies those of other jobs.
    if CONTROL in denied or (denied and not nvml_answer.working):
        evidence = [f"{', '.join(denied)}: Operation not permitted", str(nvml_answer.failure or "NVML lists no GPU")]
        yield _likeliest_reason(node, evidence)


def _likeliest_reason(node: Root, evidence: list[str]) -> Fault:
    """Return the fault of a container that is denied its GPUs, named after the most likely reason."""
    if (age := process_age(node, 1)) is not None and age < JUST_STARTED:
        return Fault(
            "The container was never allowed its GPUs, as happens under no-cgroups = true",
            evidence=[*evidence, "the container has only just started"],
            fix=f"On the node, unless its engine is rootless: {NO_CGROUPS}. Then recreate the container",
            code=NEVER_GRANTED,
        )
    if variable(node, "KUBERNETES_SERVICE_HOST") and (pinned := _pinned_cpus(node)):
        return Fault(
            "The pod has lost access to its GPUs, most likely to the static CPU manager",
            evidence=[*evidence, pinned],
            fix=f"Recreate the pod, and {PASS_DEVICES}",
            code=CPU_MANAGER,
        )
    return Fault(
        "The container has lost access to its GPUs, most likely when systemd reloaded",
        evidence=evidence,
        fix="Recreate the container. On the node, make the /dev/char links with gpuvalidate --only devchar --fix,"
        f" and {PASS_DEVICES}. If a new container fails at once, and the engine is not rootless: {NO_CGROUPS}",
        code=RELOAD,
    )


def _pinned_cpus(node: Root) -> str | None:
    """A line of evidence if the container may use only some of the CPUs."""
    online = node.value("/sys/devices/system/cpu/online")
    for path in ("/sys/fs/cgroup/cpuset.cpus.effective", "/sys/fs/cgroup/cpuset/cpuset.cpus"):
        if online and (ours := node.value(path)) and ours != online:
            return f"{path}: {ours}, of {online}"
    return None

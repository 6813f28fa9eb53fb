"""The whole chain, from the scheduler and the plugin to a kernel on the GPU."""

from gpuvalidate import SOME_GPU, Code, Examined, Fault, Findings, NotApplicable, Note, Settings, Unreadable, check
from gpuvalidate.kube.facts.claims import DEVICE_CLASSES
from gpuvalidate.kube.facts.readers import ClusterNode, NodePods, Offer, dra_devices, workload_pod_end
from gpuvalidate.kube.pods import PodEnd

from .fixes import WHOLE_STACK

CANNOT_START = Code(
    "device-plugin.pod-cannot-start",
    "The kubelet or the container runtime refused a pod that requests one GPU. The evidence is their own message.",
    action="reconfigure",
)
POD_FAILED = Code(
    "device-plugin.pod-failed",
    "A pod that was given one GPU ran gpuvalidate in container scope, and that found a cause.",
    action="reconfigure",
)

RESTART_PLUGIN = "Delete the device plugin's pod on this node"
# Words in the runtime's message, and their fix. The first match wins.
FIXES = {
    # The right command differs between containerd, k3s, k0s, CRI-O and the operator, and a wrong one can stop the node.
    "no runtime for": "Add the runtime to the engine. To learn how, run on the node: gpuvalidate --only toolkit",
    "k8s.device-plugin.nvidia.com/": f"{RESTART_PLUGIN}, so that it writes its CDI spec again",
    "management.nvidia.com/": "Delete the operator's toolkit pod on this node, so that it writes its CDI spec again",
    "CDI": "Run this on the node, now and at every boot: nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml",
    "Allocate": f"{RESTART_PLUGIN}, so that it registers again",
    "prepare dynamic resources": "Delete the DRA driver's pod on this node, so that it registers again",
    "nvidia-container-cli": "Fix the error that this shows on the node: nvidia-container-cli -k -d /dev/tty info",
}
OTHER_FIX = "Fix the error in the evidence. On the node, journalctl -u kubelet -u containerd -u crio shows more"
# The kubelet ended the pod for reasons of its own, which say nothing about the GPUs.
DISPLACED = ("Evicted", "Preempting", "Terminated", "NodeShutdown")


@check(needs=WHOLE_STACK, workload=True)
def workload_pod(
    workload_image: str,
    cluster_node: ClusterNode,
    gpu_plugin: str | None,
    offer: Offer,
    pods: NodePods | None,
    gpu_runtime_class: str | None,
    settings: Settings,
) -> Findings:
    """A pod that requests one GPU starts, and passes container scope.

    It needs --workload-image. The pod goes through the scheduler, and meets the restricted Pod Security level. If only
    DRA offers the GPUs, it claims one device of the class gpu.nvidia.com, or else mig.nvidia.com.

    If no GPU is free, the check is skipped. Under --require-workload it is then undecided.
    """
    if any(offer.allocatable.values()):
        resource = _free_resource(offer, pods, settings)
    else:
        resource = _device_class(cluster_node, settings)
    end = workload_pod_end(cluster_node, workload_image, resource, gpu_runtime_class, *_pod_options(settings))
    if end.passed:
        yield Note("a GPU pod passed")
    elif end.kind == "busy":
        raise _untested(settings, f"busy: {end.description}")
    elif end.kind == "refused" and end.reason not in DISPLACED:
        yield _cannot_start(resource, end)
    elif end.exit_code == 1 and end.message.startswith("FAIL "):
        yield _failed(resource, end)
    else:
        raise Unreadable(f"the workload pod gave no verdict: {end.description}")
    yield Examined(resource)


def _free_resource(offer: Offer, pods: NodePods | None, settings: Settings) -> str:
    """Return a GPU resource of which pods do not hold every device."""
    for name, count in sorted(offer.allocatable.items()):
        held = 0
        if pods:
            held = pods.requested.get(name, 0)
        if count > held:
            return name
    raise _untested(settings, "busy: pods hold every GPU")


def _device_class(cluster_node: ClusterNode, settings: Settings) -> str:
    """Return the DeviceClass to claim where only DRA offers the GPUs."""
    published = dra_devices(cluster_node)
    for kind, device_class in DEVICE_CLASSES.items():
        if kind in published:
            return device_class
    raise _untested(settings, "the node offers no GPU for a pod to request or to claim")


def _untested(settings: Settings, reason: str) -> Exception:
    """Return the exception for a pod that could not be tried: a skip, or under --require-workload undecided."""
    if settings.require_workload:
        return Unreadable(reason)
    return NotApplicable(reason)


def _pod_options(settings: Settings) -> list[str]:
    """Return the options of this run that the pod's own run gets too."""
    options = []
    if settings.cuda_version:
        options.append(f"--cuda-version={settings.cuda_version}")
    if settings.require_workload:
        options.append("--require-workload")
    return options


def _cannot_start(resource: str, end: PodEnd) -> Fault:
    """Return the fault of a pod that was refused, with the fix that its message calls for."""
    fix = next((fix for words, fix in FIXES.items() if words in end.message), OTHER_FIX)
    summary = f"A pod that requests {resource} cannot start: {end.reason}"
    return Fault(summary, evidence=[end.description], fix=fix, code=CANNOT_START)


def _failed(resource: str, end: PodEnd) -> Fault:
    """Return the cause in the pod's termination message, whose first line is `FAIL CODE: SUMMARY`."""
    lines = [line.strip() for line in end.message.splitlines()]
    return Fault(
        f"A pod with {resource} cannot use it: {lines[0].partition(': ')[2]}",
        evidence=[line for line in lines if not line.startswith("Fix: ")],
        fix=next((line.removeprefix("Fix: ") for line in lines if line.startswith("Fix: ")), OTHER_FIX),
        code=POD_FAILED,
        subject=SOME_GPU,
    )

"""How a pod that runs once has ended, or why it cannot start."""

from typing import Literal

from msgspec import Struct

from gpuvalidate.kube.api import Object
from gpuvalidate.kube.exclusion import is_refused_by_quota
from gpuvalidate.kube.nodes import condition_of

Ending = Literal["exited", "busy", "image", "refused", "timeout"]
IMAGE_ERRORS = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
START_ERRORS = ("CreateContainerError", "CreateContainerConfigError", "RunContainerError")
NEVER_RAN = ("StartError", "ContainerCannotRun", "ContainerStatusUnknown")
# Not just "forbidden": so is a full quota, and everything while a restarted API server reads its RBAC rules.
ADMISSION_REFUSALS = ("violates PodSecurity", "security context constraint", "denied", '" not found', "failed quota")
PREEMPTED = ("PreemptionByScheduler", "PreemptionByKubeScheduler")  # older clusters have the second
PREEMPTED_BY_KUBELET = "Preempting"
SANDBOX_ERROR = "FailedCreatePodSandBox"  # only an event tells of it
CLAIM_ERROR = "FailedPrepareDynamicResources"  # the same, from a DRA driver
# A loaded runtime says these of a call that was only slow, and the kubelet tries again.
SLOW_RUNTIME = ("deadline exceeded", "failed to reserve", "name is reserved")


class PodEnd(Struct, frozen=True):
    """exited: its program ran. busy: the node has no room. image: not pulled. refused: kubelet or runtime said no."""

    kind: Ending
    reason: str  # Kubernetes' word for it
    message: str  # the termination message, or the runtime's
    exit_code: int | None = None

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def description(self) -> str:
        """The reason and the message, on one line."""
        return ": ".join(filter(None, (self.reason, " ".join(self.message.split()))))


def ending(pod: Object) -> PodEnd | None:
    """Return how the pod ended, or None while it is running or may still start."""
    status = pod.get("status", {})
    failed = status.get("phase") == "Failed"
    message = status.get("message", "")
    if failed and status.get("reason"):
        return _ended_by_kubelet(status["reason"], message)
    for container in status.get("containerStatuses") or ():
        if end := _container_end(container.get("state", {})):
            return end
    if failed:
        return PodEnd("refused", "Failed", message)
    return None


def ending_by_deletion(pod: Object) -> PodEnd:
    """Return the end of a pod that someone else has deleted. Giving way to a more important pod is no fault."""
    disruption = condition_of(pod, "DisruptionTarget")
    if disruption.get("reason") in PREEMPTED:
        return PodEnd("busy", "it had to give way to a pod of higher priority", disruption.get("message", ""))
    return PodEnd("refused", "Deleted", "it was deleted or evicted")


def _ended_by_kubelet(reason: str, message: str) -> PodEnd:
    if reason == "DeadlineExceeded":
        return PodEnd("timeout", reason, message)
    if reason == PREEMPTED_BY_KUBELET:
        return PodEnd("busy", reason, message)
    # A plugin that has no healthy device at all says so in other words.
    if reason.startswith("OutOf") or "requested number of devices unavailable" in message:
        return PodEnd("busy", reason, message)
    return PodEnd("refused", reason, message)


def _container_end(state: Object) -> PodEnd | None:
    """Return how a container with this state ended or failed to start. None while it may still run."""
    details = state.get("terminated") or state.get("waiting", {})
    reason = details.get("reason", "")
    message = details.get("message", "")
    if state.get("terminated"):
        if reason in NEVER_RAN:
            return PodEnd("refused", reason, message)
        return PodEnd("exited", reason, message, details["exitCode"])
    if reason in IMAGE_ERRORS:
        return PodEnd("image", reason, message)
    if reason in START_ERRORS and not _is_only_slow(message):
        return PodEnd("refused", reason, message)
    return None


def _is_only_slow(message: str) -> bool:
    return any(words in message for words in SLOW_RUNTIME)


def refusal_in(event: Object) -> PodEnd | None:
    """Return the lasting refusal that a Warning event reports, if any. No pod's status shows these."""
    reason = event.get("reason", "")
    message = event.get("message", "")
    lasting = False
    if reason == SANDBOX_ERROR:
        may_pass = "network" in message or _is_only_slow(message)
        lasting = not may_pass or event.get("count", 1) > 2
    elif reason == CLAIM_ERROR:
        lasting = event.get("count", 1) > 2
    elif reason == "FailedCreate":
        lasting = any(words in message for words in ADMISSION_REFUSALS) or is_refused_by_quota(message)
    elif reason == "FailedMount":
        lasting = message.endswith("not found")
    if lasting:
        return PodEnd("refused", reason, message)
    return None


def container_statuses(pod: Object) -> list[Object]:
    """Return the status of each container, init containers first."""
    status = pod.get("status", {})
    return [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]


def state_of(pod: Object) -> str:
    """Return the pod's state in a few words, as kubectl would."""
    for container in container_statuses(pod):
        if waiting := container.get("state", {}).get("waiting"):
            return ": ".join(filter(None, (waiting.get("reason"), waiting.get("message"))))
    return str(pod.get("status", {}).get("phase", "Pending"))

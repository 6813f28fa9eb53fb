"""Turn the end of a node's pod into that node's report, or into the reason why there is none."""

from shlex import quote

from gpuvalidate.cluster.job import JobSettings
from gpuvalidate.errors import UsageError
from gpuvalidate.fleet import codes
from gpuvalidate.kube.api import PODS, Api, ApiError, Request
from gpuvalidate.kube.exclusion import QUOTA_SCOPE, is_refused_by_quota
from gpuvalidate.kube.pods import PodEnd
from gpuvalidate.report.model import Report
from gpuvalidate.writers.json import find_report

# The container is named because a webhook may have added another.
LOG_QUERY = {"container": "gpuvalidate", "tailLines": 50_000, "limitBytes": 16 << 20}


class BusyNode(Report):
    """It stands for a full node, of which the run has learnt nothing."""


def report_of_pod(api: Api, settings: JobSettings, node: str, pod: str, end: PodEnd) -> Report:
    """Return the node's report, or a failure that says why it gave none. Raises ApiError if no node could give one."""
    if end.kind == "busy":
        problem = f"The node is busy, and has no room for the pod: {end.reason}"
        return BusyNode(node=node, verdict="undecided", problems=[problem])
    if end.kind != "exited":
        return _did_not_run(settings, node, end)
    try:
        report = find_report(_fetch_log(api, settings.namespace, pod), "the pod's log")
    except ApiError as error:
        if error.status in (0, 401, 403):
            raise
        return _no_report(node, end, error)
    except UsageError as error:
        return _no_report(node, end, error)
    report.node = node
    if report.verdict == "pass" and not end.passed:
        report.verdict = "undecided"
        report.problems = [f"The checks passed, but the exit status is {end.exit_code}"]
    return report


def _fetch_log(api: Api, namespace: str, pod: str) -> bytes:
    """Return the pod's log. Raises ApiError."""
    request = Request("get", PODS.within(namespace), pod, "log", query=LOG_QUERY, seconds=45)
    # A kubelet that the API server cannot reach gives status 500 every time, and must not delay the other nodes.
    try:
        return bytes(api.send(request, retry_seconds=1).data)
    except ApiError as error:
        if error.status not in (0, 401, 403, 429, 503):
            raise
    return bytes(api.send(request).data)


def _no_report(node: str, end: PodEnd, error: Exception) -> Report:
    summary = f"The run ended with exit status {end.exit_code} ({end.reason}), and its report did not arrive"
    fix = "Fix the error in the evidence. The API server must be able to fetch pod logs from this node"
    return codes.failure(node, codes.NO_REPORT, summary, [str(error), *end.message.splitlines()[-8:]], fix)


def _did_not_run(settings: JobSettings, node: str, end: PodEnd) -> Report:
    """Return a failed report for a node whose pod never gave one."""
    evidence = [end.description]
    if end.kind == "image":
        fix = "Check --image, and that the pods' service account has the pull secret"
        return codes.failure(node, codes.IMAGE_PULL, f"The node cannot pull {settings.image}", evidence, fix)
    if end.kind == "timeout":
        fix = f"If the node is only slow, raise --node-timeout. To see its state: kubectl describe node {quote(node)}"
        return codes.failure(node, codes.TIMEOUT, f"No report within {settings.seconds:g} s", evidence, fix)
    summary = f"The node's pod cannot run: {end.reason}"
    return codes.failure(node, codes.CANNOT_START, summary, evidence, _how_to_start(settings, end))


def _how_to_start(settings: JobSettings, end: PodEnd) -> str:
    """Return the fix for a pod that Kubernetes refused to create or start."""
    if "PodSecurity" in end.message:
        # Not this namespace as such: it may be shared, and its users would become root on every node.
        return (
            "Use a --namespace in which only administrators may create pods, and allow privileged pods there."
            f" If {settings.namespace} is one: kubectl label namespace {quote(settings.namespace)}"
            " pod-security.kubernetes.io/enforce=privileged --overwrite"
        )
    if settings.has_load_test and is_refused_by_quota(end.message):
        return (
            "The pod of a load test keeps other pods off its node, by an anti-affinity for all namespaces."
            f" The quotas of {settings.namespace} must allow such pods, in the scope {QUOTA_SCOPE}."
            f" To see them: kubectl describe quota -n {quote(settings.namespace)}"
        )
    if "not found" in end.message and end.reason in ("FailedCreate", "FailedMount"):
        return f"Check --service-account and --config-map: both must be in the namespace {settings.namespace}"
    return "Fix the error in the evidence. If no pod starts on the node, run the portable bundle there to learn why"

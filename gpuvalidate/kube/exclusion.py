"""Keep new pods off a node for as long as the pod that runs its load test exists.

The scheduler places no pod beside one whose anti-affinity names it. Our pod is bound by nodeName, and the kubelet does
not read the rule, so it starts beside the pods that are there. Unlike a taint, this needs no right on nodes, no
toleration passes it, and it ends with the pod, however that ends.
"""

import re

from gpuvalidate.kube.api import Object
from gpuvalidate.kube.nodes import HOSTNAME_LABEL

WELCOME_LABEL = "gpuvalidate.io/beside-load-test"  # a pod with it is not kept off
DAEMON_SET_LABEL = "pod-template-generation"  # Kubernetes gives it to these pods alone, such as the driver's
QUOTA_SCOPE = "CrossNamespacePodAffinity"


def affinity_against_new_pods() -> Object:
    """Return a pod's `affinity`. The chart's node Job has the same."""
    exempt = (WELCOME_LABEL, DAEMON_SET_LABEL)
    rule = {
        "topologyKey": HOSTNAME_LABEL,
        "namespaceSelector": {},  # all
        "labelSelector": {"matchExpressions": [{"key": label, "operator": "DoesNotExist"} for label in exempt]},
    }
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [rule]}}


def is_refused_by_quota(message: str) -> bool:
    """Whether a pod was refused in one of the two ways in which a cluster forbids such a rule.

    The API server asks for a quota of that scope, or the namespace has one that allows no pod.
    """
    return QUOTA_SCOPE in message or bool(re.search(r"limited: (count/)?pods=0\b", message))

"""Give each pod that holds a faulty GPU an event, since its owner may not be allowed to see the Node's."""

import hashlib
import logging

from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.kube.api import EVENTS, PODS, Api, ApiError, Object
from gpuvalidate.kube.events import event_about
from gpuvalidate.report.model import Report

log = logging.getLogger(__name__)
REASON = "GPUFaulty"
ENDED = ("Succeeded", "Failed")


class PodEvents:
    """Tells each pod once of each flaw. An error is only logged, and the next report tries again."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._told: set[str] = set()

    def tell(self, report: Report, flaws: list[Flaw]) -> None:
        holders = report.seen.holders
        news = {_token(uid, flaw): (uid, flaw) for flaw in flaws for uid in holders.get(flaw.subject, ())}
        if self._told.issuperset(news):
            return
        try:
            pods = {pod["metadata"]["uid"]: pod for pod in self._api.list(PODS, fields=f"spec.nodeName={report.node}")}
        except ApiError as error:
            log.warning("cannot find the pods that hold a faulty GPU of %s: %s", report.node, error)
            return
        for token, (uid, flaw) in news.items():
            if token not in self._told and self._tell_one(pods.get(uid), flaw, report.node, token):
                self._told.add(token)

    def _tell_one(self, pod: Object | None, flaw: Flaw, node: str, token: str) -> bool:
        """Return whether this pod is dealt with. The kubelet's checkpoint also names pods that have ended."""
        if not pod or pod.get("status", {}).get("phase") in ENDED:
            return True
        message = f"This pod holds a faulty GPU of the node {node} ({flaw.subject}): {flaw.summary} [{flaw.code}]"
        event = event_about(pod, "Pod", node, REASON, message, token)
        if flaw.action:
            event["action"] = flaw.action
        try:
            self._api.create(EVENTS.within(pod["metadata"]["namespace"]), event)
        except ApiError as error:
            log.warning("cannot create the event %s for the pod %s: %s", REASON, pod["metadata"]["name"], error)
            return False
        return True


def _token(uid: str, flaw: Flaw) -> str:
    """Return the end of the event's name. Every run gets the same, so that a restart makes no second event."""
    return hashlib.sha256(f"{uid} {flaw.code} {flaw.subject} {flaw.since}".encode()).hexdigest()[:16]

"""Write our marks on one Node: the record, the conditions, the taints and the label.

Each patch holds only for the version of the Node on which the decision was made. Otherwise it fails with status 409.
"""

from gpuvalidate.gate.kubernetes import repair_requests
from gpuvalidate.gate.kubernetes.record import Record, current_record
from gpuvalidate.gate.kubernetes.taints import taints_without
from gpuvalidate.gate.repairs import Repair
from gpuvalidate.kube.api import NODES, Api, Object
from gpuvalidate.kube.nodes import (
    CONDITION,
    HOLD,
    OUR_CONDITIONS,
    RECORD,
    TAINT,
    annotations_of,
    condition_of,
    labels_of,
    taints_of,
)


class Marks:
    """`node` follows the patches. Change `record` freely: each patch saves it."""

    def __init__(self, api: Api, node: Object, now: float) -> None:
        self.api = api
        self.node = node
        self.name: str = node["metadata"]["name"]
        self.now = round(now, 3)
        self.record = current_record(node, self.now)

    @property
    def labelled(self) -> bool:
        """A tainted node has a label of the same name, because the API can select nodes by label and not by taint."""
        return TAINT in labels_of(self.node)

    def save(self, through_status: bool) -> None:
        """Write the record if it has changed. An account that only publishes may patch nothing but the status."""
        if self.record.encoded() == annotations_of(self.node).get(RECORD):
            return
        if through_status:
            self._patch({}, part="status")
        else:
            self._patch({})

    def set_conditions(self, *conditions: Object) -> None:
        self._patch({"status": {"conditions": list(conditions)}}, part="status")

    def request(self, repair: Repair) -> None:
        """Make the two repair conditions ask for this, unless they do already."""
        self.record.repair = repair
        self.record.rebooted = self.record.rebooted and repair == "reboot"
        conditions = repair_requests.conditions(self.node, self.record)
        if not all(map(self._shows, conditions)):
            self.set_conditions(*conditions)

    def set_label(self, value: str | None) -> None:
        self._patch({}, labels={TAINT: value})

    def add_taint(self, key: str) -> None:
        self.record.closed[key] = self.now
        self.record.withheld.pop(key, None)
        taints = [*taints_without(self.node, key), {"key": key, "effect": "NoSchedule"}]
        self._patch({"spec": {"taints": taints}})

    def remove_taint(self, key: str) -> None:
        del self.record.closed[key]
        labels: dict[str, str | None] = {}
        if key == TAINT:
            labels[TAINT] = None
        self._patch({"spec": {"taints": taints_without(self.node, key)}}, labels=labels)

    def remove_all(self) -> bool:
        """Leave nothing of ours on the Node. Return whether there was anything."""
        if self.record.repair:  # first, or an engine could reboot a node that is open again
            self.request("")
        self.record = Record()
        others = taints_without(self.node, TAINT, HOLD)
        marked = others != taints_of(self.node) or self.labelled or RECORD in annotations_of(self.node)
        if marked:
            self._patch({"spec": {"taints": others}}, labels={TAINT: None})
        return self.remove_conditions(*OUR_CONDITIONS) or marked

    def withdraw_pass(self) -> bool:
        """Remove the condition if it is True, and return whether it was. What marks a broken node stays."""
        if condition_of(self.node, CONDITION).get("status") != "True":
            return False
        return self.remove_conditions(CONDITION)

    def remove_conditions(self, *kinds: str) -> bool:
        """Return whether the Node had any of them."""
        present = [kind for kind in kinds if condition_of(self.node, kind)]
        if present:
            self.set_conditions(*({"type": kind, "$patch": "delete"} for kind in present))
        return bool(present)

    def _shows(self, condition: Object) -> bool:
        shown = condition_of(self.node, condition["type"])
        return all(shown.get(key) == condition[key] for key in ("status", "message"))

    def _patch(self, body: Object, labels: dict[str, str | None] | None = None, part: str = "") -> None:
        """Patch the Node, or its subresource `part`, along with our record. It fails if the Node has changed."""
        metadata = {
            "resourceVersion": self.node["metadata"]["resourceVersion"],
            "annotations": {RECORD: self.record.encoded()},
        }
        if labels:
            metadata["labels"] = labels
        self.node = self.api.patch(NODES, self.name, {"metadata": metadata, **body}, part)

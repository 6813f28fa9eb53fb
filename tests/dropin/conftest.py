import os

import pytest

from gpuvalidate.dropin import cli
from gpuvalidate.dropin.flags import FLAGS, variable_of
from gpuvalidate.node.kubernetes.operator_paths import VALIDATIONS
from tests.support.apiserver import ApiServer, gpu_node
from tests.support.command import COMMAND, Outcome
from tests.support.daemons import Daemon
from tests.support.node import DRIVER_CONTAINER


class Operator:
    """Runs nvidia-validator on a simulated node, with the variables that the operator would set."""

    namespace = "gpu-operator"

    def __init__(self, node, api, folder, monkeypatch, capfd):
        self.api, self.folder, self._monkeypatch, self._capfd = api, folder, monkeypatch, capfd
        self.member = api.add("nodes", gpu_node("gpu-7"))
        self.labels = self.member["metadata"]["labels"]
        self.status, self.termination_log = node / VALIDATIONS, folder / "termination-log"
        self.variables = {
            "NODE_NAME": "gpu-7",
            "OPERATOR_NAMESPACE": self.namespace,
            "OUTPUT_DIR": self.status,
            "DRIVER_INSTALL_DIR_CTR_PATH": node / DRIVER_CONTAINER,
            "KUBECONFIG": api.kubeconfig,
            "GPUVALIDATE_HOST_ROOT": node.root,
            "GPUVALIDATE_TERMINATION_LOG": self.termination_log,
        }

    def _environment(self, component, more):
        return {name: str(value) for name, value in {**self.variables, "COMPONENT": component, **more}.items()}

    def run(self, component, *arguments, **variables):
        with self._monkeypatch.context() as patch:
            for name, value in self._environment(component, variables).items():
                patch.setenv(name, value)
            status = cli.main(list(arguments))
        return Outcome(status, None, *self._capfd.readouterr())

    def start(self, component, **variables):
        """With a poll so slow that only noticing a change can end the wait."""
        waiting = {"WITH_WAIT": "true", "SLEEP_INTERVAL_SECONDS": 3600, **variables}
        environment = os.environ | self._environment(component, waiting)
        return Daemon([COMMAND.with_name("nvidia-validator")], self.folder / "log", env=environment)

    def files(self):
        """The status files that the validator writes."""
        return {file.name: file.read_text() for file in self.status.glob("[!.]*")}

    def runs_the_driver(self, kind="ClusterPolicy"):
        owner = {"apiVersion": "nvidia.com/v1", "kind": kind, "name": "policy", "uid": "1", "controller": True}
        labels = {"app.kubernetes.io/component": "nvidia-driver"}
        metadata = {"name": "nvidia-driver-daemonset", "labels": labels, "ownerReferences": [owner]}
        self.api.add("daemonsets", {"metadata": metadata}, self.namespace)


@pytest.fixture
def operator(node, tmp_path, monkeypatch, capfd):
    for name in FLAGS:
        monkeypatch.delenv(variable_of(name), raising=False)
    with ApiServer(tmp_path) as api:
        api.allow = {"get nodes", "get daemonsets", "list daemonsets"}
        api.allow |= {f"{verb} pods" for verb in ("create", "get", "list", "delete")}
        yield Operator(node, api, tmp_path, monkeypatch, capfd)

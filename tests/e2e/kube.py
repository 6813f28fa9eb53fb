"""A handle on the test cluster (tests/e2e/cluster/cluster) for end-to-end tests and benchmarks."""

import json
import os
import subprocess
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
SCRIPT = PROJECT / "tests/e2e/cluster/cluster"
CLUSTER_DIR = Path(os.environ.get("CLUSTER_DIR", "/var/tmp/gpuvalidate-cluster"))
NODE = "test-node"


def wait_for(look, what, timeout=120):
    """The first true value of look(). `what` is text, or a function that describes the state after a timeout."""
    deadline = time.monotonic() + timeout
    while not (value := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {timeout} s: {what() if callable(what) else what}")
        time.sleep(1)
    return value


class Cluster:
    node = NODE

    def __init__(self, name=None):
        self.name = name or os.environ.get("CLUSTER_NAME", "e2e")
        self.devices = CLUSTER_DIR / "run" / self.name / "devices"  # granted to each container that is given a GPU
        self.kubeconfig = CLUSTER_DIR / "run" / self.name / "super-admin.conf"

    def missing(self):
        """Why no cluster can start here, or None."""
        if os.geteuid() != 0:
            return "needs root"
        if not (CLUSTER_DIR / "pause/pause").exists():
            return "run tests/e2e/cluster/cluster install"
        if not Path("/sys/fs/cgroup/memory").is_dir():
            return "the test cluster needs cgroup v1"
        return None

    def command(self, *arguments):
        return ["env", f"CLUSTER_NAME={self.name}", str(SCRIPT), *map(str, arguments)]

    def script(self, *arguments, stdin=None, check=True, timeout=300):
        """Run a subcommand of the cluster script: up, down, build, import, buildah."""
        done = subprocess.run(
            self.command(*arguments), input=stdin, capture_output=True, text=True, timeout=timeout, cwd=PROJECT
        )
        if check and done.returncode:
            raise AssertionError(f"{arguments} exited {done.returncode}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}")
        return done

    def run(self, *command, **options):
        """Run a program of this machine where it reaches the API, with KUBECONFIG set to an administrator's."""
        return self.script("exec", *command, **options)

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options).stdout

    def helm(self, *arguments, **options):
        return self.run("helm", *arguments, **options).stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def apply(self, *objects, namespace=None):
        where = ["-n", namespace] if namespace else []
        objects = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("apply", *where, "-f", "-", stdin=objects)

    def describe(self, namespace):
        """What a person would look at when a pod misbehaves."""
        pods = self.kubectl("get", "pods", "-n", namespace, "-o", "name").split()
        logs = [self.run("kubectl", "logs", "-n", namespace, "--all-containers", pod, check=False) for pod in pods]
        state = self.kubectl("get", "pods,events", "-n", namespace)
        return "\n".join([state, *(log.stdout[-3000:] + log.stderr for log in logs)])

    def wait_for_pod(self, namespace, ready, *selection, timeout=120):
        """The first pod, among `kubectl get pods SELECTION`, for which ready(pod) is true."""

        def look():
            return next(filter(ready, self.get("pods", "-n", namespace, *selection)["items"]), None)

        return wait_for(look, lambda: self.describe(namespace), timeout)

    def run_pod(self, namespace, name, container, **spec):
        """Run one container to its end, and return its `terminated` state with the log added as "log"."""
        spec = {
            "restartPolicy": "Never",
            "containers": [{"name": "main", "imagePullPolicy": "Never", **container}],
            **spec,
        }
        metadata = {"name": name, "labels": {"run": name}}
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, namespace=namespace)
        pod = self.wait_for_pod(namespace, finished, "-l", f"run={name}")
        state = pod["status"]["containerStatuses"][0]["state"]["terminated"]
        return {**state, "log": self.kubectl("logs", "-n", namespace, name)}


def finished(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def ready(pod):
    return any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", []))


def overlay(folder, base, image, **more):
    """A kustomization in `folder` on k8s/BASE with that image, as a user would write it."""
    name, _, tag = image.rpartition(":")
    folder.mkdir(exist_ok=True)
    content = {
        "resources": [os.path.relpath(PROJECT / "k8s" / base, folder)],
        "images": [{"name": "gpuvalidate", "newName": name, "newTag": tag}],
    }
    (folder / "kustomization.yaml").write_text(json.dumps(content | more))
    return folder

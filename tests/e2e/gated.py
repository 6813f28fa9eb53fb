"""The test cluster's node with a simulated driver, and the commands that gate it."""

import contextlib
import json
import subprocess

from gpuvalidate.kube.nodes import RECORD, condition_of
from tests.e2e.kube import wait_for
from tests.support.command import COMMAND, Outcome
from tests.support.daemons import sample
from tests.support.marks import record_in, shown

CHECKS = "--only=driver,cuda"
# Under `cluster exec` a signal does not reach the command, so it is ended when its stdin closes.
UNTIL_STDIN_CLOSES = '"$@" </dev/null & read -r _; kill $!; wait'
SCRAPE = """
import http.client
connection = http.client.HTTPConnection("127.0.0.1", 9405)
connection.request("GET", "/metrics")
print(connection.getresponse().read().decode())
"""


def pause(**more):
    return {"name": "main", "image": "localhost/pause:latest", "imagePullPolicy": "Never", **more}


GPU_POD = {"containers": [pause(resources={"limits": {"nvidia.com/gpu": 1}})]}


def is_unschedulable(pod):
    return condition_of(pod, "PodScheduled").get("reason") == "Unschedulable"


class Gated:
    def __init__(self, cluster, image, namespace, tree, log):
        self.cluster, self.image, self.namespace, self.tree, self.log = cluster, image, namespace, tree, log

    def node(self):
        return self.cluster.get("node", self.cluster.node)

    def state(self):
        return shown(self.node())

    def reaches(self, state):
        wait_for(lambda: self.state() == state, lambda: f"{self.state()}, not {state}\n{self.describe()}")

    def describe(self):
        return f"{record_in(self.node())}\n{self.log.read_text()}\n{self.cluster.describe(self.namespace)}"

    def events(self):
        return [event["reason"] for event in self.cluster.get("events", "-n", "default")["items"]]

    def label(self, *labels):
        self.cluster.kubectl("label", "--overwrite", "node", self.cluster.node, *labels)

    def edit_record(self, **changes):
        record = json.dumps(record_in(self.node()) | changes)
        self.cluster.kubectl("annotate", "--overwrite", "node", self.cluster.node, f"{RECORD}={record}")

    def add(self, kind, name, spec):
        version = {"Pod": "v1", "DaemonSet": "apps/v1"}[kind]
        item = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
        self.cluster.apply(item, namespace=self.namespace)

    def add_daemon_set(self, name, pod):
        labels = {"app": name}
        template = {"metadata": {"labels": labels}, "spec": pod}
        self.add("DaemonSet", name, {"selector": {"matchLabels": labels}, "template": template})

    def sweep(self, *options, on_node=()):
        """Run `cluster --publish --taint`, with the kernel."""
        ours = ["--image", self.image, "--namespace", self.namespace, "--json=-", "--publish", "--taint", *options]
        theirs = [f"--host-root=/host{self.tree.root}", CHECKS, *on_node]
        done = self.cluster.run(COMMAND, "cluster", *ours, "--", *theirs, check=False)
        return Outcome(done.returncode, json.loads(done.stdout or "null"), "", done.stderr)

    @contextlib.contextmanager
    def running(self, *command):
        """Run a program of this machine inside the cluster, until the block ends or its stdin closes."""
        with open(self.log, "a") as log:
            argv = self.cluster.command("exec", *command)
            with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log):
                yield

    def watch(self, *options):
        place = ["--host-root", self.tree.root, "--node-name", self.cluster.node, CHECKS]
        command = [COMMAND, "watch", "--interval=500ms", "--publish", "--taint", *place, *options]
        return self.running("bash", "-c", UNTIL_STDIN_CLOSES, "-", *command)

    def metric(self, name, **labels):
        return sample(self.cluster.run("/usr/bin/python3", "-c", SCRAPE, check=False).stdout, name, **labels)

    def await_runs(self, more):
        """Wait until the watcher has made this many more runs."""
        first = wait_for(lambda: self.metric("gpuvalidate_watch_runs_total"), self.describe)
        wait_for(lambda: self.metric("gpuvalidate_watch_runs_total") >= first + more, self.describe)

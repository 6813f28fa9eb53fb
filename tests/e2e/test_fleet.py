"""`cluster`, gating and the device-plugin validator, on a real kubelet and API server and a simulated node's files."""

import json
import os
import signal
import subprocess

import pytest

from gpuvalidate.kube.nodes import CONDITION, RECORD, TAINT, condition_of, taints_of
from tests.e2e.kube import PROJECT, wait_for
from tests.e2e.releases import gate, pointed_at
from tests.support.baseline import SHORT_LOAD_TEST
from tests.support.command import COMMAND, Outcome, validate
from tests.support.history import at
from tests.support.network import add_adapters
from tests.support.tree import UPTIME

pytestmark = pytest.mark.e2e


def outcome_of(done):
    return Outcome(done.returncode, json.loads(done.stdout or "null"), "", done.stderr)


def nothing_left(cluster, namespace):
    return wait_for(lambda: not cluster.get("jobs,pods", "-n", namespace)["items"], lambda: cluster.describe(namespace))


@pytest.fixture
def sweep(cluster, image, namespace, node):
    """sweep(*options) runs `cluster`. The Job mounts the node's /, in which the simulated tree lies."""
    node.healthy(gpus=8)

    def run(*options, on_node=()):
        ours = ["--image", image, "--namespace", namespace, "--json=-", *options]
        theirs = [f"--host-root=/host{node.root}", "-m", "not workload", *on_node]
        return outcome_of(cluster.run(COMMAND, "cluster", *ours, "--", *theirs, check=False))

    return run


@pytest.fixture
def on_the_node(cluster, namespace, node):
    """The command for the device-plugin validator, with the real kubelet's folder in the simulated tree."""
    node.healthy(gpus=8).process(900, "/usr/bin/kubelet")
    place = ["--host-root", node.root, "--mounts", "/var/lib/kubelet=/var/lib/kubelet", "--node-name", cluster.node]
    return [COMMAND, "--only=device-plugin", "--json=-", "--namespace", namespace, *place]


def test_a_failure_taints_the_node_and_a_pass_lifts_it(cluster, namespace, sweep):
    def gated():
        found = cluster.get("node", cluster.node)
        return sorted(taint["key"] for taint in taints_of(found)), condition_of(found, CONDITION)["status"]

    cluster.kubectl("taint", "node", cluster.node, "team=ml:NoSchedule")
    try:
        outcome = sweep("--publish", "--taint", on_node=["--expect-gpus=9"])
        assert (outcome.status, [cause["nodes"] for cause in outcome.causes]) == (1, [[cluster.node]]), outcome
        assert gated() == ([TAINT, "team"], "False")
        assert "GPUValidationFailed" in cluster.kubectl("describe", "node", cluster.node)
        outcome = sweep("--publish", "--taint", "--expect-driver=550", "--expect-nodes=1", on_node=["--expect-gpus=8"])
        assert outcome.status == 0, outcome
        assert gated() == (["team"], "True")
    finally:
        cluster.kubectl("taint", "node", cluster.node, "team-")
        cluster.run(COMMAND, "ungate", "--all")
    nothing_left(cluster, namespace)


def test_a_dry_run_marks_nothing_and_one_bad_node_is_tolerated(cluster, sweep):
    """The second node has no kubelet, so it fails. Only the first can give a report that would close it."""
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "dead"}})
    try:
        events = cluster.kubectl("get", "events", "-n", "default", "--field-selector=source=gpuvalidate", "-o", "name")
        options = [f"--nodes={cluster.node},dead", "--tolerate=50%"]
        outcome = sweep(*options, "--dry-run", "--taint", "--publish", on_node=["--expect-gpus=9"])
        assert (outcome.status, outcome.report["dry_run"]["close"]) == (1, [cluster.node]), outcome
        assert gate(cluster) == (None, False)
        assert RECORD not in cluster.get("node", cluster.node)["metadata"]["annotations"]
        now = cluster.kubectl("get", "events", "-n", "default", "--field-selector=source=gpuvalidate", "-o", "name")
        assert set(now.split()) <= set(events.split())

        outcome = sweep(*options)
        assert (outcome.status, outcome.report["tolerance"]["nodes"]) == (0, ["dead"]), outcome
        assert outcome.codes == ["cluster.node-not-ready"]
    finally:
        cluster.kubectl("delete", "node", "dead")


def test_strict_sees_the_flapping_port_that_the_watcher_saw(node, sweep):
    """The port is up, and its counter means nothing without an earlier reading."""
    [port] = add_adapters(node, 1)
    history = node.root / "var/lib/gpuvalidate"
    for minute, drops in enumerate([40, 43]):
        node.write(f"{port}/counters/link_downed", f"{drops}\n")
        validate(at(node, UPTIME + 60 * minute), "--only=network", "--state-dir", history)
    before = {path: path.read_bytes() for path in history.iterdir()}
    outcome = sweep("--strict", on_node=["--only=network"])
    assert (outcome.codes, outcome.report["nodes"][0]["notices"]) == (["network.port-flapping"], []), outcome
    assert {path: path.read_bytes() for path in history.iterdir()} == before


def test_a_repaired_node_is_accepted_only_with_its_marks_lifted(cluster, image, namespace, node, sweep, tmp_path):
    def accept(*on_node):
        script = [PROJECT / "examples/accept/kubernetes.sh", 8, cluster.node, f"--image={image}"]
        script += [f"--namespace={namespace}", "--", *pointed_at(node), *on_node]
        shell = f'cd {tmp_path} && PATH={COMMAND.parent}:$PATH {SHORT_LOAD_TEST} exec "$@"'
        done = cluster.run("sh", "-c", shell, "sh", *script, check=False)
        cordoned = cluster.get("node", cluster.node)["spec"].get("unschedulable", False)
        return done, (done.returncode, "are accepted" in done.stderr, cordoned, gate(cluster))

    try:
        sweep("--publish", "--taint", "--taint-grace=0", on_node=["--expect-ports=1"])
        assert gate(cluster) == ("False", True)
        add_adapters(node, 1)
        done, state = accept()  # it passes, but does not count the ports
        assert (state, f"{cluster.node} {TAINT}" in done.stderr) == ((1, False, True, ("False", True)), True), done
        done, state = accept("--expect-ports=1")
        assert state == (0, True, False, ("True", False)), done
    finally:
        cluster.kubectl("uncordon", cluster.node)
        cluster.run(COMMAND, "ungate", "--all")


@pytest.mark.parametrize(
    ("option", "code", "words"),
    [
        ("--image=localhost/Not-An-Image", "cluster.image-pull", "InvalidImageName"),
        ("--service-account=nobody", "cluster.pod-cannot-start", '"nobody" not found'),
        ("--config-map=nothing", "cluster.pod-cannot-start", '"nothing" not found'),
    ],
)
def test_a_pod_that_cannot_start_is_a_failure_at_once(cluster, namespace, sweep, option, code, words):
    outcome = sweep(option, "--node-timeout=60s")
    assert outcome.codes == [code], outcome
    assert words in outcome.causes[0]["evidence"][0]
    nothing_left(cluster, namespace)


def test_a_missing_permission_is_named(cluster, namespace, sweep, tmp_path):
    config = json.loads(cluster.kubectl("config", "view", "--raw", "-o", "json"))
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", "default", "-n", namespace).strip()}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    outcome = sweep("--kubeconfig", tmp_path / "kubeconfig")
    assert outcome.status == 3, outcome
    assert f"system:serviceaccount:{namespace}:default may not list " in outcome.report["problems"][0]


def interrupted(cluster, namespace, command, number):
    """Send the signal once the command has made a pod, and give the exit status."""
    # `exec` forks on its way in, so the signal goes to the whole group, as a terminal sends it.
    script = 'trap : INT TERM; "$@" >/dev/null; echo $?'
    argv = cluster.command("exec", "bash", "-c", script, "-", *command)
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, start_new_session=True) as run:
        cluster.wait_for_pod(namespace, lambda pod: True)
        os.killpg(run.pid, number)
        return int(run.communicate(timeout=60)[0])


def test_ctrl_c_cleans_up(cluster, image, namespace, node):
    waits = [f"--host-root=/host{node.installed().root}", "--wait=5m"]
    command = [COMMAND, "cluster", "--image", image, "--namespace", namespace, "--", *waits]
    assert interrupted(cluster, namespace, command, signal.SIGINT) == 3
    assert not cluster.get("jobs", "-n", namespace)["items"]
    nothing_left(cluster, namespace)


def test_the_real_kubelets_socket_checkpoint_and_capacity(cluster, node, on_the_node):
    outcome = outcome_of(cluster.run(*on_the_node, check=False))
    statuses = [outcome.check(f"device-plugin.{name}")["status"] for name in ("running", "registered", "capacity")]
    assert (outcome.status, statuses) == (0, ["passed"] * 3), outcome

    node.pci("0000:f0:00.0", node.model.device_id)
    for only, code in [("registered", "missing-gpus"), ("capacity", "low-capacity")]:
        files = ["--mounts=/var/lib/kubelet=/nowhere"] * (only == "capacity")
        outcome = outcome_of(cluster.run(*on_the_node, *files, check=False))
        assert outcome.codes == [f"device-plugin.{code}"], outcome
        assert "8 of 9" in outcome.causes[0]["summary"]


def test_the_workload_pod_runs_under_restricted_security_and_is_removed(cluster, image, namespace, on_the_node):
    """The cluster's plugin hands out GPUs that do not exist, which the pod must notice."""
    cluster.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    outcome = outcome_of(cluster.run(*on_the_node, "--workload-image", image, check=False))
    assert outcome.codes == ["device-plugin.pod-failed"], outcome
    assert outcome.causes[0]["evidence"][0].startswith("FAIL driver.")
    nothing_left(cluster, namespace)


def test_the_runtimes_refusal_is_a_cause_at_once(cluster, image, namespace, on_the_node):
    command = [*on_the_node, "--workload-image", image, "--runtime-class", namespace]
    assert outcome_of(cluster.run(*command, check=False)).codes == ["device-plugin.no-runtime-class"]
    cluster.apply(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": namespace}, "handler": "nvidia"}
    )
    outcome = outcome_of(cluster.run(*command, check=False))
    assert outcome.codes == ["device-plugin.pod-cannot-start"], outcome
    assert "gpuvalidate --only toolkit" in outcome.causes[0]["fix"]
    nothing_left(cluster, namespace)


def test_a_full_node_is_busy(cluster, image, namespace, on_the_node):
    container = {"name": "main", "image": "localhost/pause:latest", "imagePullPolicy": "Never"}
    spec = {"containers": [container | {"resources": {"limits": {"nvidia.com/gpu": 8}}}]}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "work"}, "spec": spec}, namespace=namespace)
    cluster.wait_for_pod(namespace, lambda pod: pod["status"]["phase"] == "Running")
    outcome = outcome_of(cluster.run(*on_the_node, "--workload-image", image, check=False))
    cluster.kubectl("delete", "pod", "work", "-n", namespace)
    assert outcome.status == 0, outcome
    assert "busy" in outcome.check("device-plugin.workload-pod")["reason"]


def test_sigterm_removes_the_workload_pod(cluster, namespace, on_the_node):
    """The pause image's program never ends."""
    command = [*on_the_node, "--workload-image=localhost/pause:latest"]
    assert interrupted(cluster, namespace, command, signal.SIGTERM) == 3
    nothing_left(cluster, namespace)

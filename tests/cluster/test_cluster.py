import json
import os
import signal
import time
from xml.etree import ElementTree

import pytest

from gpuvalidate.kube.nodes import CONDITION, MIG_STATE, TAINT, UPGRADE_STATE, VALIDATOR_STATE, condition_of
from gpuvalidate.writers.json import render
from tests.support.apiserver import exited, gpu_node, waiting
from tests.support.command import run_main
from tests.support.reports import report_of

VERSION = "nvidia.com/cuda.driver-version.full"
NEW = "570.124.06"


class Cluster:
    """The Job controller and the kubelets. `answers` gives a node's Report or pod status, or a function for it."""

    def __init__(self, server, folder):
        self.server, self.folder, self.answers, self.visited, self.most_jobs = server, folder, {}, [], 0
        server.on_create["jobs"] = self._start

    def add(self, *names, **options):
        for name in names:
            self.server.add("nodes", gpu_node(name, **options))

    def _start(self, job):
        template, name = job["spec"]["template"], f"{job['metadata']['name']}-x7k2p"
        self.visited.append(node := template["spec"]["nodeName"])
        self.most_jobs, self.last_job = max(self.most_jobs, len(self.server.all("jobs"))), job
        answer = self.answers.get(node) or report_of("its-host-name")
        answer = answer(name) if callable(answer) else answer
        if not isinstance(answer, dict):
            self.server.logs[name] = render(answer)
            answer = exited(answer.exit_status)
        metadata = {"name": name, "ownerReferences": [{"uid": job["metadata"]["uid"]}], **template["metadata"]}
        self.server.add("pods", {"metadata": metadata, "spec": template["spec"], "status": answer}, "gpuvalidate")

    def run(self, *arguments):
        report = self.folder / "fleet.json"
        ours = ["--image=gpuvalidate:1", "--kubeconfig", self.server.kubeconfig, "--json", report]
        outcome = run_main("cluster", *ours, *arguments)
        assert self.server.all("jobs") == self.server.all("pods") == []
        return outcome._replace(report=json.loads(report.read_text()) if report.exists() else None)


@pytest.fixture
def cluster(server, tmp_path):
    return Cluster(server, tmp_path)


def groups(outcome):
    return {cause["code"]: cause["nodes"] for cause in outcome.causes}


def test_one_report_for_the_fleet(cluster, tmp_path):
    cluster.add(*(f"gpu-{number}" for number in range(1, 13)))
    cluster.answers = {
        "gpu-2": report_of("a", "GPU 0000:1a:00.0 fell off the bus"),
        "gpu-10": report_of("b", "GPU 0000:28:00.0 fell off the bus"),
        "gpu-5": report_of("c", driver="535.183.01"),
    }
    outcome = cluster.run("--parallel", 3, "--junit-xml", tmp_path / "junit.xml", "--html", tmp_path / "fleet.html")
    assert (outcome.status, groups(outcome)) == (1, {"health.xid": ["gpu-2", "gpu-10"]}), outcome
    assert [(skew["key"], skew["odd"]) for skew in outcome.report["skew"]] == [("driver", ["gpu-5"])]
    assert "the odd one out: gpu-5" in outcome.text
    assert "12 nodes: 10 passed, 2 failed" in outcome.text
    assert "of 12 nodes done" in outcome.log
    failed = ElementTree.parse(tmp_path / "junit.xml").iterfind(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["gpu-2/health.xid", "gpu-10/health.xid"]
    assert "fell off the bus" in (tmp_path / "fleet.html").read_text()
    assert cluster.most_jobs <= 3
    assert len(cluster.server.calls) <= 12 * 3 + 6


def test_which_nodes_are_found(cluster):
    cluster.add("cpu", resource=None, labels={"pool": "a"})
    cluster.add("vanished", gpus=0, labels={"pool": "a"})
    cluster.add("labelled", resource=None, labels={"nvidia.com/gpu.present": "true"})
    cluster.add("mig", resource="nvidia.com/mig-1g.5gb")
    for arguments, found in [
        ([], ["labelled", "mig", "vanished"]),
        (["--selector", "pool=a"], ["cpu", "vanished"]),
        (["--nodes", "cpu,node/MIG"], ["cpu", "mig"]),
    ]:
        outcome = cluster.run(*arguments)
        assert (outcome.status, [node["node"] for node in outcome.report["nodes"]]) == (0, found)


def test_no_node_is_left_out(cluster, server):
    def sandbox(pod):
        event = {"type": "Warning", "reason": "FailedCreatePodSandBox", "message": "nvidia runtime: no such file"}
        server.add("events", {"metadata": {"name": "e"}, "involvedObject": {"name": pod}, **event}, "gpuvalidate")
        return waiting("ContainerCreating")

    def dies(pod):
        cluster.add("dies", ready=False)
        return {"phase": "Running"}

    cluster.answers = {
        "pull": waiting("ImagePullBackOff", "not found"),
        "sandbox": sandbox,
        "slow": waiting("ContainerCreating"),
        "killed": exited(137, reason="OOMKilled"),
        "dies": dies,
    }
    cluster.add(*cluster.answers)
    cluster.add("down", ready=False)
    outcome = cluster.run(
        "--node-timeout=1s", "--publish", "--taint", "--nodes", ",".join([*cluster.answers, "down,slw"])
    )
    assert groups(outcome) == {
        "cluster.node-not-ready": ["dies", "down"],
        "cluster.image-pull": ["pull"],
        "cluster.pod-cannot-start": ["sandbox"],
        "cluster.timeout": ["slow"],
        "cluster.no-report": ["killed"],
        "cluster.node-missing": ["slw"],
    }
    for words in ("nvidia runtime: no such file", "OOMKilled", "did you mean 'slow'"):
        assert words in outcome.text
    for node in server.all("nodes"):
        assert (node["spec"]["taints"], condition_of(node, CONDITION)["status"]) == ([], "Unknown")


@pytest.mark.parametrize(
    ("why", "code"),
    [
        ('violates PodSecurity "baseline:latest"', "cluster.pod-cannot-start"),
        ('error looking up service account ops/a: serviceaccount "a" not found', "cluster.pod-cannot-start"),
        ('User "system:serviceaccount:kube-system:job-controller" cannot create resource "pods"', "cluster.timeout"),
        ("exceeded quota: pods", "cluster.timeout"),
    ],
)
def test_only_a_lasting_refusal_ends_a_job_early(cluster, server, why, code):
    def refuse(job):
        event = {"type": "Warning", "reason": "FailedCreate", "message": f"Error creating: pods is forbidden: {why}"}
        server.add("events", {"metadata": {"name": "e"}, "involvedObject": job["metadata"], **event}, "gpuvalidate")

    cluster.add("gpu-1")
    server.on_create["jobs"] = refuse
    outcome = cluster.run("--node-timeout=1s")
    assert outcome.codes == [code]
    assert why in outcome.text


def test_too_few_nodes_never_pass(cluster):
    assert (outcome := cluster.run()).status == 3
    assert "No GPU node" in outcome.text
    cluster.add("gpu-1")
    assert cluster.run("--expect-nodes=2", "--wait=0.3s").codes == ["cluster.too-few-nodes"]


@pytest.mark.parametrize("labelled", [True, False], ids=["with-version-label", "without"])
def test_each_node_is_judged_after_its_upgrade(cluster, server, labelled):
    def mark(name, state, driver):
        cluster.add(name, labels={UPGRADE_STATE: state, **({VERSION: driver} if labelled else {})})
        cluster.answers[name] = report_of(name, driver=driver)

    mark("first", "upgrade-done", NEW)
    mark("second", "drain-required", "550.90.12")
    mark("third", "upgrade-done", "550.90.12")  # its turn has not come

    def operator(call):
        if call == "delete jobs" and "second" not in cluster.visited:
            mark("second", "upgrade-done", NEW)
        elif call == "delete jobs" and cluster.answers["third"].inventory["driver"] != NEW:
            mark("third", "upgrade-required", "550.90.12")
            mark("third", "upgrade-done", NEW)

    server.before = operator
    outcome = cluster.run("--expect-driver=570", "--wait=20s", "--parallel=1")
    assert outcome.status == 0, outcome
    assert {node["inventory"]["driver"] for node in outcome.report["nodes"]} == {NEW}
    assert outcome.report["seconds"] < 15
    assert cluster.visited.count("second") == 1
    assert "--expect-driver=570" in cluster.last_job["spec"]["template"]["spec"]["containers"][0]["args"]


def test_an_unfinished_upgrade_never_passes(cluster):
    cluster.add("stuck", labels={UPGRADE_STATE: "pod-restart-required", VERSION: NEW})
    cluster.add("not-begun", labels={UPGRADE_STATE: "upgrade-done", VERSION: "550.90.12"})
    cluster.add("unlabelled")
    assert groups(cluster.run("--expect-driver", NEW, "--wait=0.5s")) == {
        "cluster.upgrade-unfinished": ["stuck"],
        "cluster.other-driver": ["not-begun", "unlabelled"],
    }


@pytest.mark.parametrize(
    "label",
    [
        {MIG_STATE: "pending"},
        {VALIDATOR_STATE: "paused-for-driver-upgrade"},
        {"nvidia.com/gpu.deploy.dra-validator": "paused-for-driver-upgrade"},
        {UPGRADE_STATE: "drain-required"},
    ],
)
def test_the_operators_work_taints_no_node(cluster, server, label):
    def operator(call):
        if call == "get pods/log":
            cluster.add("during", labels=label)
            time.sleep(0.3)  # for the watch to tell of it

    cluster.add("before", labels=label)
    cluster.add("during")
    cluster.answers["during"] = report_of("during", "No module is loaded")
    server.before = operator
    assert groups(cluster.run("--taint", "--max-tainted=2")) == {"cluster.upgrade-unfinished": ["before", "during"]}
    assert cluster.visited == ["during"]
    assert [node["spec"]["taints"] for node in server.all("nodes")] == [[], []]


def test_a_sidecar_does_not_hide_the_report(cluster, server):
    def inject(job):
        job["spec"]["template"]["spec"]["containers"].append({"name": "istio-proxy"})
        cluster._start(job)

    cluster.add("gpu-1")
    server.on_create["jobs"] = inject
    assert (outcome := cluster.run()).status == 0, outcome


def test_gating_lifts_old_taints_and_keeps_to_the_cap(cluster, server):
    for number in range(4):
        cluster.add(f"bad-{number}")
        cluster.answers[f"bad-{number}"] = report_of("", "The GPU fell off the bus")
    cluster.add("mended", labels={TAINT: "true"}, taints=[{"key": TAINT, "effect": "NoSchedule"}])
    outcome = cluster.run("--taint", "--publish", "--max-tainted=2", "--parallel=1")
    assert [node["metadata"]["name"][:3] for node in server.all("nodes") if node["spec"]["taints"]] == ["bad"] * 2
    withheld = outcome.report["gating"]["not tainted: the cap of 2 tainted nodes is reached (--max-tainted 2)"]
    assert len(withheld) == 2
    assert condition_of(server.node("mended"), CONDITION)["status"] == "True"


def test_taint_is_refused_before_any_job(cluster, server):
    cluster.add("gpu-1")
    server.add("daemonsets", {"metadata": {"name": "nvidia-driver"}, "spec": {"template": {"spec": {}}}}, "ops")
    assert (outcome := cluster.run("--taint")).status == 2
    assert "operator: Exists" in outcome.log
    assert cluster.visited == []


def test_throttling_lost_answers_and_expired_watches(cluster, server):
    cluster.add(*(f"gpu-{number}" for number in range(6)))

    def trouble(call):
        if call == "create jobs" and len(cluster.visited) == 2 and not server.faults and server.before is trouble:
            server.before = lambda call: None
            server.faults += [429, None, 503]
            server.expire_watches()

    server.before = trouble
    assert (outcome := cluster.run("--parallel=1")).status == 0, outcome
    assert server.calls.count("list pods") >= 2
    assert len(cluster.visited) == 6


@pytest.mark.parametrize("call", ["list nodes", "watch pods", "create jobs", "get pods/log", "patch nodes/status"])
def test_a_missing_permission_is_named(cluster, server, call):
    cluster.add("gpu-1")
    watches = {f"{verb} {resource}" for verb in ("list", "watch") for resource in ("nodes", "pods", "events")}
    needed = {*watches, "create jobs", "delete jobs", "get pods/log", "patch nodes/status", "create events"}
    server.allow = needed - {call}
    assert (outcome := cluster.run("--publish")).status == 3
    assert f"may not {call}" in outcome.text


def test_ctrl_c_removes_the_jobs_and_reports(cluster, tmp_path):
    def interrupt(pod):
        os.kill(os.getpid(), signal.SIGINT)
        return {"phase": "Running"}

    cluster.add("gpu-1", "gpu-2", "gpu-3")
    cluster.answers["gpu-2"] = interrupt
    outcome = cluster.run("--parallel=1", "--junit-xml", tmp_path / "junit.xml")
    assert (outcome.status, outcome.report["problems"]) == (3, ["The run was ended by SIGINT"])
    assert [node["verdict"] for node in outcome.report["nodes"]] == ["pass", "undecided", "undecided"]
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "3"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--paralel=3"], "did you mean '--parallel'"),
        (["--parallel=0"], "must not be 0"),
        (["--nodes="], "must not be empty"),
        (["--max-tainted=120%"], "--max-tainted: expected"),
        (["--", "--expect-gpu=8"], "after --: unknown option '--expect-gpu'"),
        (["--", "--wait=soon"], "expected a duration"),
        (["--", "--json=x"], "not for a node's run"),
        (["--", "--workload-image=gpuvalidate:1"], "needs --service-account"),
        (["--kubeconfig=/nowhere"], "no kubeconfig at /nowhere"),
    ],
)
def test_wrong_usage(cluster, arguments, words):
    outcome = cluster.run(*arguments)
    assert (outcome.status, cluster.server.calls) == (2, [])
    assert words in outcome.log

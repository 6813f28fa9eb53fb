"""An environment against many nodes, without a GPU; and that its faults close none of them."""

import json

import msgspec
import pytest
from junitparser import JUnitXml

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.gate.kubernetes.steady_gate import SteadyGate
from gpuvalidate.kube.nodes import CONDITION, TAINT, condition_of
from gpuvalidate.report.model import Report
from gpuvalidate.writers import prometheus
from tests.support import apps
from tests.support.apiserver import gpu_node
from tests.support.apps import BUILDS, Venv
from tests.support.captures import capture, replay
from tests.support.command import run_main, validate
from tests.support.node import A100, RTX5090, V100, Node
from tests.support.pastes import TABLE

NEW = "580.95.05"


@pytest.fixture
def venv(tmp_path):
    return Venv.real(tmp_path / "venv").torch("13.0", builds=BUILDS).local


def merged(tmp_path, *arguments):
    outcome = run_main("merge", *arguments, "--json", tmp_path / "fleet.json")
    return outcome._replace(report=json.loads((tmp_path / "fleet.json").read_text()))


def test_merge_says_which_nodes_can_run_it_and_why_the_others_cannot(tmp_path, venv):
    reports = tmp_path / "reports"
    reports.mkdir()
    kinds = {"new": (A100, NEW), "old": (A100, "550.90.12"), "volta": (V100, NEW), "rtx": (RTX5090, "570.124.06")}
    for name, (model, version) in kinds.items():
        node = Node(tmp_path / name).healthy(hostname=name, model=model, version=version, gpus=1)
        run_main("--host-root", node.root, "--json", reports / name)
    capture(node.healthy(hostname="captured"), reports / "captured.json.gz")
    (reports / "pasted.txt").write_text(TABLE)
    outcome = merged(tmp_path, reports, "--python", venv, "--junit-xml", tmp_path / "junit.xml")
    fixes = {node: (group["code"], "+cu126" in group["fix"]) for group in outcome.causes for node in group["nodes"]}
    assert fixes.pop("volta") == ("app.no-kernel", True)
    assert fixes.pop("old") == fixes.pop("pasted") == ("app.driver-too-old", True)
    assert fixes.pop("rtx") == ("app.driver-too-old", False)  # that build has no kernels for it
    assert "new" not in fixes
    assert all("run merge again" in group["fix"] for group in outcome.causes)
    assert JUnitXml.fromfile(str(tmp_path / "junit.xml")).failures == 5


def test_a_nodes_own_verdict_stays_and_its_own_applications_goes(node, tmp_path, venv):
    Venv.within(node.healthy(model=A100, version=NEW)).cpu_torch()
    assert run_main("--host-root", node.root, "--python", "/opt/venv", "--json", tmp_path / "node").status == 1
    assert merged(tmp_path, tmp_path / "node", "--python", venv).status == 0
    node.nvml(ecc_errors={0: 4})
    run_main("--host-root", node.root, "--json", tmp_path / "node")
    assert merged(tmp_path, tmp_path / "node", "--python", venv).codes == ["health.ecc-errors"]


def test_a_report_without_gpus_is_undecided(node, tmp_path, venv):
    run_main("--host-root", node.healthy().root, "--only", "glibc", "--json", tmp_path / "node")
    outcome = merged(tmp_path, tmp_path / "node", "--python", venv)
    assert (outcome.status, "no GPU is known" in outcome.text) == (3, True), outcome


@pytest.mark.parametrize("command", ["merge", "--replay"])
def test_the_library_path_can_be_given(tmp_path, command):
    venv = Venv.real(tmp_path / "venv").torch()
    venv.tree.library("/old/libnvJitLink.so.12", "libnvJitLink.so.12")
    (tmp_path / "smi").write_text(TABLE)
    outcome = run_main(command, tmp_path / "smi", "--python", venv.local, "--library-path", venv.local / "old")
    assert (outcome.status, "app.library-unloadable" in outcome.text, "no answer" in outcome.text) == (1, True, False)


def test_a_python_that_is_not_there_is_wrong_usage(tmp_path):
    (tmp_path / "smi").write_text(TABLE)
    for command in ("merge", "--replay"):
        outcome = run_main(command, tmp_path / "smi", "--python", tmp_path / "none")
        assert (outcome.status, "does not exist" in outcome.log) == (2, True), outcome


@pytest.mark.parametrize(("name", "status"), [("NVIDIA H100 80GB HBM3", 1), ("NVIDIA Graphics Device", 3)])
def test_replay_takes_nvidia_smis_output(tmp_path, venv, name, status):
    (tmp_path / "smi").write_text(TABLE.replace("NVIDIA H100 80GB HBM3", name))
    assert replay(tmp_path / "smi", "--python", venv).status == status


def test_a_captures_own_python_is_never_read_on_this_machine(node, tmp_path, venv):
    file = capture(node.healthy(), tmp_path / "node.json.gz", "--python", venv, "--skip", "app")
    assert replay(file, "--skip", "devchar").codes == []
    assert replay(file, "--skip", "devchar", "--python", venv).codes == ["app.driver-too-old"]


@pytest.mark.parametrize("trouble", ["build", "undecided", "strict", "no GPU", "stub"])
def test_an_application_neither_taints_a_node_nor_keeps_it_tainted(node, server, api, trouble):
    Venv.within(node.healthy()).torch("13.0")
    with_a_stub = node.container("stub")
    with_a_stub.cuda_stub("/stubs")
    arguments = {
        "stub": apps.process_in(node, with_a_stub, "sh", pid=8, LD_LIBRARY_PATH="/stubs"),
        "build": ["--python", "/opt/venv", "-m", "not workload"],
        "undecided": ["--python", "/etc"],
        "strict": ["--strict", *apps.process_in(node, node.container(), "sh", pid=7, CUDA_HOME="/none")],
        "no GPU": apps.process_in(node, apps.image(node), "sh"),
    }[trouble]
    report = msgspec.convert(validate(node, *arguments).report, Report)
    assert report.verdict != "pass"
    taint = {"key": TAINT, "effect": "NoSchedule"}
    server.add("nodes", gpu_node("gpu-7", taints=[taint]))
    Gate(api, publish=True, taint=True).apply(report)
    steady = SteadyGate(Gate(api, publish=True, taint=True), "gpu-7")
    for _ in range(4):
        steady.busy()
        steady.add(report)
    assert (server.node("gpu-7")["spec"]["taints"], condition_of(server.node("gpu-7"), CONDITION)["status"]) == (
        [],
        "True",
    )
    assert validate(node, *arguments, "--format", "npd").status == 0
    assert 'kind="cause"' not in prometheus.render(report)

import contextlib
import json
import re
import socket
from pathlib import Path

import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.nodes import CONDITION, HOLD, UPGRADE_STATE, condition_of, taints_of
from gpuvalidate.watch.metrics_server import MOST_CLIENTS, Address, MetricsServer
from tests.support.apiserver import ApiServer, gpu_node
from tests.support.command import COMMAND, run_main
from tests.support.daemons import Daemon, eventually, get, promtool, sample
from tests.support.gpu_reports import WRONG, run_on

ONE_CHECK = ("--only", "driver.module-loaded")
RUNS = "gpuvalidate_watch_runs_total"


@pytest.fixture
def watch(node, tmp_path):
    start = [COMMAND, "watch", "--listen=127.0.0.1:0", "--host-root", node.root]
    return lambda *arguments: Daemon([*start, *arguments], tmp_path / "log")


def test_a_driver_change_starts_a_run_long_before_the_interval(node, watch):
    node.installed()
    with watch(*ONE_CHECK, "--interval=1h") as watcher:
        watcher.until(lambda: watcher.metric("gpuvalidate_findings", code="driver.module-not-loaded"))
        assert watcher.get("/healthz") == (200, "ok\n")
        page = watcher.get("/metrics")[1]
        node.start()
        watcher.until(lambda: watcher.metric("gpuvalidate_verdict", verdict="pass"))
        assert watcher.metric("gpuvalidate_findings") is None
        assert watcher.get("/other")[0] == 404
    assert watcher.process.returncode == 0
    assert promtool("check", "metrics", text=page) == (0, "")
    rules = (Path(__file__).parents[2] / "k8s/chart/files/alerts.yaml").read_text()
    served = {*re.findall(r"gpuvalidate_\w+", page), "gpuvalidate_gpu_seen_timestamp_seconds"}  # it saw no GPU
    assert set(re.findall(r"gpuvalidate_\w+", rules)) <= served


@pytest.mark.parametrize("labels", [{}, {UPGRADE_STATE: "pod-restart-required"}], ids=["a run hangs", "suspended"])
def test_a_recorded_cause_shows_before_the_first_run_also_where_it_does_not_taint(
    node, watch, server, api, tmp_path, labels
):
    node.healthy(gpus=1).nvml(init="hang")
    member = server.add("nodes", gpu_node("gpu-7"))
    Gate(api, publish=True, taint=False).apply(run_on("gpu-7", wrong=[0]))
    member["metadata"]["labels"] |= labels
    file = tmp_path / "node.prom"
    place = ["--node-name=gpu-7", "--kubeconfig", server.kubeconfig, "--textfile", file]
    with watch("--only=driver.nvml", "--probe-timeout=5m", *place) as watcher:
        watcher.until(lambda: watcher.metric("gpuvalidate_findings", code=WRONG, kind="cause"))
        assert (watcher.metric("gpuvalidate_verdict", verdict="fail"), watcher.metric(RUNS)) == (1, 0)
        assert sample(file.read_text(), "gpuvalidate_findings", code=WRONG, kind="cause") == 1


def test_an_image_for_a_pod_that_the_watcher_does_not_start_is_no_demand(node, watch):
    node.healthy(gpus=1)
    with watch(*ONE_CHECK, "--workload-image=gv:1") as watcher:
        watcher.until(lambda: watcher.metric(RUNS))
        assert watcher.metric("gpuvalidate_verdict", verdict="pass")


def test_it_gates_pauses_for_an_upgrade_and_clears(node, watch, tmp_path):
    node.installed()
    with ApiServer(tmp_path) as server:
        member = server.add("nodes", gpu_node("gpu-7"))
        gating = ["--node-name=gpu-7", "--kubeconfig", server.kubeconfig, "--publish", "--taint", "--taint-grace=0"]
        with watch(*ONE_CHECK, "--interval=200ms", *gating) as watcher:
            watcher.until(lambda: taints_of(member))
            assert condition_of(member, CONDITION)["status"] == "False"

            member["metadata"]["labels"][UPGRADE_STATE] = "pod-restart-required"
            watcher.until(lambda: watcher.metric("gpuvalidate_watch_suspended"))
            runs, calls = watcher.metric(RUNS), len(server.calls)
            node.start()
            watcher.until(lambda: len(server.calls) >= calls + 4)
            assert (watcher.metric(RUNS), set(server.calls[calls:])) == (runs, {"get nodes"})

            member["metadata"]["labels"][UPGRADE_STATE] = "upgrade-done"
            watcher.until(lambda: not taints_of(member))
            assert condition_of(member, CONDITION)["status"] == "True"
    assert watcher.log.count("cause: The nvidia kernel module is not loaded") == 1


@pytest.mark.parametrize("asked", [[], ["--workload"]])
def test_a_cuda_context_is_taken_only_when_asked_and_no_gpu_is_held(node, watch, tmp_path, asked):
    trace, report = tmp_path / "trace", tmp_path / "report.json"
    trace.touch()
    node.healthy(gpus=1).cuda(trace=trace)
    with watch("--only=driver,cuda", "--json", report, *asked) as watcher:
        watcher.until(lambda: watcher.metric(RUNS))
        pid = watcher.process.pid
        assert "libnvidia-ml" not in Path(f"/proc/{pid}/maps").read_text()
    assert json.loads(report.read_text())["verdict"] == "pass"
    assert ("cuLaunchKernel" in trace.read_text()) == bool(asked)


@pytest.mark.parametrize(
    "options", [["--hold", "--only=driver.nvml"], ["--hold", "-m", "cuda and not workload", "-k", "init"], ONE_CHECK]
)
def test_a_hold_runs_its_own_kernel_and_only_until_it_ends(node, watch, tmp_path, options):
    """Also without --hold, or a node would stay held for ever once the site switches that off."""
    report = tmp_path / "report.json"
    node.healthy(gpus=1).cuda(wrong_result=True)
    with ApiServer(tmp_path) as server:
        member = server.add("nodes", gpu_node("gpu-7", taints=[{"key": HOLD, "effect": "NoSchedule"}]))
        gating = ["--node-name=gpu-7", "--kubeconfig", server.kubeconfig, "--taint", "--max-tainted=0"]
        with watch(*options, "--interval=200ms", "--json", report, *gating) as watcher:
            watcher.until(lambda: watcher.metric("gpuvalidate_gate_withheld", taint="failed", reason="cap"))
            assert watcher.metric("gpuvalidate_gate_closed_seconds", taint="pending") > 0
            assert watcher.metric("gpuvalidate_gate_unproven") == 1
            node.cuda()
            watcher.until(lambda: watcher.metric("gpuvalidate_gate_closed", taint="pending") == 0)
            assert (taints_of(member), watcher.metric("gpuvalidate_gate_withheld", reason="cap")) == ([], 0)
            watcher.until(lambda: "workload" not in json.loads(report.read_text())["inventory"])


def test_health_fails_only_once_the_watcher_is_overdue():
    with MetricsServer(Address("127.0.0.1", 0)) as server:
        port = server.address.port
        with socket.create_connection(("127.0.0.1", port)):  # a client that says nothing holds up no other
            assert get(port, "/healthz")[0] == 200
        server.show("up 1\n", next_within=0)
        eventually(lambda: get(port, "/healthz")[0] == 503)
        assert get(port, "/metrics") == (200, "up 1\n")
    with pytest.raises(ConnectionRefusedError):
        get(port, "/healthz")


@pytest.mark.parametrize("sent", [b"", b"GET /healthz HTTP/1.1\r\n"], ids=["silent", "half-a-request"])
def test_idle_connections_cannot_keep_a_health_probe_out(sent):
    with MetricsServer(Address("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        for _ in range(MOST_CLIENTS * 3):
            stack.enter_context(socket.create_connection(server.address)).sendall(sent)
        assert get(server.address.port, "/healthz") == (200, "ok\n")


def test_the_interval_and_the_taint_may_come_from_variables(node, watch, tmp_path, monkeypatch):
    node.installed()
    monkeypatch.setenv("GPUVALIDATE_INTERVAL", "200ms")
    monkeypatch.setenv("GPUVALIDATE_TAINT", "true")
    monkeypatch.setenv("GPUVALIDATE_TAINT_GRACE", "0")
    monkeypatch.setenv("GPUVALIDATE_PORT", "tcp://10.0.0.1:9405")
    with ApiServer(tmp_path) as server:
        member = server.add("nodes", gpu_node("gpu-7"))
        with watch(*ONE_CHECK, "--node-name=gpu-7", "--kubeconfig", server.kubeconfig) as watcher:
            watcher.until(lambda: taints_of(member))
            assert watcher.metric("gpuvalidate_watch_interval_seconds") == 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--interval=0"], "--interval: a time limit must be more than zero"),
        (["--listen=9405"], "--listen: expected HOST:PORT"),
        (["--listen=127.0.0.1:70000"], "--listen: expected HOST:PORT"),
        (["--taint"], "need --node-name"),
        (["--publish", "--node-name=a", "--kubeconfig=/absent"], "there is no kubeconfig at /absent"),
        (["--max-tainted=many"], "--max-tainted: expected"),
        (["--hold"], "--hold needs --taint"),
        (["--hold", "--taint", "--node-name=a", "--skip=cuda"], "which --skip leaves out"),
        (["--load-test=1m"], "watch runs no load test"),
        (["--json=-"], "not to stdout"),
        (["--only=drivr"], "did you mean 'driver'?"),
    ],
)
def test_wrong_usage(node, arguments, message):
    outcome = run_main("watch", "--listen=127.0.0.1:0", "--host-root", node.root, *arguments)
    assert outcome.status == 2
    assert message in outcome.log


def test_a_port_in_use_is_named(node):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        outcome = run_main("watch", "--listen", address, "--host-root", node.root)
    assert (outcome.status, outcome.log) == (2, f"gpuvalidate: cannot listen on {address}: Address already in use\n")

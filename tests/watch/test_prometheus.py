"""A night in a small fleet: the real Prometheus scrapes real watchers, and has the chart's alerts and dashboard."""

import contextlib
import json
import re

import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.nodes import UPGRADE_STATE
from gpuvalidate.writers import json as json_writer
from tests.shipping.test_manifests import chart
from tests.support.apiserver import gpu_node
from tests.support.command import COMMAND
from tests.support.daemons import Daemon, eventually, sample
from tests.support.node import Node
from tests.support.prometheus import Prometheus

pytestmark = pytest.mark.e2e

RUNBOOK = "https://wiki.example.com/gpu/runbook"
VALUES = ("watch.enabled=true", "watch.dashboard.enabled=true", "watch.prometheusRule.enabled=true")
FIRST, SECOND = "gpu 0000:1a:00.0", "gpu 0000:28:00.0"
FIRST_SERIAL, SECOND_SERIAL = "1650000000000", "1650000000001"
WRONG, ECC, LOST, SLOW = "cuda.wrong-result", "health.ecc-errors", "health.gpu-lost", "health.slowdown"


def told(alert):
    return tuple(alert["annotations"][key] for key in ("cause", "action", "serial"))


def settles(look, expected):
    """A run may catch the simulated driver while it is being rewritten, and the next one clears that."""
    eventually(lambda: look() == expected, lambda: f"{look()} is not {expected}")


def answers(prometheus, dashboard, node):
    """What each panel shows, when Grafana has filled in its variables."""
    shown = {}
    for panel in dashboard["panels"]:
        [target] = panel["targets"]
        shown[panel["title"]] = prometheus.query(target["expr"].replace("$node", node).replace("$__range", "6h"))
    return shown


def test_a_night_in_a_small_fleet(tmp_path, server, api, validate):
    rendered = chart(*VALUES, f"watch.prometheusRule.runbookUrl={RUNBOOK}")
    dashboard = json.loads(rendered["ConfigMap", "gpuvalidate-dashboard"]["data"]["gpuvalidate.json"])
    nodes = {name: Node(tmp_path / name).healthy(gpus=2) for name in ("sound", "wrong", "falling")}
    for name in nodes:
        server.add("nodes", gpu_node(name))

    # As `cluster --taint` does. The watchers run no kernel, so theirs passes.
    nodes["wrong"].cuda(wrong_result={0: True})
    validate(nodes["wrong"], "--only=driver.nvml,cuda", "--node-name=wrong", "--json", tmp_path / "wrong.json")
    report = json_writer.parse((tmp_path / "wrong.json").read_bytes(), "wrong.json")
    Gate(api, publish=True, taint=True, request_repairs=True).apply(report)

    with contextlib.ExitStack() as stack:
        watchers = {}
        for name, node in nodes.items():
            argv = [COMMAND, "watch", "--listen=127.0.0.1:0", "--interval=1s", "--host-root", node.root]
            argv += ["--only=driver,health", "--textfile", tmp_path / f"{name}.prom"]
            argv += ["--node-name", name, "--kubeconfig", server.kubeconfig, "--publish", "--taint", "--max-tainted=1"]
            watchers[name] = stack.enter_context(Daemon(argv, tmp_path / f"{name}.log"))
        ports = [watcher.says(r"serving .*:(\d+)")[1] for watcher in watchers.values()]
        rules = rendered["PrometheusRule", "gpuvalidate-watch"]["spec"]
        prometheus = stack.enter_context(Prometheus(tmp_path, rules, ports))

        def alerts_once_there_is(*names):
            prometheus.until(lambda: set(names) <= prometheus.alerts().keys())
            return prometheus.alerts()

        prometheus.until(lambda: len(prometheus.query("gpuvalidate_last_run_timestamp_seconds")) == 3)
        wrong = f"GpuNodeBroken {WRONG} wrong {FIRST}"
        alert = alerts_once_there_is(wrong)[wrong]
        assert "verdict: pass" in watchers["wrong"].log
        assert told(alert) == (f"{WRONG} ({FIRST})", "reset-gpu", FIRST_SERIAL)
        assert alert["annotations"]["runbook_url"] == f"{RUNBOOK}#gpunodebroken"
        assert sample((tmp_path / "wrong.prom").read_text(), "gpuvalidate_verdict", verdict="fail") == 1
        assert answers(prometheus, dashboard, "wrong")["Need a reboot"] == {"": 1}

        # A GPU has errors, and then falls off the bus. The cap keeps its node open.
        nodes["sound"].nvml(clock_events={1: 0x48}, ecc_corrected={0: 3})
        nodes["falling"].nvml(ecc_errors={1: 4})
        ecc, lost = (f"GpuNodeBroken {code} falling {SECOND}" for code in (ECC, LOST))
        withheld, slow = "GpuTaintWithheld falling cap failed", f"GpuNodeWarning {SLOW} sound {SECOND}"
        before = alerts_once_there_is(ecc, withheld, slow)
        nodes["falling"].nvml(lost={1: True})
        after = alerts_once_there_is(lost)
        assert after[ecc]["activeAt"] == before[ecc]["activeAt"]
        assert told(after[ecc]) == (f"{ECC} ({SECOND})", "reset-gpu", SECOND_SERIAL)
        assert told(after[lost]) == (f"{LOST} ({SECOND})", "reboot", SECOND_SERIAL)
        assert told(after[slow]) == (f"{SLOW} ({SECOND})", "inspect-hardware", SECOND_SERIAL)

        # A reboot does not help the first node, and an upgrade suspends its watcher.
        member = server.node("wrong")
        member["metadata"]["labels"][UPGRADE_STATE] = "pod-restart-required"
        watchers["wrong"].says("suspended while")
        record = json.loads(member["metadata"]["annotations"]["gpuvalidate.io/gate"])
        record |= {"repair": "service", "beyond_reboot": [WRONG]}
        member["metadata"]["annotations"]["gpuvalidate.io/gate"] = json.dumps(record)
        service, suspended = "GpuNodeNeedsService wrong", "GpuValidationSuspended wrong"
        settles(lambda: set(prometheus.alerts()), {wrong, ecc, lost, withheld, slow, service, suspended})
        alerts = prometheus.alerts()
        assert told(alerts[service]) == told(alerts[wrong])
        assert told(alerts[withheld]) == (f"{ECC} ({SECOND}), {LOST} ({SECOND})", "reboot, reset-gpu", SECOND_SERIAL)

        recent = pytest.approx(0, abs=600)
        panels = {
            "Pass": {"": 1},
            "Fail": {"": 2},
            "Undecided": {"": 0},
            "No watcher": {"": 0},
            "Taint withheld": {"": 1},
            "Suspended": {"": 1},
            "Need a reboot": {"": 0},
            "Need service": {"": 1},
            "Causes": {
                f"reset-gpu {WRONG} wrong {FIRST}": 1,
                f"reset-gpu {ECC} falling {SECOND}": 1,
                f"reboot {LOST} falling {SECOND}": 1,
            },
            "Faulty GPUs": {f"wrong {FIRST_SERIAL} {FIRST}": 1, f"falling {SECOND_SERIAL} {SECOND}": 1},
            "Waiting for proof": {
                f"{WRONG} wrong cuda.kernel to pass on {FIRST}": recent,
                f"{ECC} falling health.ecc to pass on {SECOND}": recent,
                f"{LOST} falling health.lost to pass on {SECOND}": recent,
            },
            "Closed nodes": {"wrong failed": recent},
            "Nodes by verdict": {"pass": 1, "fail": 2, "undecided": 0},
            "Nodes by taint": {"failed": 1, "pending": 0},
            "Warnings": {f"inspect-hardware {SLOW} sound {SECOND}": 1},
            "Versions": {"550.90.12 6.1.0-28-amd64": 3},
            "Rising error counters": {f"ecc_corrected sound {FIRST}": 3},
            "Oldest runs": dict.fromkeys(nodes, recent),
        }
        settles(lambda: answers(prometheus, dashboard, ".*"), panels)
        variable = dashboard["templating"]["list"][1]["query"]
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
        assert prometheus.ask(f"label/{label}/values", **{"match[]": metric}) == sorted(nodes)

        watchers["sound"].process.terminate()
        down = [name for name in alerts_once_there_is("GpuWatcherDown sound") if name.startswith("GpuWatcherDown")]
        assert (down, answers(prometheus, dashboard, ".*")["No watcher"]) == (["GpuWatcherDown sound"], {"": 1})
        of_another_node = answers(prometheus, dashboard, "another")
        assert {title: shown for title, shown in of_another_node.items() if shown} == {"No watcher": {"": 0}}
        assert not re.search("level=(warn|error).*rule", prometheus.log)

import os
import socket

import pytest

from gpuvalidate.kube.nodes import UPGRADE_STATE
from tests.support.daemons import promtool

NODE = "gpu_operator_node_"
# The operator's names for two gauges, which dashboards rely on, end as a counter's would.
INHERITED_LINT = {f"{NODE}device_plugin_devices_total", "gpu_operator_nvidia_pci_devices_total"}


@pytest.fixture
def exporter(operator):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return lambda **more: operator.start("metrics", METRICS_ADDRESS="127.0.0.1", METRICS_PORT=port, **more)


def test_a_working_node(node, exporter):
    node.under_operator().remove("/dev/char/*")
    with exporter() as served:
        served.until(lambda: served.metric(f"{NODE}driver_validation", node="gpu-7"))
        assert served.metric(f"{NODE}device_plugin_devices_total") == 2
        assert served.metric("gpu_operator_nvidia_pci_devices_total") == 2
        for name in ("metrics_ready", "driver_validation_last_success", "device_plugin_validation_last_success"):
            assert served.metric(f"{NODE}{name}_ts_seconds") > 1e9
        node.write("/run/nvidia/validations/toolkit-ready")
        served.until(lambda: served.metric(f"{NODE}toolkit_ready"))
        assert [served.metric(f"{NODE}{name}_ready") for name in ("driver", "cuda", "plugin")] == [0, 0, 0]
        lint = promtool("check", "metrics", text=served.get("/metrics")[1])[1]
    assert {line.split()[0] for line in lint.splitlines()} == INHERITED_LINT
    assert not os.listdir(node / "/dev/char"), "it only observes"
    assert served.process.returncode == 1


def test_a_broken_node_and_a_refusing_api(node, operator, exporter):
    node.installed()
    operator.api.allow = set()
    with exporter() as served:
        served.says("driver not ready: .*driver.module-not-loaded")
        assert served.metric(f"{NODE}driver_validation") == 0
        assert served.metric(f"{NODE}driver_validation_last_success_ts_seconds") == 0
        assert served.metric(f"{NODE}device_plugin_devices_total") == -1


def test_no_probe_during_an_upgrade_and_no_alert_without_a_device_plugin(node, operator, exporter, tmp_path):
    node.under_operator().nvml(trace=tmp_path / "trace")
    operator.labels[UPGRADE_STATE] = "pod-restart-required"
    with exporter(DEVICE_PLUGIN_ENABLED="false") as served:
        served.until(lambda: served.metric(f"{NODE}device_plugin_devices_total") == -1)
        node.write("/run/nvidia/validations/cuda-ready")
        served.until(lambda: served.metric(f"{NODE}cuda_ready"))
    assert not (tmp_path / "trace").exists()

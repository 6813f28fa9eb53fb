"""The metrics component: the operator's node metrics, under its names."""

import logging
import math
import os
import time

from gpuvalidate import signals
from gpuvalidate.dropin import kube, modules
from gpuvalidate.dropin.driver import DriverSearch
from gpuvalidate.dropin.step import NotReady, Step, could_not_look
from gpuvalidate.kube.maintenance import work_in_progress
from gpuvalidate.kube.nodes import gpu_amounts
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.kernel.pci import nvidia_pci_devices
from gpuvalidate.node.kubernetes.operator_paths import VALIDATIONS
from gpuvalidate.run.waiting import await_change, read_fingerprints

log = logging.getLogger(__name__)

PREFIX = "gpu_operator_node_"
READY_FILES = ("driver", "toolkit", "cuda", "plugin")
ROUND_SECONDS = 30
DRIVER_SECONDS = 60
GAUGES = {
    f"{PREFIX}metrics_ready_ts_seconds": "When this exporter started.",
    **{f"{PREFIX}{name}_ready": f"1 if the status file {name}-ready exists." for name in READY_FILES},
    f"{PREFIX}driver_validation": "1 if the driver passed its last validation.",
    f"{PREFIX}driver_validation_last_success_ts_seconds": "When the driver last passed.",
    f"{PREFIX}device_plugin_devices_total": "GPU resources in the node's capacity, or -1 if unknown.",
    f"{PREFIX}device_plugin_validation_last_success_ts_seconds": "When the capacity last held a GPU.",
    "gpu_operator_nvidia_pci_devices_total": "NVIDIA's functions on the PCI bus, or -1 if unknown.",
}


def metrics(step: Step) -> None:
    """Serve the gauges until a signal arrives. They are measured every 30 s, and when a status file changes."""
    from gpuvalidate.watch.metrics_server import Address, MetricsServer

    host = step.flags.metrics_address
    if ":" in host:  # IPv6
        host = f"[{host}]"
    address = Address.parse(f"{host}:{step.flags.metrics_port}", "METRICS_PORT")
    gauges = _Gauges(step)
    measurements = (gauges.measure_status_files, gauges.measure_bus, gauges.measure_capacity, gauges.measure_driver)
    with MetricsServer(address) as server:
        log.info("serving metrics on %s", server.address)
        while not signals.received():
            fingerprints = read_fingerprints(step.settings, [VALIDATIONS])
            for measure in measurements:
                measure()
                server.show(gauges.text(), math.inf)
            await_change(step.settings, fingerprints, ROUND_SECONDS)


class _Gauges:
    """The gauges' current values. Each measure_* method updates some of them."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.search = DriverSearch(step, read_only=True)
        self.values = dict.fromkeys(GAUGES, 0.0) | {f"{PREFIX}metrics_ready_ts_seconds": int(time.time())}
        self._work_in_progress = ""
        self._driver_due = 0.0

    def text(self) -> str:
        from gpuvalidate.writers.prometheus import Page

        page = Page(self.step.flags.node_name)
        for name, meaning in GAUGES.items():
            page.add(name, meaning, self.values[name])
        return page.text()

    def measure_status_files(self) -> None:
        for name in READY_FILES:
            ready = os.path.exists(self.step.status_path(f"{name}-ready"))
            if name == "driver" and ready != self.values[f"{PREFIX}driver_ready"]:
                self._driver_due = 0
            self.values[f"{PREFIX}{name}_ready"] = ready

    def measure_bus(self) -> None:
        try:
            count = len(nvidia_pci_devices(self.step.node()))
        except Unreadable:
            count = -1
        self.values["gpu_operator_nvidia_pci_devices_total"] = count

    def measure_capacity(self) -> None:
        try:
            node = kube.own_node(self.step)
            count = sum(gpu_amounts(node.get("status", {}).get("capacity")).values())
            self._work_in_progress = work_in_progress(node)
            self.step.log_once("capacity", [])
        except Unreadable as error:
            count = -1
            self.step.log_once("capacity", [could_not_look(error)])
        if os.environ.get("DEVICE_PLUGIN_ENABLED") == "false":
            count = -1  # zero would fire the operator's alert
        self.values[f"{PREFIX}device_plugin_devices_total"] = count
        if count > 0:
            self.values[f"{PREFIX}device_plugin_validation_last_success_ts_seconds"] = int(time.time())

    def measure_driver(self) -> None:
        """Validate the driver, at most once a minute and not during an upgrade or a MIG change."""
        if self._work_in_progress or time.monotonic() < self._driver_due:
            return
        self._driver_due = time.monotonic() + DRIVER_SECONDS
        findings = []
        try:
            if "driver" not in self.step.skipped:
                self.search.check()
                for component in set(self.search.extra_components()) - self.step.skipped:
                    modules.require_extra(self.step, component)
            self.values[f"{PREFIX}driver_validation_last_success_ts_seconds"] = int(time.time())
        except NotReady as error:
            findings = error.findings
        except Unreadable as error:
            findings = [could_not_look(error)]
        self.step.log_once("driver not ready", findings)
        self.values[f"{PREFIX}driver_validation"] = not findings

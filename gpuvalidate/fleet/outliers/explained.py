"""Tell a fault once: an outlier that a node's own finding explains gets no finding of its own."""

from gpuvalidate.api.findings import SOME_GPU, WHOLE
from gpuvalidate.fleet.outliers import readings
from gpuvalidate.fleet.outliers.comparison import Outlier
from gpuvalidate.report.model import Finding, Report

# The codes by which a node itself reports that a part of its inventory is off.
OF_THE_INVENTORY = {
    readings.GPU_COUNT: (
        "cluster.gpu-count",
        "driver.gpu-count",
        "driver.gpu-held",
        "driver.gpu-init-failed",
        "driver.gpu-missing",
        "driver.gpu-not-answering",
        "driver.gpu-not-taken",
        "driver.gpu-unseen",
        "driver.gpu-unsupported",
        "health.board-incomplete",
        "health.gpu-lost",
    ),
    readings.DRIVER: ("cluster.other-driver", "driver.unexpected-version", "driver.version-mismatch"),
    readings.POWER_LIMIT: ("health.power-limit",),
    readings.NVLINKS: ("health.nvlink-down",),
    readings.ACTIVE_PORTS: (
        "network.adapter-lost",
        "network.firmware-dead",
        "network.no-driver",
        "network.no-subnet-manager",
        "network.port-count",
        "network.port-down",
    ),
    readings.PORT_RATE: ("network.port-slow",),
    readings.FIRMWARE: ("network.firmware-differs",),
}
# Those that slow any of the load test's measurements, and those that slow only some.
OF_ANY_SPEED = ("load.slow", "load.slowdown", "load.low-clock", "health.slowdown")
_OF_THE_PCIE_LINK = ("load.pcie-link", "health.pcie-width", "health.pcie-generation")
OF_ONE_SPEED = {
    "host-to-device": _OF_THE_PCIE_LINK,
    "device-to-host": _OF_THE_PCIE_LINK,
    "peer-copy": ("health.nvlink-down",),
    "all-reduce": ("health.nvlink-down",),
    "all-reduce-rdma": ("network.pcie-link", "network.port-down", "network.port-slow", "network.no-gpudirect"),
}


def explaining_code(outlier: Outlier, report: Report) -> str:
    """Return the code of the node's cause or warning that tells the same fault, or an empty text."""
    codes = _codes_for(outlier)
    findings = [each for each in report.causes + report.warnings if each.code in codes and _concerns(each, outlier)]
    if not findings or _leave_a_part_out(findings, outlier):
        return ""
    return findings[0].code


def _codes_for(outlier: Outlier) -> tuple[str, ...]:
    if not outlier.measured:
        return OF_THE_INVENTORY.get(outlier.name, ())
    if outlier.name in OF_ONE_SPEED or outlier.subject.startswith("gpu "):
        return OF_ANY_SPEED + OF_ONE_SPEED.get(outlier.name, ())
    return ()  # a site's own check measured something else, such as a disk


def _concerns(finding: Finding, outlier: Outlier) -> bool:
    """Whether one's subject is the other's, or contains it."""
    if finding.subject == SOME_GPU and outlier.subject.startswith("gpu "):
        return True
    return finding.subject == outlier.subject or WHOLE in (finding.subject, outlier.subject)


def _leave_a_part_out(findings: list[Finding], outlier: Outlier) -> bool:
    """Whether more GPUs or ports are missing than the findings name. One dead port does not explain two."""
    if outlier.name not in (readings.GPU_COUNT, readings.ACTIVE_PORTS) or outlier.measured:
        return False
    subjects = {finding.subject for finding in findings}
    if SOME_GPU in subjects or not all(subject.startswith(("gpu ", "port ")) for subject in subjects):
        return False
    return len(subjects) < float(outlier.usual) - float(outlier.value)

"""An outlier as a warning in its node's report."""

from typing import NamedTuple

from gpuvalidate.api.findings import Action
from gpuvalidate.fleet.codes import OUTLIER
from gpuvalidate.fleet.outliers import readings
from gpuvalidate.fleet.outliers.comparison import Outlier
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.report.wording import amount


class OutlierAdvice(NamedTuple):
    what: str
    fix: str
    action: Action


SLOW_FIX = "Drain the node and measure it again. If it stays slow, have its GPU, slot, power and cooling checked"
ADVICE = {
    readings.GPU_COUNT: OutlierAdvice(
        "The number of GPUs", "Unless the node is built so, check its GPUs' seating and power", "inspect-hardware"
    ),
    readings.MODEL: OutlierAdvice(
        "The GPU model", "Unless the node is built so, have the GPU exchanged for the usual model", "inspect-hardware"
    ),
    readings.DRIVER: OutlierAdvice(
        "The driver",
        "Give the node the usual driver. If its own is meant, name that with --expect-driver",
        "reconfigure",
    ),
    readings.VBIOS: OutlierAdvice(
        "The VBIOS", "Ask the node's vendor which VBIOS these GPUs should have", "reconfigure"
    ),
    readings.POWER_LIMIT: OutlierAdvice(
        "The power limit",
        "Unless it is meant so, find what sets the limit (nvidia-smi -pl, DCGM or the BMC) and correct it there",
        "reconfigure",
    ),
    readings.NVLINKS: OutlierAdvice(
        "The number of NVLinks that are up",
        "Read nvidia-smi nvlink --status on the node, and have the links that are down checked",
        "inspect-hardware",
    ),
    readings.ACTIVE_PORTS: OutlierAdvice(
        "The number of active RDMA ports",
        "Unless the node is cabled so, check its adapters, cables and switch ports",
        "inspect-hardware",
    ),
    readings.PORT_RATE: OutlierAdvice(
        "The port's rate", "Unless the port is cabled so, check its cable and switch port", "inspect-hardware"
    ),
    readings.MTU: OutlierAdvice(
        "The port's MTU",
        "Unless it is meant so, give the port's network interface the usual MTU in the node's network configuration",
        "reconfigure",
    ),
    readings.PARTITION_KEYS: OutlierAdvice(
        "The port's list of partition keys",
        "Unless it is meant so, have the port's GUID put into the usual partitions in the subnet manager. The first key"
        " is the one that programs use by default",
        "reconfigure",
    ),
    readings.FIRMWARE: OutlierAdvice(
        "The adapter's firmware", "Ask the node's vendor which firmware these adapters should have", "reconfigure"
    ),
}


def as_finding(outlier: Outlier) -> Finding:
    if outlier.measured:
        advice = OutlierAdvice(outlier.name, SLOW_FIX, "inspect-hardware")
        summary = f"{advice.what} measures worse than on like nodes"
    else:
        advice = ADVICE[outlier.name]
        summary = f"{advice.what} differs from that of like nodes"
    return Finding(
        code=OUTLIER.name,
        validator="cluster",
        subject=outlier.subject,
        summary=summary,
        evidence=[described(outlier)],
        fix=advice.fix,
        action=advice.action,
    )


def described(outlier: Outlier) -> str:
    """Such as `gpu-7, gpu 0000:1a:00.0: 45.9 GB/s, where its peers show 54 GB/s (NVIDIA H100, 8 GPUs)`."""
    where = outlier.node
    if outlier.subject != readings.NODE:
        where += f", {outlier.subject}"
    others = "its peers show"
    if outlier.baseline:
        others = "the baseline shows"
    value, usual = amount(outlier.value, outlier.unit), amount(outlier.usual, outlier.unit)
    return f"{where}: {value}, where {others} {usual} ({outlier.peers})"


def forget_outliers(report: Report) -> None:
    """Take back what an earlier comparison added to the report, since the node has other peers now."""
    report.warnings = [warning for warning in report.warnings if warning.code != OUTLIER.name]
    own_causes = [cause for cause in report.causes if cause.code != OUTLIER.name]
    if report.causes and not own_causes:
        report.verdict = "pass"
        if report.problems:
            report.verdict = "undecided"
    report.causes = own_causes

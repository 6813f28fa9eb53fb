"""Nodes' reports, as a fleet would give them."""

from gpuvalidate.report.model import CheckResult, Finding, Report


def report_of(node, cause="", driver="550.90.12", verdict=None, code="health.xid"):
    causes = [Finding(code, "health", "node", cause, ["NVRM: Xid 79"], "Reboot the node")] if cause else []
    check = CheckResult("health.xid", "health", "failed" if cause else "passed", codes=[c.code for c in causes])
    return Report(
        node=node,
        verdict=verdict or ("fail" if cause else "pass"),
        causes=causes,
        problems=["needs root"] if verdict == "undecided" else [],
        checks=[check],
        inventory={"driver": driver, "kernel": "6.1.0", "gpu_count": 8},
    )

"""A fleet's JUnit XML: each node's suites, after those about the whole."""

from xml.etree import ElementTree

from gpuvalidate.fleet.summary import Fleet
from gpuvalidate.report.model import CheckResult, Report
from gpuvalidate.writers import junit
from gpuvalidate.writers.signature import Signature

_SUITES = f'{junit.XML} <testsuites tests="9" failures="9" errors="9" skipped="9">'
SIGNATURE = Signature(
    "a fleet's JUnit report",
    starts=tuple(f"{_SUITES} {suite}" for suite in ('<testsuite name="fleet/kernels"', *junit.SUITE_STARTS)),
)


def render(fleet: Fleet) -> str:
    totals, pieces = dict.fromkeys(("tests", "failures", "errors", "skipped"), 0), []
    for report in (_about_the_whole(fleet), *fleet.nodes):
        for suite in junit.suites(report, f"{report.node}/"):
            element = suite.build_xml_doc()
            totals = {key: count + int(element.get(key)) for key, count in totals.items()}
            pieces.append(ElementTree.tostring(element, "unicode"))
    counts = " ".join(f'{key}="{count}"' for key, count in totals.items())
    start = [junit.XML, f"<testsuites {counts}>"]
    return "\n".join([*start, _kernels_suite(fleet), *pieces, "</testsuites>\n"])


def _kernels_suite(fleet: Fleet) -> str:
    """How many GPUs ran a kernel, as a suite without tests."""
    suite = ElementTree.Element("testsuite", name="fleet/kernels", tests="0", failures="0", errors="0", skipped="0")
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="gpus", value=str(fleet.kernels.gpus))
    ElementTree.SubElement(properties, "property", name="gpus-that-ran-a-kernel", value=str(fleet.kernels.ran))
    ElementTree.SubElement(suite, "system-out").text = fleet.kernels.summary
    return ElementTree.tostring(suite, "unicode")


def _about_the_whole(fleet: Fleet) -> Report:
    """The causes and problems that belong to no node, as the report of one more node."""
    causes = [group.as_finding("fleet") for group in fleet.causes if not group.nodes]
    report = Report(node="fleet", verdict="pass", causes=causes, problems=fleet.problems)
    for reason, nodes in fleet.left_out.items():
        why = f"{reason}: {', '.join(nodes)}"
        report.checks.append(
            CheckResult("cluster.left-out", "cluster", "skipped", reason=why, skip_kind="not-selected")
        )
    if fleet.tolerance and fleet.tolerance.nodes:  # their own failures stay, so say why the run passed
        notes = [fleet.tolerance.summary, ", ".join(fleet.tolerance.nodes)]
        report.checks.append(CheckResult("cluster.tolerated", "cluster", "passed", notes=notes))
    if causes:
        report.verdict = "fail"
    return report

import msgspec
import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.report.model import Report
from tests.support.apiserver import gpu_node


@pytest.fixture
def booted(server):
    """The Node gpu-7, in its first boot."""
    member = gpu_node("gpu-7")
    member["status"]["nodeInfo"] = {"bootID": "first"}
    return server.add("nodes", member)


@pytest.fixture
def gate_by_a_run(api, booted, node, validate):
    """gate_by_a_run(*arguments, **options) validates the simulated node, and gives its report to a new Gate."""

    def gate(*arguments, **options):
        report = msgspec.convert(validate(node, *arguments).report, Report)
        return Gate(api, **{"publish": True, "taint": True, **options}).apply(report)

    return gate

"""A node that release 8a3c90c closed reopens on the right proof, and only on that."""

import json

import msgspec
import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.report.model import Report
from tests.support.marks import shown
from tests.support.paths import STORED


@pytest.fixture
def after(server, api, node, validate):
    """after(*arguments) gates the Node by a real run, and returns its marks."""

    def gate(*arguments):
        Gate(api, publish=True, taint=True).apply(msgspec.convert(validate(node, *arguments).report, Report))
        return shown(server.node("gpu-7"))

    return gate


def add_closed_node(server, name):
    server.add("nodes", json.loads((STORED / f"closed-by-8a3c90c/{name}.node.json").read_text()))


def test_a_wrong_result_needs_the_kernel_on_that_gpu(server, node, after):
    add_closed_node(server, "wrong-result")
    node.healthy(gpus=2).nvml(processes={1: 1})
    assert after("--only=driver,cuda") == "False failed"
    node.nvml()
    assert after("--only=driver,cuda", "-m", "not workload") == "False failed"
    assert after("--only=driver,cuda") == "True"


def test_a_wrong_count_needs_an_expectation_that_is_met_even_by_fewer_gpus(server, node, after):
    add_closed_node(server, "gpu-count")  # it had 3 of 4
    node.healthy(gpus=2)
    assert after("--only=driver") == "False failed"
    assert after("--only=driver", "--expect-gpus=2") == "True"

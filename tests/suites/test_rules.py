"""A docstring cannot be built from constants, so the thresholds that one gives are compared here."""

import pytest

from gpuvalidate.node.network.counters import COUNTERS
from gpuvalidate.suites.cuda import in_use
from gpuvalidate.suites.cuda.workload import kernel
from gpuvalidate.suites.network import port_history


@pytest.mark.parametrize(
    "threshold", [f"{in_use.IDLE_MIB} MiB", f"{in_use.COHERENT_IDLE_MIB} MiB", f"{in_use.DESKTOP_MIB / 1024:g} GiB"]
)
def test_the_kernel_check_says_when_a_gpu_is_in_use(threshold):
    assert f"over {threshold}".lower() in kernel.__doc__.lower()


def test_each_port_counter_is_named_by_a_rule():
    rules = port_history.ERRORS.rule + port_history.FLAPPING.rule
    assert [name for names in COUNTERS.values() for name in names if name not in rules] == []

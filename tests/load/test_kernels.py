"""The shipped PTX is what its source compiles to, it assembles, and all that we call exists in NVIDIA's libraries."""

import re
import struct
import subprocess
from pathlib import Path

import pytest

from gpuvalidate.load import kernels, nccl, problems
from gpuvalidate.load.context import steady_rate
from gpuvalidate.node.probes import cuda_calls
from tests.support import load_parts, parts
from tests.support.kernels import KERNELS, TARGETS, compiled
from tests.support.load import install_nccl, load_test
from tests.support.node import H100

KEPLER = (35, 37)
ARCHITECTURES = (*KEPLER, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 120, 121)


def exported(library):
    return set(subprocess.check_output([parts.program("nm"), "-D", "--defined-only", library], text=True).split())


@pytest.mark.parametrize("name", TARGETS)
def test_the_shipped_ptx_is_that_of_its_source(name):
    assert kernels.ptx(name).decode() == compiled(name), "run python -m tests.support.kernels"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_assemble_and_keep_their_values_in_registers(architecture, tmp_path):
    ptxas = parts.ptxas()
    if architecture in KEPLER:
        ptxas = load_parts.old_ptxas()
    for name, (oldest, _) in TARGETS.items():
        if architecture >= oldest:
            command = [ptxas, "-v", f"-arch=sm_{architecture}", KERNELS / f"{name}.ptx", "-o", tmp_path / "cubin"]
            said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
            assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", said)) == {"0"}, said


def test_no_sum_can_be_rounded():
    assert problems.STEPS * problems.FP32_LARGEST**2 < 2**24
    assert problems.STEPS * problems.TILE_SIDE * problems.TENSOR_LARGEST**2 < 2**22
    assert struct.unpack("e", struct.pack("e", problems.TENSOR_LARGEST)) == (problems.TENSOR_LARGEST,)


@pytest.mark.parametrize("pass_seconds", [2e-5, 3e-3, 0.3])
def test_launches_fit_the_gpus_speed_and_their_start_does_not_count(pass_seconds):
    launches = []

    def run(passes):
        first_use = 0.5 * (not launches)
        launches.append(passes * pass_seconds)
        return launches[-1] + 2e-5 + first_use

    assert steady_rate(run, 0.04, most=1 << 14) == pytest.approx(1 / pass_seconds, rel=0.01)
    assert max(launches) <= max(0.05, pass_seconds)


def test_every_cuda_call_is_among_those_that_the_real_libraries_are_searched_for():
    """tests/node/test_probes.py looks for each of SIGNATURES in drivers 470 and 535."""
    sources = "".join(file.read_text() for file in Path(nccl.__file__).parent.glob("*.py"))
    called = set(re.findall(r'"(cu[A-Z]\w+)"', sources))
    assert len(called) > 25
    assert called <= set(cuda_calls.SIGNATURES)


@pytest.mark.parametrize("branch", [470, 535])
def test_every_nvml_symbol_that_the_load_test_calls_exists(node, tmp_path, branch):
    trace = tmp_path / "trace"
    node.healthy(model=H100, gpus=1).nvml(trace=trace, without=["nvmlDeviceGetCurrentClocksEventReasons"])
    assert load_test(node).status == 0
    between_the_surveys = trace.read_text().split("nvmlInitWithFlags")[2:-1]
    called = set(re.findall(r"nvml\w+", "".join(between_the_surveys)))
    assert {"nvmlDeviceGetPcieReplayCounter", "nvmlDeviceGetMaxClockInfo"} <= called
    assert called <= exported(parts.nvidia(branch) / "libnvidia-ml.so.1")


def test_every_nccl_symbol_exists():
    assert set(nccl.SIGNATURES) <= exported(load_parts.nccl())


def test_the_real_nccl_loads_and_its_refusal_is_no_fault_of_the_node(node):
    """It finds only the stand-in for libcuda. The library that is named comes before the node's."""
    node.healthy().cuda(sm=60)
    install_nccl(node)
    outcome = load_test(node, "--nccl-library", load_parts.nccl())
    assert (outcome.status, outcome.codes) == (3, []), outcome
    assert (
        "NCCL does not start: ncclCommInitAll returned 1 (unhandled cuda error" in outcome.check("load.nccl")["reason"]
    )

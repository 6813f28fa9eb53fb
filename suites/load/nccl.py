"""NCCL adds up the GPUs' numbers rightly, over their own links and through the RDMA adapters."""

from gpuvalidate import GPU, SOME_GPU, Caution, Code, Examined, Fault, Findings, Measurement, Unreadable, check
from gpuvalidate.advice.return_codes import EVERYTHING, REPORT_IT, RIGHT_DATA
from gpuvalidate.load.results import AllReduce
from gpuvalidate.node.probes.answers import Failure

from .failures import is_network_trouble, nccl_did_not_start
from .outcome import LoadTest, require_finished
from .speeds import NOT_CALIBRATED, rounded

WRONG = Code("load.all-reduce-wrong", "An NCCL all-reduce gave wrong sums.", action="inspect-hardware")
RDMA_ERROR = Code(
    "load.rdma-error",
    "An all-reduce through the node's own RDMA adapters gave an error. It only warns, because on some networks"
    " the adapters of one node cannot reach each other.",
    action="inspect-hardware",
    rule="So does a first sum that never comes. A wrong sum, or a hang after the first one, fails.",
)


@check(needs=EVERYTHING, workload=True)
def nccl(load_with_all_reduce: LoadTest) -> Findings:
    """An all-reduce over all GPUs gives each of them the right sums.

    It adds 256 MiB of floats. GPUs in MIG mode take no part. NCCL is no part of the driver: the test takes the file
    that --nccl-library names, else the node's libnccl.so.2, else the one that `pip install nvidia-nccl-cu12` put beside
    gpuvalidate. Without any, it is skipped. NCCL_SOCKET_IFNAME is lo unless you set it.
    """
    load = load_with_all_reduce
    load.require_applicable("all_reduce")
    parts = [each.all_reduce for each in load.result.rounds if each.all_reduce]
    yield from _judge(load, parts, "all-reduce", "An all-reduce")
    for part in parts:
        _require_finished(part)


@check(needs=EVERYTHING, workload=True, required=False)
def nccl_rdma(load_with_rdma_all_reduce: LoadTest) -> Findings:
    """The same all-reduce is right when its data must leave by one RDMA adapter and come back by another.

    It needs an active port, and libibverbs where gpuvalidate runs. NCCL's other ways between the GPUs are switched off.
    Unless you set them, NCCL_NET is IB, NCCL_IB_TIMEOUT 16 and NCCL_IB_MQP_RETRY_CNT 2. It is listed as not checked if
    NCCL cannot use the adapters, or if the time runs out: it comes last, so give a longer duration, such as 2m.
    """
    load = load_with_rdma_all_reduce
    load.require_applicable("rdma_all_reduce")
    parts = [each.rdma_all_reduce for each in load.result.rounds if each.rdma_all_reduce]
    yield from _judge(load, parts, "all-reduce-rdma", "An all-reduce through the RDMA adapters")
    for part in parts:
        if part.failure and is_network_trouble(part):
            yield _rdma_error(part.failure)
            return
        _require_finished(part)


def _judge(load: LoadTest, parts: list[AllReduce], name: str, what: str) -> Findings:
    """Yield the bandwidth as the measurement `name`, and a fault for wrong sums. `what` begins its summary."""
    if not parts:
        load.explain_absence()
    if bandwidths := [part.bus_bandwidth for part in parts if part.bus_bandwidth]:
        yield Examined()
        yield NOT_CALIBRATED
        # A node that left GPUs out must not be compared with those that used all.
        if load.nvml is None or len(load.gpus) == len(load.nvml.gpus):
            yield Measurement(name, rounded(min(bandwidths)), "GB/s")
    if wrong := next((part for part in parts if part.mismatches), None):
        yield Fault(
            f"{what} gives wrong sums",
            evidence=[f"GPU {load.device(target).gpu.index}: {found}" for target, found in wrong.mismatches.items()],
            fix=f"Drain the node. To find the GPU, test half of them at a time with --gpus. {REPORT_IT}",
            code=WRONG,
            subject=SOME_GPU,
            needs=RIGHT_DATA,
            breaks=GPU,
        )


def _require_finished(part: AllReduce) -> None:
    if nccl_did_not_start(part):
        advice = "Name another libnccl with --nccl-library"
        if part.failure and part.failure.hung:
            advice += ", or raise --probe-timeout"
        raise Unreadable(f"NCCL does not start: {part.failure}. {advice}")
    require_finished(part, None)


def _rdma_error(failure: Failure) -> Caution:
    return Caution(
        "An all-reduce through the RDMA adapters fails",
        evidence=[str(failure)],
        fix="Check the adapters' cables and error counters, and that locked memory is unlimited (ulimit -l). If they"
        " cannot reach each other by design, pass --skip load.nccl-rdma",
        code=RDMA_ERROR,
    )

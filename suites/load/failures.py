"""What it means that a part of the load test did not come to its end."""

import signal

from gpuvalidate import GPU, SOME_GPU, Code, Fault
from gpuvalidate.advice.return_codes import CUDA_ADVICE, EVERYTHING, REPORT_IT, RESET_ALL, Advice, reset
from gpuvalidate.load.results import HANG_SECONDS, AllReduce, Part
from gpuvalidate.node.probes.answers import Failure
from gpuvalidate.node.probes.cuda import DEVICE_UNAVAILABLE, INVALID_DEVICE, OUT_OF_MEMORY

from ..cuda.devices import Device

HANG = Code(
    "load.hang",
    "Work that should take a moment did not end under load.",
    action="reset-gpu",
    rule=f"Such work gets {HANG_SECONDS} s. Calls that start or close something, the first all-reduce and a launch get"
    f" --probe-timeout. A launch also counts as hung if it has taken {HANG_SECONDS} s when the time runs out.",
)
FAILED = Code(
    "load.failed",
    "CUDA or NCCL gave an error, or crashed, under load.",
    action="reset-gpu",
    rule="The run is only undecided if the driver refused one of the test's calls or kernels, if the test was killed,"
    " or if NCCL did not start or close.",
)

NO_PEER_ACCESS, OPERATING_SYSTEM, LAUNCH_TIMEOUT, TOO_MANY_PEERS = 217, 304, 702, 711
NOT_PERMITTED, NOT_SUPPORTED = 800, 801
# With these, the test was kept from running. They say nothing against the GPU.
KEPT_OUT = (
    OUT_OF_MEMORY,
    DEVICE_UNAVAILABLE,
    INVALID_DEVICE,
    NO_PEER_ACCESS,
    OPERATING_SYSTEM,
    TOO_MANY_PEERS,
    NOT_PERMITTED,
    NOT_SUPPORTED,
)
# The driver refuses our own call or kernel. No reset would change that.
INVALID_VALUE, INVALID_IMAGE, NO_BINARY_FOR_GPU, INVALID_PTX, LAUNCH_OUT_OF_RESOURCES = 1, 200, 209, 218, 701
REFUSED = (INVALID_VALUE, INVALID_IMAGE, NO_BINARY_FOR_GPU, INVALID_PTX, LAUNCH_OUT_OF_RESOURCES)
# These can take minutes on a sound node, as when the driver must compile an NCCL that is older than the GPU.
NCCL_STARTING = ("dlopen(libnccl)", "ncclGetVersion", "ncclCommInitAll")
NCCL_CLOSING = "ncclCommDestroy"  # all work is done by then, so trouble here may be the library's own
NCCL_CUDA_ERROR = 1
TOGETHER_FIX = (
    f"Over PCIe, an IOMMU that translates or ACS can cause this: turn them off. Otherwise: {RESET_ALL}. {REPORT_IT}"
)
KILLED_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def fault_of(part: Part, device: Device | None) -> Fault | None:
    """None where the part came to its end, or where what stopped it is no fault of the node."""
    failure = part.failure
    if not failure or _is_no_fault(part, failure):
        return None
    where, subject, fix = "the GPUs together", SOME_GPU, TOGETHER_FIX
    if device:
        where, subject, fix = device.label, device.gpu.subject, reset(device.gpu.selector)
    code, summary, advice = FAILED, f"The load test fails on {where}", Advice("", fix, "reset-gpu")
    if failure.hung or (_is_cuda(failure) and failure.code == LAUNCH_TIMEOUT):
        code, summary = HANG, f"The load test hangs on {where}"
    elif _is_cuda(failure) and failure.code in CUDA_ADVICE:
        advice = CUDA_ADVICE[failure.code]
        summary += f": {advice.meaning}"
    return Fault(
        summary,
        evidence=[str(failure)],
        fix=advice.fix,
        code=code,
        subject=subject,
        needs=EVERYTHING,
        breaks=GPU,
        action=advice.action,
    )


def why_undecided(part: Part, device: Device | None) -> str:
    """For a part that did not come to its end, and has no fault."""
    where = "the GPUs together"
    if device:
        where = device.label
    if part.unreadable:
        return f"the load test could not judge {where}: {part.unreadable}"
    if part.cut_short:
        return f"the time ran out on {where} ({part.cut_short}): give --load-test a longer duration"
    if part.failure and part.failure.signal == signal.SIGKILL:
        return f"the load test was killed on {where}, as when its memory limit is too low: {part.failure}"
    if part.failure and part.failure.call == NCCL_CLOSING:
        return f"NCCL did its work, but does not close: {part.failure}"
    return f"the load test could not run on {where}: {part.failure}"


def nccl_did_not_start(part: Part) -> bool:
    """Most often the library does not fit the driver or the GPUs, or /dev/shm or locked memory is too small."""
    if not isinstance(part, AllReduce) or not part.failure:
        return False
    if part.failure.call in NCCL_STARTING:
        return True
    return not (part.connected or part.failure.hung or _is_cuda(part.failure))


def is_network_trouble(part: AllReduce) -> bool:
    """Whether NCCL started, and then got an error or never reached the other side. It connects at first use."""
    if not part.failure or part.failure.call not in ("ncclAllReduce", "ncclGroupEnd"):
        return False
    if part.failure.hung:
        return not part.connected
    return part.failure.code not in (None, NCCL_CUDA_ERROR)


def _is_no_fault(part: Part, failure: Failure) -> bool:
    if nccl_did_not_start(part) or failure.call in ("dlopen", NCCL_CLOSING) or failure.signal in KILLED_FROM_OUTSIDE:
        return True
    return _is_cuda(failure) and failure.code in (*KEPT_OUT, *REFUSED)


def _is_cuda(failure: Failure) -> bool:
    return failure.call.startswith("cu")

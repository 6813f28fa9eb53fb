"""Each GPU's memory keeps what is written to it."""

import pynvml

from gpuvalidate import GPU, Code, Examined, Fault, Findings, Unreadable, check
from gpuvalidate.advice.return_codes import RIGHT_DATA
from gpuvalidate.load.results import DeviceRun, MemoryTest, Specs

from ..cuda.devices import Device
from .outcome import LoadTest
from .speeds import CHECK_COOLING, LEAST_OF_PEAK, Speed, judge_speeds, rounded, sized_name

CORRUPT = Code(
    "load.memory-corrupt",
    "A GPU's memory gave back other data than was written to it.",
    action="inspect-hardware",
    rule="The evidence has the first bad address, which is virtual. With ECC on, expect a bad cell to show as load.ecc"
    " or load.xid instead.",
)
TAKE_OUT_OF_SERVICE = (
    "Drain the node and keep work off this GPU. Run nvidia-bug-report.sh, and send the result with this report to the"
    " machine's vendor"
)
LEAST_TESTED = 0.9  # of what is free
LEAST_FREE = 0.5  # of all memory
MIB = 1 << 20


@check(breaks=GPU | RIGHT_DATA, workload=True)
def memory(load: LoadTest) -> Findings:
    """At least 90 % of the free memory keeps random patterns that depend on the address, also once it is hot.

    A pattern and then its complement are written to 95 % of it. The last one is read during the arithmetic, and again
    afterwards. The run is undecided if less than half of a GPU's memory is free. An integrated GPU shares the host's
    memory, so only a tenth of what is free is tested there, and at most 1 GiB.
    """
    speeds, too_little = [], []
    for device, run in load.runs():
        if not (run.memory and run.specs):
            continue
        if run.memory.mismatch:
            yield _corrupt(device, run.memory)
        elif _is_enough(run.memory, run.specs):
            yield Examined(device.gpu.subject)
            speeds.append(_speed(device, run, run.memory, run.specs))
        else:
            too_little.append(f"{device.label}: {_coverage(run.memory)}, of {run.specs.total_bytes / MIB:.0f} in all")
    yield from judge_speeds(speeds, fix=CHECK_COOLING)
    load.require_devices_finished()
    if too_little:
        raise Unreadable(f"too little memory could be tested on {too_little[0]}")


def _is_enough(test: MemoryTest, specs: Specs) -> bool:
    if not test.tested_bytes:
        return False
    if specs.integrated:
        return True
    has_its_part = test.tested_bytes >= LEAST_TESTED * test.free_bytes / test.sharing
    return has_its_part and test.free_bytes >= LEAST_FREE * specs.total_bytes


def _coverage(test: MemoryTest) -> str:
    text = f"{test.tested_bytes / MIB:.0f} MiB tested, of {test.free_bytes / MIB:.0f} free"
    if test.sharing > 1:
        text += f" for {test.sharing} compute instances"
    return text


def _corrupt(device: Device, test: MemoryTest) -> Fault:
    return Fault(
        f"The memory of {device.label} corrupts data",
        evidence=[str(test.mismatch), _coverage(test)],
        fix=TAKE_OUT_OF_SERVICE,
        code=CORRUPT,
        subject=device.gpu.subject,
    )


def _speed(device: Device, run: DeviceRun, test: MemoryTest, specs: Specs) -> Speed:
    speed = Speed(device, sized_name("memory-bandwidth", device, run), test.bandwidth or 0, "GB/s", setup=test.sharing)
    is_vgpu = device.gpu.virtualization == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
    if specs.integrated or device.gpu.mig or is_vgpu:  # these share the memory that they declare
        return speed
    reason = f"its memory's clock and width allow {rounded(specs.peak_bandwidth):g}"
    return speed._replace(floor=LEAST_OF_PEAK * specs.peak_bandwidth, floor_reason=reason)

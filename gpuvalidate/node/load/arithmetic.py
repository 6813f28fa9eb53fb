"""Keep every SM multiplying, and count its wrong sums. See kernels/arithmetic.cuh. This runs in a probe's child."""

from collections.abc import Callable
from ctypes import Structure, c_int, c_uint, c_uint64, sizeof

from gpuvalidate.node.load import kernels
from gpuvalidate.node.load.context import Context, steady_rate
from gpuvalidate.node.load.problems import PROBLEMS, STEPS, WARP, Unit
from gpuvalidate.node.load.results import Arithmetic

THREADS, MOST_SMS = 128, 1024
LAUNCH_SECONDS = 0.04  # a display's watchdog allows 2 s or more
MOST_PASSES = 1 << 14
TERA = 1e12


class Tally(Structure):
    _fields_ = (("passes", c_uint64), ("wrong", c_uint64))


Tallies = Tally * MOST_SMS


class Multiplier:
    """One unit's kernel and problems, ready on the device."""

    def __init__(self, context: Context, unit: Unit, sms: int) -> None:
        self._context, self._unit = context, unit
        [self._kernel] = context.kernels(kernels.ptx(unit.kernel), "multiply")
        # With as many blocks as the device holds at once, every SM must take its share.
        on_one_sm = context.cuda.get(c_int, "cuOccupancyMaxActiveBlocksPerMultiprocessor", self._kernel, THREADS, 0)
        self._blocks = sms * on_one_sm
        self._warps = self._blocks * THREADS // WARP
        self._problems = self._put(b"".join(unit.new_problem() for _ in range(PROBLEMS)))
        self._tallies = self._put(bytes(sizeof(Tallies)))
        self._passes_asked = 0

    def _put(self, data: bytes) -> int:
        address = self._context.allocate(len(data))
        self._context.upload(address, data)
        return address

    def run(self, until: float, meanwhile: Callable[[], None]) -> Arithmetic:
        """Multiply until this monotonic time. `meanwhile` is called during each launch."""

        def timed_launch(passes: int) -> float:
            return self._context.timed(lambda: self._launch(passes), meanwhile)

        passes_a_second = steady_rate(timed_launch, LAUNCH_SECONDS, MOST_PASSES, until)
        tallies = Tallies()
        self._context.download(self._tallies, tallies)
        return Arithmetic(
            tflops=passes_a_second * self._warps * self._unit.operations / TERA,
            wrong_by_sm={sm: tallies[sm].wrong for sm in range(MOST_SMS) if tallies[sm].wrong},
            sms_used=sum(1 for tally in tallies if tally.passes),
            passes_asked=self._passes_asked,
            passes_done=sum(tally.passes for tally in tallies),
        )

    def _launch(self, passes: int) -> None:
        self._passes_asked += passes * self._warps
        problems, tallies = c_uint64(self._problems), c_uint64(self._tallies)
        self._context.launch(self._kernel, self._blocks, THREADS, problems, c_uint(passes), c_uint(STEPS), tallies)

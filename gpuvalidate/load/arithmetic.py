"""Keep every SM multiplying while it reads the memory. See kernels/arithmetic.cuh. This runs in a probe's child."""

import contextlib
import ctypes
from collections.abc import Callable
from ctypes import c_int, c_uint, c_uint64

from gpuvalidate.load import kernels, tallies
from gpuvalidate.load.context import Context, steady_rate
from gpuvalidate.load.memory import Memory
from gpuvalidate.load.problems import WARP, Unit
from gpuvalidate.load.results import Arithmetic
from gpuvalidate.load.tallies import Tally

THREADS = 128
LAUNCH_SECONDS = 0.04  # a display's watchdog allows 2 s or more
MOST_PASSES = 1 << 14
TERA = 1e12


class _WrongLaunch(Exception):
    pass


class Multiplier:
    """One unit's kernel and problems, ready on the device."""

    def __init__(self, context: Context, unit: Unit, sms: int) -> None:
        self._context, self._unit = context, unit
        [self._kernel] = context.kernels(kernels.ptx(unit.kernel), "multiply")
        # With as many blocks as the device holds at once, every SM must take its share.
        on_one_sm = context.cuda.get(c_int, "cuOccupancyMaxActiveBlocksPerMultiprocessor", self._kernel, THREADS, 0)
        self._blocks = sms * on_one_sm
        self._warps = self._blocks * THREADS // WARP
        self._known, self._fresh = unit.known_problem(), unit.fresh_problems()
        self._input = context.allocate(len(self._known + self._fresh))
        self._no_tallies = bytes(self._warps * tallies.LAYOUT.size)
        self._tallies = context.allocate(len(self._no_tallies))
        self._sms_used: set[int] = set()
        self._passes_asked = self._passes_done = 0
        self._wrong_by_sm: dict[int, int] = {}
        self._outvoted_by_sm: dict[int, int] = {}

    def run(self, memory: Memory, until: float, during: Callable[[], None], after: Callable[[], None]) -> Arithmetic:
        """Multiply until this monotonic time, or until a launch is wrong. The two are called for each launch."""

        def while_it_works() -> None:
            self._fresh = self._unit.fresh_problems()
            during()

        def checked_launch(passes: int) -> float:
            self._context.upload(self._input, self._known + self._fresh)
            self._context.upload(self._tallies, self._no_tallies)
            seconds = self._context.timed(lambda: self._launch(passes, memory), while_it_works)
            self._add_up(self._download_tallies())
            if self._result(0).is_wrong:
                raise _WrongLaunch
            after()
            return seconds

        with contextlib.suppress(_WrongLaunch):
            return self._result(steady_rate(checked_launch, LAUNCH_SECONDS, MOST_PASSES, until))
        return self._result(0)

    def _launch(self, passes: int, memory: Memory) -> None:
        self._passes_asked += passes * self._warps
        own = (c_uint64(self._input), c_uint(passes), c_uint64(self._tallies))
        self._context.launch(self._kernel, self._blocks, THREADS, *own, *memory.next_stream())

    def _download_tallies(self) -> list[Tally]:
        buffer = ctypes.create_string_buffer(len(self._no_tallies))
        self._context.download(self._tallies, buffer)
        return tallies.unpack(buffer.raw)

    def _add_up(self, launch: list[Tally]) -> None:
        self._sms_used |= {tally.sm for tally in launch if tally.passes}
        self._passes_done += sum(tally.passes for tally in launch)
        self._wrong_by_sm = tallies.wrong_by_sm(launch)
        self._outvoted_by_sm = tallies.outvoted_by_sm(launch)

    def _result(self, passes_a_second: float) -> Arithmetic:
        return Arithmetic(
            tflops=passes_a_second * self._warps * self._unit.operations / TERA,
            wrong_by_sm=self._wrong_by_sm,
            outvoted_by_sm=self._outvoted_by_sm,
            sms_used=len(self._sms_used),
            passes_asked=self._passes_asked,
            passes_done=self._passes_done,
        )

"""How checks and validators are declared."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.api.findings import Capability, Findings
from gpuvalidate.api.settings import Settings
from gpuvalidate.node.access.root import Root

Scope = Literal["node", "container"]
GpuUse = Literal["", "cuda", "load"]
CheckFunction = TypeVar("CheckFunction", bound=Callable[..., Findings])
MARKED: list[Callable[..., Findings]] = []  # all that @check has marked, so that none can go unnoticed


class CheckOptions(Struct, frozen=True):
    """The arguments of `@check`."""

    needs: Capability = Capability.NOTHING
    breaks: Capability = Capability.NOTHING
    scope: Scope | None = None
    workload: bool = False
    required: bool = True
    owns: Sequence[str] = ()
    expectations: Sequence[str] = ()
    reads: Sequence[str] = ()
    skip_heals: bool = False
    for_slurm: bool = True
    repeats: str = ""
    gives_way_to: str = ""
    gpu_use: GpuUse = ""

    def within(self, validator: "Validator") -> "CheckOptions":
        """Return these options, with those that the validator sets for all of its checks."""
        return replace(
            self,
            scope=self.scope or validator.scope,
            skip_heals=self.skip_heals or validator.skip_heals,
            gpu_use=self.gpu_use or validator.gpu_use,
        )


def check(
    *,
    needs: Capability = Capability.NOTHING,
    breaks: Capability = Capability.NOTHING,
    scope: Scope | None = None,
    workload: bool = False,
    required: bool = True,
    owns: Sequence[str] = (),
    expectations: Sequence[str] = (),
    reads: Sequence[str] = (),
    skip_heals: bool = False,
    for_slurm: bool = True,
    repeats: str = "",
    gives_way_to: str = "",
    gpu_use: GpuUse = "",
) -> Callable[[CheckFunction], CheckFunction]:
    """Mark a generator as a check. Its arguments are pytest fixtures, and its id is VALIDATOR.FUNCTION-NAME.

    needs, breaks: its fault folds under a cause that breaks what it needs.
    scope: it is skipped in the other scope.
    workload: it takes a CUDA context or starts a pod.
    required: if False and it cannot look, it is listed as not checked and the run can still pass.
    owns: codes of fixtures' faults. Such a fault fails this check, and only blocks the others.
    expectations: options that it enforces, such as "expect-gpus". When one is given, the check runs even if --only,
        -m or -k leave it out, and the run is undecided unless it gives an answer.
    reads: options that add to what it judges, such as "pid". The run is undecided if no such check can answer one.
    skip_heals: NotApplicable from it or its fixtures means that what it judges is gone, so that skip reopens a node
        which it closed. NotTried and pytest's own skips never do.
    for_slurm: if False, Slurm's hooks leave it out unless --only names it.
    repeats: the id of a check that it runs again. Whatever leaves out or waives that check does so for this one.
    gives_way_to: the id of a check that can judge the same thing. If this one is skipped, that one's pass counts.
    gpu_use: "cuda" if it starts CUDA, which is on the GPUs of --gpus only. "load" if it judges the load test, which
        also leaves out busy GPUs. Its pass then proves nothing of a GPU that was left out.
    """
    options = CheckOptions(**locals())

    def mark(function: CheckFunction) -> CheckFunction:
        vars(function)["check_options"] = options
        MARKED.append(function)
        return function

    return mark


class Validator(Struct, frozen=True, kw_only=True):
    """A plugin module describes itself with one of these, named `validator`. The entry point gives its name."""

    suite: str | None = None  # the module or package that holds its checks; default: the plugin module
    scope: Scope | None = None
    watches: Sequence[str] = ()  # paths on the node whose change may heal one of its faults
    # Called before the checks. It yields a line for each change that it made.
    repair: Callable[[Root, Settings], Iterable[str]] | None = None
    repair_under: Sequence[str] = ("fix", "load-modules")  # the options that switch it on
    # An option, such as "load-test". Without it the validator is left out of runs and reports, unless --only names it.
    enabled_by: str | None = None
    skip_heals: bool = False  # as in `check`, for all of its checks
    for_slurm: bool = True  # likewise
    gpu_use: GpuUse = ""  # likewise

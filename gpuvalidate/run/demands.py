"""What a run was asked to prove. A demand that got no answer makes the run undecided."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from gpuvalidate.results.report import CheckResult
from gpuvalidate.run.selection import NOT_SELECTED, names_of, without_case


class Demands(Struct, frozen=True, kw_only=True):
    """The checks that may not be skipped in silence."""

    names: tuple[str, ...] = ()  # the checks and validators that a replay must answer
    expectations: dict[str, list[str]] = {}  # a stated option, such as expect-gpus -> the checks that enforce it
    workloads: tuple[str, ...] = ()  # under --require-workload: the checks that run a kernel, of which one must

    @property
    def enforcing(self) -> set[str]:
        """The checks that run whatever --only, -m and -k say."""
        return {check_id for check_ids in self.expectations.values() for check_id in check_ids}

    def enforce(self, results: list[CheckResult], unrecorded: Collection[str]) -> list[str]:
        """Turn the checks of each unanswered demand into errors, and return the problems that no check carries.

        The checks in `unrecorded` lack their facts in a replayed file.
        """
        for name in self.names:
            _enforce_name(name, results, unrecorded)
        for option, check_ids in self.expectations.items():
            _enforce_expectation(option, _results_of(check_ids, results))
        if self.workloads and _all_skipped(_results_of(self.workloads, results)):
            return ["No kernel ran, although --require-workload was given: its check was left out"]
        return []


def _enforce_name(name: str, results: list[CheckResult], unrecorded: Collection[str]) -> None:
    """Make a check or validator that --only names undecided, if the replayed file answers none of its checks."""
    named = [result for result in results if name in names_of(result.id)]
    if _all_skipped(named):
        _make_undecided((result for result in named if result.id in unrecorded), f"--only {name}")


def _enforce_expectation(option: str, enforcing: list[CheckResult]) -> None:
    """Make the checks that enforce an option undecided, if all of them were skipped."""
    if _all_skipped(enforcing):
        _make_undecided((result for result in enforcing if result.reason != NOT_SELECTED), f"--{option}")


def _results_of(check_ids: Collection[str], results: list[CheckResult]) -> list[CheckResult]:
    return [result for result in results if without_case(result.id) in check_ids]


def _all_skipped(results: list[CheckResult]) -> bool:
    return all(result.status == "skipped" for result in results)


def _make_undecided(results: Iterable[CheckResult], asked_by: str) -> None:
    for result in results:
        result.status = "error"
        result.reason = f"{asked_by} cannot be checked: {result.reason}"
        result.unchecked = False

"""What closed a node, as plain data that can be kept on the Node or in a file. proof.py says when it has healed."""

from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.inventory import KERNEL, KERNEL_FAILED, WRONG_RESULT, ListedGpu
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.report.upgrade import KINDS, REPEATS

TEXT_LIMIT = 300


class Flaw(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One cause on one subject, with the checks that can prove it healed."""

    code: str
    subject: str
    checks: tuple[str, ...] = ()  # one of them must pass; with none, any passing report will do
    repeats: tuple[str, ...] = ()  # for each of those, the check that it runs again; empty if none does
    kind: str | None = None  # the cause's; None only in what an earlier release stored
    summary: str = ""
    fix: str = ""
    action: str = ""  # what the fix comes down to; empty in what an earlier release stored
    uuid: str = ""  # of the GPU that the subject names
    serial: str = ""  # of that GPU's board
    driver: str = ""  # the version that was loaded
    gpus: int = 0  # how many the node had; 0 if the report does not say
    selected: tuple[str, ...] = ()  # the --gpus of the run that showed it
    warning: bool = False  # only --strict or the config made it a cause
    history: bool = False  # it is such a warning, and may show only to a run that has the history
    expected: str = ""  # the expectation that the node failed, such as expect-ports=8
    config: str = ""  # the config file that stated it; empty for a flag or a variable
    since: float = 0  # when it was first seen, in seconds since 1970
    times: int = 1  # how many reports have shown it

    @property
    def key(self) -> tuple[str, str, tuple[str, ...]]:
        """Flaws with the same key are one flaw."""
        return self.code, self.subject, self.checks

    @property
    def needs(self) -> str:
        """Such as `cuda.kernel to pass on gpu 0000:10:00.0`."""
        if not self.checks:
            return "a pass"
        words = f"{self.checks[0]} to pass"
        if self.subject not in ("node", "container"):
            words += f" on {self.subject}"
        if self.history:
            words += " with --state-dir"
        return words


def upgraded(flaw: Flaw) -> Flaw:
    """Return a stored flaw, with the fields that an earlier release did not write."""
    if flaw.kind is not None:
        return flaw
    flaw = replace(flaw, kind=KINDS.get(flaw.code, ""))
    if REPEATS.keys().isdisjoint(flaw.checks) or flaw.code.startswith("load."):
        return flaw
    return replace(flaw, repeats=tuple(REPEATS.get(check, "") for check in flaw.checks))


def option_of(expected: str) -> str:
    """Return expect-ports for expect-ports=8."""
    return expected.partition("=")[0]


def is_gpu(subject: str) -> bool:
    return subject.startswith("gpu ")


def listed_gpus(report: Report) -> dict[str, ListedGpu]:
    """Return the inventory's GPUs by subject. It is empty if the run did not list them."""
    return {gpu.subject: gpu for gpu in report.seen.gpus or () if gpu.address}


def gpus_seen(report: Report) -> int:
    """Return how many GPUs the bus or NVML shows, whichever is more. It is 0 if the run asked neither."""
    return max(report.seen.gpu_count or 0, len(listed_gpus(report)))


def faults_in(report: Report) -> list[Finding]:
    """Return the findings that can close the node: the causes, and the kernel's faults that were folded under them."""
    return report.causes + _folded_kernel_faults(report)


def flaws_in(report: Report, now: float = 0) -> list[Flaw]:
    """Return the flaws that this report's faults show."""
    flaws = []
    for cause in report.causes:
        checks = _witnesses(report, cause)
        flaws += [_flaw(report, cause, subject, checks, now) for subject in _subjects(report, cause, checks)]
    for fault in _folded_kernel_faults(report):
        flaws.append(_flaw(report, fault, fault.subject, (KERNEL,), now))
    return list({flaw.key: flaw for flaw in flaws}.values())


def _flaw(report: Report, fault: Finding, subject: str, checks: tuple[str, ...], now: float) -> Flaw:
    warning = bool(fault.tuned)  # the only way in which a cause can have been tuned
    gpu = listed_gpus(report).get(subject, ListedGpu())
    expected, config = _expectation_behind(checks, report)
    return Flaw(
        code=fault.code,
        subject=subject,
        checks=checks,
        repeats=_repeated_by(checks, report, fault),
        kind=fault.kind,
        summary=fault.summary[:TEXT_LIMIT],
        fix=fault.fix[:TEXT_LIMIT],
        action=fault.action or "",
        uuid=gpu.uuid or "",
        serial=gpu.serial or "",
        driver=report.seen.driver,
        gpus=_gpus_before(report, subject),
        selected=tuple(report.seen.selected_gpus),
        warning=warning,
        history=warning and report.seen.history,
        expected=expected,
        config=config,
        since=now,
    )


def _expectation_behind(checks: tuple[str, ...], report: Report) -> tuple[str, str]:
    """Return Flaw.expected and Flaw.config. They are empty if a check found the fault without being asked to."""
    for expectation in report.expectations:
        if not checks or not set(checks) <= set(expectation.checks):
            continue
        if option_of(expectation.stated) in report.configured:
            return expectation.stated, report.config
        return expectation.stated, ""
    return "", ""


def _repeated_by(checks: tuple[str, ...], report: Report, fault: Finding) -> tuple[str, ...]:
    """Return Flaw.repeats. A fault of the repeating check's own validator does not go with the original check."""
    originals = {
        result.id: result.repeats for result in report.checks if result.repeats and result.validator != fault.validator
    }
    if originals.keys().isdisjoint(checks):
        return ()
    return tuple(originals.get(check, "") for check in checks)


def _gpus_before(report: Report, subject: str) -> int:
    """Return how many GPUs a later run must find, for a flaw on this subject."""
    gpus = listed_gpus(report)
    if gpus:  # a GPU that is lost has a cause, and no entry in the inventory
        return len(gpus.keys() | {cause.subject for cause in report.causes if is_gpu(cause.subject)})
    if is_gpu(subject):
        return 0
    return gpus_seen(report)


def _folded_kernel_faults(report: Report) -> list[Finding]:
    """Return a finding for each cause that hides a kernel which ran and failed. It may outlast that cause."""
    kernel = next((result for result in report.checks if result.id == KERNEL), None)
    if not kernel or kernel.status != "blocked":
        return []
    if not (runs := report.seen.workload) or not runs.tested:
        return []
    faults = []
    for cause in report.causes:
        if cause.code not in kernel.codes:
            continue
        suspects = [cause.subject] if is_gpu(cause.subject) else list(listed_gpus(report))
        ran_to_its_end = bool(suspects) and set(suspects) <= set(kernel.subjects)
        faults.append(replace(cause, code=WRONG_RESULT if ran_to_its_end else KERNEL_FAILED, kind=""))
    return faults


def _witnesses(report: Report, cause: Finding) -> tuple[str, ...]:
    """Return the checks of which one must pass."""
    involved = [result for result in report.checks if cause.code in result.codes]
    if failed := tuple(result.id for result in involved if result.status == "failed"):
        return failed
    return tuple(result.id for result in involved if result.status == "blocked")  # a fixture raised it


def _subjects(report: Report, cause: Finding, checks: tuple[str, ...]) -> list[str]:
    """Return the cause's subject. For a kernel that failed on several GPUs, each GPU on which it did not run."""
    if checks != (KERNEL,) or cause.code != KERNEL_FAILED or is_gpu(cause.subject):
        return [cause.subject]
    ran = {subject for result in report.checks if result.id == KERNEL for subject in result.subjects}
    return [subject for subject in listed_gpus(report) if subject not in ran] or [cause.subject]

"""Find the options that ask something of a run, such as --expect-gpus or --pid, and the checks that answer them."""

import re

from gpuvalidate.api.settings import Settings
from gpuvalidate.arguments import arguments_of, options_read_by
from gpuvalidate.run.demands import STRICT, Demands, Question
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.run.engine.discovery import Check
from gpuvalidate.run.plan import Plan
from gpuvalidate.run.selection import is_stated, skipped, validator_of

REQUIRE_WORKLOAD = "require-workload"
WORKLOAD_IMAGE = "workload-image"
LIBRARY_PATH = "library-path"


def demands_of(plan: Plan, catalog: Catalog) -> Demands:
    """Return what the stated options ask, each with the checks that must answer it."""
    settings = plan.settings
    expectations: dict[str, list[str]] = {}
    questions = []
    for option, checks in _checks_by_option(settings, catalog).items():
        if not _is_held_to(settings, catalog, option, checks):
            continue
        enforcing = [check.id for check in checks if option in check.options.expectations and _may_run(settings, check)]
        if enforcing:
            expectations[option] = enforcing
        if option in plan.settled:
            continue
        if plan.lists_only_some_gpus and _needs_every_gpu(settings, option):
            questions.append(Question(option, hindrance="the file lists only some of the node's GPUs"))
        elif not enforcing or any(option not in check.options.expectations for check in checks):
            questions.append(_question(settings, option, checks))
    strict = settings.strict and STRICT not in plan.settled
    return Demands(expectations=expectations, questions=tuple(questions), strict=strict)


def _checks_by_option(settings: Settings, catalog: Catalog) -> dict[str, list[Check]]:
    """Return each stated option that asks for something, with all the checks that could answer it."""
    found: dict[str, list[Check]] = {}
    for validator in catalog.validators:
        for check in validator.checks:
            options = [*check.options.expectations, *check.options.reads, validator.spec.enabled_by]
            if check.built_in and check.options.workload:
                options.append(REQUIRE_WORKLOAD)
            if check.built_in:
                options += options_read_by(arguments_of(check.function))
            for option in filter(None, dict.fromkeys(options)):
                found.setdefault(option, []).append(check)
    return {option: checks for option, checks in found.items() if is_stated(settings, option)}


def _is_held_to(settings: Settings, catalog: Catalog, option: str, checks: list[Check]) -> bool:
    """Whether a stated option holds for this run.

    A config or a variable may be shared with other commands and scopes, so it gives way more easily than a flag.
    """
    all_skipped = all(skipped(settings, check.id) for check in _in_scope(settings, option, checks) or checks)
    if option in settings.flags:
        return not (all_skipped and "skip" in settings.flags) or any(check.options.workload for check in checks)
    if _is_repair(settings, catalog):
        return False
    return option == REQUIRE_WORKLOAD or (bool(_in_scope(settings, option, checks)) and not all_skipped)


def _in_scope(settings: Settings, option: str, checks: list[Check]) -> list[Check]:
    """Return those of an option's checks that can act on it in this scope."""
    if option == LIBRARY_PATH and settings.scope == "node" and not settings.container_root:
        return [check for check in checks if settings.python and "python" in check.options.reads]
    return [check for check in checks if check.applies_in(settings.scope)]


def _question(settings: Settings, option: str, checks: list[Check]) -> Question:
    checks = _in_scope(settings, option, checks)
    if not checks and option == LIBRARY_PATH:
        return Question(option, hindrance="in node scope it needs --container-root or --python")
    if not checks:
        return Question(option, hindrance=f"it does not apply in {settings.scope} scope")
    # Any one kernel will do for --require-workload.
    essential = [check.id for check in checks if check.options.required and option != REQUIRE_WORKLOAD]
    return Question(
        option,
        checks=tuple(check.id for check in checks),
        essential=tuple(essential),
        may_not_apply=option == WORKLOAD_IMAGE,  # a node whose GPUs are all taken is sound
    )


def _needs_every_gpu(settings: Settings, option: str) -> bool:
    return option == "expect-gpus" or (option == "expect-idle" and not settings.gpus)


def _may_run(settings: Settings, check: Check) -> bool:
    """Whether an expectation may bring this check into the run."""
    if skipped(settings, check.id) or not check.applies_in(settings.scope):
        return False
    # Whoever writes -m "not workload" must be sure that nothing takes a GPU.
    return not (check.options.workload and re.search(r"\bworkload\b", settings.markers))


def _is_repair(settings: Settings, catalog: Catalog) -> bool:
    """Whether the run selects only validators that it also repairs with, as `--only devchar --fix` does."""
    named = {validator_of(word) for word in settings.only} or {settings.markers}
    return named <= {validator.name for validator in catalog.validators if validator.repairs_under(settings)}

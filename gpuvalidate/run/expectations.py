"""Find the expectations that a run is held to, such as --expect-gpus, and the checks that enforce them."""

import re

from gpuvalidate.api.settings import Settings
from gpuvalidate.run.catalog import Catalog
from gpuvalidate.run.demands import Demands
from gpuvalidate.run.discovery import Check
from gpuvalidate.run.loading import Loaded
from gpuvalidate.run.selection import is_stated, skipped, validator_of

REQUIRE_WORKLOAD = "require-workload"


def demands_of(settings: Settings, catalog: Catalog) -> Demands:
    """Return the stated expectations, each with the checks that must answer it."""
    held = _options_held_to(settings, catalog)
    expectations: dict[str, list[str]] = {}
    for check in catalog.checks:
        for option in check.options.expectations:
            if option in held and _may_run(settings, check):
                expectations.setdefault(option, []).append(check.id)
    if REQUIRE_WORKLOAD not in held:
        return Demands(expectations=expectations)
    workloads = tuple(check.id for check in catalog.checks if check.built_in and check.options.workload)
    return Demands(expectations=expectations, workloads=workloads)


def _options_held_to(settings: Settings, catalog: Catalog) -> set[str]:
    """Return the expectations that were given and that apply to this run."""
    options = {option for check in catalog.checks for option in check.options.expectations}
    stated = {option for option in options if is_stated(settings, option)}
    if _is_repair(settings, catalog):
        return stated & set(settings.flags)  # a config or a variable may be shared with other commands
    return stated


def _may_run(settings: Settings, check: Check) -> bool:
    """Whether an expectation may bring this check into the run."""
    if skipped(settings, check.id) or not check.applies_in(settings.scope):
        return False
    # Whoever writes -m "not workload" must be sure that nothing takes a GPU.
    return not (check.options.workload and re.search(r"\bworkload\b", settings.markers))


def _is_repair(settings: Settings, catalog: Catalog) -> bool:
    """Whether the run selects only validators that it also repairs with, as `--only devchar --fix` does."""
    named = {validator_of(word) for word in settings.only} or {settings.markers}
    return named <= {validator.name for validator in catalog.validators if _repairs(settings, validator)}


def _repairs(settings: Settings, validator: Loaded) -> bool:
    """Whether the options switch on this validator's repair."""
    switched_on = {"devchar": settings.fix, "driver": settings.load_modules}
    return bool(validator.spec.repair) and switched_on.get(validator.name, settings.fix or settings.load_modules)

"""From the gating options of `cluster` and `watch` to a Gate."""

import logging

from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import UsageError, unknown
from gpuvalidate.fleet.codes import OTHER_DRIVER
from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.gate.policy import Policy, matches
from gpuvalidate.kube.api import Api
from gpuvalidate.options.commands import GatingSettings

log = logging.getLogger(__name__)


def make_gate(gating: GatingSettings, api: Api, hold: bool = False) -> Gate:
    policy = Policy(gating.taint_on, gating.taint_grace, gating.hold_timeout)
    return Gate(
        api,
        publish=gating.publish,
        taint=gating.taint,
        cap=gating.max_tainted,
        policy=policy,
        hold=hold,
        request_repairs=gating.request_repairs,
    )


def verify_gating(gating: GatingSettings) -> None:
    """Raise UsageError for options that do not fit, or a misspelt code with which a broken node would stay open."""
    if gating.request_repairs and not (gating.publish and gating.taint):
        raise UsageError("--request-repairs needs --publish and --taint")
    if not gating.taint_on:
        return
    from gpuvalidate.run.engine.catalog import Catalog  # it imports pytest

    catalog = Catalog(Settings())
    codes = {*catalog.codes, OTHER_DRIVER.name, *(check.id for check in catalog.checks if not check.built_in)}
    validators = {code.partition(".")[0] for code in codes}
    for pattern in gating.taint_on:
        if any(matches(code, pattern.partition("[")[0]) for code in codes):
            continue
        error = unknown("finding code in --taint-on", pattern, codes | validators)
        if pattern.partition(".")[0] in validators:
            raise error
        log.warning("%s (this is fine if it belongs to a validator of your own)", error)

"""The gating options that `cluster` and `watch` share."""

import logging

from msgspec import Struct

from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import unknown
from gpuvalidate.gate.kubernetes.cap import DEFAULT_CAP
from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.gate.policy import DEFAULT_GRACE, NOT_UPGRADED, Policy, matches
from gpuvalidate.kube.api import Api

log = logging.getLogger(__name__)


class GatingSettings(Struct, frozen=True, kw_only=True):
    publish: bool = False
    taint: bool = False
    max_tainted: str = DEFAULT_CAP
    taint_on: tuple[str, ...] = ()
    taint_grace: float = DEFAULT_GRACE

    def gate(self, api: Api, hold: bool = False) -> Gate:
        policy = Policy(self.taint_on, self.taint_grace)
        return Gate(api, self.publish, self.taint, self.max_tainted, policy=policy, hold=hold)

    def verify_codes(self) -> None:
        """Raise UsageError for a misspelt code in --taint-on, with which a broken node would stay open."""
        if not self.taint_on:
            return
        from gpuvalidate.run.engine.catalog import Catalog  # it imports pytest

        catalog = Catalog(Settings())
        codes = {*catalog.codes, *NOT_UPGRADED, *(check.id for check in catalog.checks if not check.built_in)}
        validators = {code.partition(".")[0] for code in codes}
        for pattern in self.taint_on:
            if any(matches(code, pattern.partition("[")[0]) for code in codes):
                continue
            error = unknown("finding code in --taint-on", pattern, codes | validators)
            if pattern.partition(".")[0] in validators:
                raise error
            log.warning("%s (this is fine if it belongs to a validator of your own)", error)

"""All validators of a run, with their checks and finding codes."""

import logging
import re
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import unknown
from gpuvalidate.redaction import error_text, remember_site
from gpuvalidate.run.engine.loading import Loaded, load
from gpuvalidate.run.engine.sources import BUILT_IN, sources_of
from gpuvalidate.run.plan import Plan
from gpuvalidate.run.selection import is_stated, skipped, validator_of, validator_selected, without_case

__all__ = ["BUILT_IN", "Catalog", "sources_of"]

log = logging.getLogger(__name__)


class Catalog:
    """Every validator that loaded, and why the others did not."""

    def __init__(
        self, settings: Settings, broken: dict[str, str] | None = None, announce: Callable[[str], None] = log.debug
    ) -> None:
        """Validators in `broken` are not loaded. `announce` is told of each step before it begins."""
        remember_site(settings.site)  # before any of a site's code runs
        sources = sources_of(settings)
        self.validators: list[Loaded] = []
        self.broken = dict(broken or {})
        for name, source in sources.items():
            if name not in self.broken:
                announce(f"{name}.load")
                self._load(name, source, settings.check_dirs)
        self.checks = [check for validator in self.validators for check in validator.checks]
        self.codes = {code.name: code for validator in self.validators for code in validator.codes}

    def _load(self, name: str, source: str, directories: Collection[str]) -> None:
        """Add one validator, or note in `broken` why it did not load."""
        try:
            self.validators.append(load(name, source, directories))
        except BaseException as error:  # pytest's skip and fail are not Exceptions
            log.debug("%s did not load", name, exc_info=True)
            self.broken[name] = f"the validator did not load: {error_text(error)}"

    @property
    def site_validators(self) -> list[Loaded]:
        """Those that are not built in."""
        return [validator for validator in self.validators if not validator.built_in]

    def enabled(self, settings: Settings) -> list[Loaded]:
        """Return the validators that take part in a run. One with `enabled_by` needs that option, or --only."""
        named = {validator_of(word) for word in settings.only}
        return [
            validator
            for validator in self.validators
            if not validator.spec.enabled_by
            or validator.name in named
            or is_stated(settings, validator.spec.enabled_by)
        ]

    def with_implied_skips(self, plan: Plan) -> Plan:
        """Return the plan, in which --skip also names what repeats a skipped check, and what is not for Slurm."""
        settings = plan.settings
        repeating = [check for check in self.checks if check.options.repeats]
        implied = [check.id for check in repeating if skipped(settings, check.options.repeats)]
        if plan.slurm_hook:
            names = [validator.name for validator in self.validators if not validator.spec.for_slurm]
            names += [check.id for check in self.checks if not check.options.for_slurm]
            implied += [name for name in names if name not in settings.only]
        return replace(plan, settings=replace(settings, skip=(*settings.skip, *implied)))

    def notices(self, settings: Settings) -> list[str]:
        """Return what a user should know about the selected validators."""
        notices = []
        for validator in self.validators:
            if validator_selected(settings, validator.name):
                notices += validator.notices
        return notices

    def verify(self, settings: Settings) -> None:
        """Raise UsageError for a name in the settings that no validator has.

        A site's cases and markers are known only once pytest has collected them, and are verified then.
        """
        ids = {check.id for check in self.checks}
        self._refuse_unknown("validator or check", map(without_case, settings.only + settings.skip), self._names | ids)
        self._refuse_unknown("finding code", map(without_case, settings.findings), {*self.codes, *ids})
        if not self.site_validators:
            self.verify_markers(settings, ())

    def verify_markers(self, settings: Settings, collected: Iterable[str]) -> None:
        """Raise UsageError for a marker in -m that is neither declared nor among the collected ones."""
        valid = {"workload", *self._names, *collected}.union(*(check.markers for check in self.checks))
        words = re.findall(r"[^\s()]+", settings.markers)
        self._refuse_unknown("marker", [word for word in words if word not in ("and", "or", "not")], valid)

    @property
    def _names(self) -> set[str]:
        return {validator.name for validator in self.validators} | set(self.broken)

    def _refuse_unknown(self, kind: str, words: Iterable[str], valid: Collection[str]) -> None:
        """Raise UsageError for a word that is not valid. One of a validator that did not load cannot be judged."""
        for word in words:
            if word not in valid and validator_of(word) not in self.broken:
                raise unknown(kind, word, valid)

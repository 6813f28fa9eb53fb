"""All validators of a run, with their checks and finding codes."""

import logging
import re
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import unknown
from gpuvalidate.redaction import error_text, remember_site
from gpuvalidate.run.engine.loading import Loaded, declared, with_its_suite
from gpuvalidate.run.engine.sources import BUILT_IN, is_built_in, sources_of
from gpuvalidate.run.plan import Plan
from gpuvalidate.run.selection import is_stated, skipped, validator_of, validator_selected, without_case

__all__ = ["BUILT_IN", "Catalog", "sources_of"]

log = logging.getLogger(__name__)


class Catalog:
    """Every validator that loaded, and why the others did not."""

    def __init__(
        self,
        settings: Settings,
        broken: dict[str, str] | None = None,
        announce: Callable[[str], None] = log.debug,
        for_a_run: bool = False,
    ) -> None:
        """Validators in `broken` are not loaded. `announce` is told of each step before it begins.

        A catalog `for_a_run` lacks the checks and codes of a built-in validator that the settings have no use for.
        """
        remember_site(settings.site)  # before any of a site's code runs
        self.validators: list[Loaded] = []
        self.broken = dict(broken or {})
        for name, source in sources_of(settings).items():
            if name in self.broken:
                continue
            announce(f"{name}.load")
            try:
                self.validators.append(_load(name, source, settings, for_a_run))
            except BaseException as error:  # pytest's skip and fail are not Exceptions
                log.debug("%s did not load", name, exc_info=True)
                self.broken[name] = f"the validator did not load: {error_text(error)}"
        self.checks = [check for validator in self.validators for check in validator.checks]
        self.codes = {code.name: code for validator in self.validators for code in validator.codes}

    @property
    def markers(self) -> set[str]:
        """Every marker that is declared, or that a check has."""
        markers = {"workload", *self._names}.union(*(validator.markers for validator in self.validators))
        return markers.union(*(check.markers for check in self.checks))

    @property
    def site_validators(self) -> list[Loaded]:
        """Those that are not built in."""
        return [validator for validator in self.validators if not validator.built_in]

    def enabled(self, settings: Settings) -> list[Loaded]:
        """Return the validators that take part in a run."""
        return [validator for validator in self.validators if _is_enabled(validator, settings)]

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
        valid = {*self.markers, *collected}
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


def _load(name: str, source: str, settings: Settings, for_a_run: bool) -> Loaded:
    if not is_built_in(source):
        from gpuvalidate.run.engine.site import load_site  # most runs have no site's validator

        return load_site(name, source, settings.check_dirs)
    validator = declared(name, source)
    is_named = any(word.startswith(f"{name}.") for word in (*settings.skip, *settings.findings))
    if for_a_run and not _is_enabled(validator, settings) and not is_named:
        return validator
    return with_its_suite(validator, source)


def _is_enabled(validator: Loaded, settings: Settings) -> bool:
    """A validator with `enabled_by` needs that option, or --only."""
    option = validator.spec.enabled_by
    return not option or is_stated(settings, option) or validator.name in map(validator_of, settings.only)

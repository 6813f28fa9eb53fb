"""The pytest_* hooks in a site's modules."""

import inspect
import logging
import traceback
from types import ModuleType

import pluggy
import pytest

from gpuvalidate.redaction import error_text
from gpuvalidate.run.engine.loading import Loaded

log = logging.getLogger(__name__)


def register_hooks(config: pytest.Config, module: ModuleType) -> None:
    """Register a module's hooks as a pytest plugin, without its fixtures."""
    plugin = ModuleType(f"{module.__name__}:hooks")
    hooks = _hooks_in(module, config)
    if hooks and not config.pluginmanager.has_plugin(plugin.__name__):
        vars(plugin).update(hooks)
        config.pluginmanager.register(plugin)


def _hooks_in(module: ModuleType, config: pytest.Config) -> dict[str, object]:
    """Return the module's hooks by name, and warn of each that this pytest does not have."""
    hooks: dict[str, object] = {}
    for name, function in vars(module).items():
        # pytest_generate_tests is called for the validator's own checks alone, in collectors.py.
        if not name.startswith("pytest_") or name == "pytest_generate_tests" or not inspect.isfunction(function):
            continue
        options = getattr(function, "pytest_impl", {})
        if hasattr(config.hook, options.get("specname") or name):
            hooks[name] = function
        elif not options.get("optionalhook"):
            log.warning("%s: %s is not called: this run of pytest has no such hook", module.__file__, name)
    return hooks


def blame(validators: list[Loaded], error: BaseException) -> dict[str, str]:
    """Return {name: reason} for the validator whose hook raised this error, or {} if none of them did."""
    culprits = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, pluggy.PluginValidationError):
        culprits.append(getattr(error.plugin, "__name__", "").removesuffix(":hooks"))
    owners = {module.__name__: validator.name for validator in validators for module in validator.hook_modules}
    # The innermost one, since an error passes through the hook wrappers of others.
    for culprit in reversed(culprits):
        if culprit in owners:
            return {owners[culprit]: f"a pytest hook of the validator failed: {error_text(error)}"}
    return {}

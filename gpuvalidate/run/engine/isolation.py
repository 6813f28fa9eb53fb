"""Run pytest so that no conftest.py, ini file, variable or stray plugin changes what it does."""

import os
from collections.abc import Iterable

import pytest

# pytest's own plugins that cost time, write files or read the surroundings.
UNUSED_PLUGINS = [
    "cacheprovider",
    "debugging",
    "doctest",
    "faulthandler",
    "junitxml",
    "legacypath",
    "pastebin",
    "setuponly",
    "setupplan",
    "stepwise",
    "subtests",
    "terminalprogress",
    "threadexception",
    "unittest",
    "unraisableexception",
]
# These give fixtures and marks such as monkeypatch and filterwarnings, which only a site's checks use.
SITE_PLUGINS = ["capture", "logging", "monkeypatch", "recwarn", "terminal", "tmpdir", "warnings"]
# pytest wants a directory to collect from. This one holds no Python, and the checks come from our plugins.
EMPTY = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "demo")


def isolated_pytest(arguments: list[str], plugins: list[object], without: Iterable[str]) -> int:
    """Run pytest in this process, with these plugins and `without` those of its own. Return its exit status."""
    own = [EMPTY, f"--rootdir={EMPTY}", f"--confcutdir={EMPTY}", "-c", os.devnull, "--noconftest"]
    own += [f"-pno:{name}" for name in (*UNUSED_PLUGINS, *without)]
    variables = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("PYTEST_")}
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    try:
        return pytest.main(own + arguments, plugins=plugins)
    finally:
        os.environ.pop("PYTEST_DISABLE_PLUGIN_AUTOLOAD", None)
        os.environ.update(variables)

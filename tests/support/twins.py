"""Each finding code has a node that raises it, and a near twin that does not.

    @twins("driver.secure-boot", clues=["unsigned"])
    def test_secure_boot(node, broken):
        node.healthy()
        if broken:
            ...
        return ["--more", "arguments"]  # if any

The function may take other fixtures, and be parametrized further.
A node that fails also has an e2e case, `damaged`, for the sweep in second_damage.py.
"""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

from tests.support.command import validate
from tests.support.second_damage import silent_passes

_REGISTERED = set()


def twins(code, *, clues=(), fix="", warning=False, workload=False, also=()):
    """Broken, `code` is the only cause (besides those in `also`), or with `warning` a warning on a node that passes.

    Its summary and evidence match every regex in `clues`, and its fix matches `fix`.
    All validators run, but workload checks only with `workload` or where the function returns its own -m.
    """
    _REGISTERED.add(code)

    def decorate(build):
        @functools.wraps(build)
        def test(damaged, **fixtures):
            args = [str(word) for word in build(**fixtures) or ()]
            if not workload and "-m" not in args:
                args += ["-m", "not workload"]
            if damaged:
                wrong = silent_passes(fixtures["node"], args)
                assert not wrong, "\n".join(wrong)
                return
            outcome = validate(fixtures["node"], *args)
            assert outcome.report, outcome
            if fixtures["broken"]:
                _assert_raised(outcome, code, clues, fix, [*also, *([] if warning else [code])])
            else:
                assert (outcome.status, outcome.codes) == (0, []), outcome
                assert code not in outcome.warning_codes, outcome

        parameters = inspect.signature(build).parameters
        assert {"node", "broken"} <= set(parameters)
        own = inspect.Parameter("damaged", inspect.Parameter.KEYWORD_ONLY)
        test.__signature__ = inspect.Signature([*parameters.values(), own])
        cases = [pytest.param(True, False, id="broken"), pytest.param(False, False, id="twin")]
        if not warning:
            cases.append(pytest.param(True, True, id="damaged", marks=pytest.mark.e2e))
        return pytest.mark.parametrize(("broken", "damaged"), cases)(test)

    return decorate


def _assert_raised(outcome, code, clues, fix, causes):
    assert (outcome.status, sorted(outcome.codes)) == (1 if causes else 0, sorted(causes)), outcome
    assert code in outcome.codes + outcome.warning_codes, outcome
    finding = outcome.finding(code)
    assert finding["evidence"], outcome
    assert finding["fix"].strip(), outcome
    assert re.search(fix, finding["fix"]), outcome
    for clue in clues:
        assert re.search(clue, "\n".join([finding["summary"], *finding["evidence"]]), re.IGNORECASE), outcome


def codes_with_twins():
    """Every code that has twins in tests/suites, whichever tests were selected."""
    for file in (Path(__file__).parents[1] / "suites").glob("test_*.py"):
        importlib.import_module(f"tests.suites.{file.stem}")
    return set(_REGISTERED)

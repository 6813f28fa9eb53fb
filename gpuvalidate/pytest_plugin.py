"""gpuvalidate's checks in a team's own pytest: `pytest -p gpuvalidate.pytest_plugin --gpuvalidate="OPTIONS"`.

Every xdist worker starts here too, whether the session is a team's or gpuvalidate's own.
"""

import json
import shlex
import sys

import msgspec
import pytest

from gpuvalidate import logs, options
from gpuvalidate.errors import UsageError
from gpuvalidate.inputs.replay import open_replay
from gpuvalidate.options import table
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.run.engine.items import PROPERTY
from gpuvalidate.run.engine.session import Checks
from gpuvalidate.run.expectations import demands_of
from gpuvalidate.run.plan import Plan, open_node
from gpuvalidate.run.replayed import replaying
from gpuvalidate.run.selection import selected, validator_selected


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpuvalidate", nargs="?", const="", metavar="OPTIONS", help="add gpuvalidate's checks")


def pytest_configure(config: pytest.Config) -> None:
    if sent := getattr(config, "workerinput", {}).get(PROPERTY):
        plan = msgspec.convert(json.loads(sent), Plan)
        logs.configure(plan.settings.log_level, plan.settings.log_format)
        catalog = Catalog(plan.settings, plan.broken, for_a_run=True)
        sys.dont_write_bytecode = True  # not beside a site's files
    elif (arguments := config.getoption("--gpuvalidate")) is not None:
        try:
            plan = _plan_for_a_team(shlex.split(arguments))
            catalog = Catalog(plan.settings, for_a_run=True)
            catalog.verify(plan.settings)
            plan = catalog.with_implied_skips(plan)
            _verify_answers(plan, catalog)
        except UsageError as error:
            raise pytest.UsageError(f"--gpuvalidate: {error}") from None
    else:
        return
    node = open_node(plan.settings, plan.replayed_facts, plan.deadline)
    config.pluginmanager.register(Checks(plan, catalog, node))


def _plan_for_a_team(arguments: list[str]) -> Plan:
    from gpuvalidate.commands.shared.preparing import run_settings

    parser = options.Parser("--gpuvalidate", "")
    parser.add_options(table.RUN)
    settings = run_settings(options.Sources(parser.parse_args(arguments)))
    options.verify_inputs(settings)
    if not settings.replay:
        return Plan(settings)
    replay = open_replay(settings.replay)
    if replay.problems:
        raise UsageError(replay.problems[0])
    return replaying(Plan(settings), replay)


def _verify_answers(plan: Plan, catalog: Catalog) -> None:
    """Raise UsageError if a selected validator or a stated option can get no answer."""
    for name, reason in catalog.broken.items():
        if validator_selected(plan.settings, name):
            raise UsageError(f"{name}: {reason}")
    demands = demands_of(plan, catalog)
    for question in demands.questions:
        if not any(selected(plan.settings, check) or check in demands.enforcing for check in question.checks):
            raise UsageError(f"--{question.option} gets no answer: {question.hindrance or 'its checks are left out'}")

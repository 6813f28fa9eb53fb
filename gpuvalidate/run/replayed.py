"""What a run is asked when it judges a file."""

import json
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuvalidate.api.settings import Settings
from gpuvalidate.inputs.kind import Replay
from gpuvalidate.run.application import as_facts, label_of_application, read_apart
from gpuvalidate.run.demands import STRICT
from gpuvalidate.run.plan import Plan


def replaying(plan: Plan, replay: Replay) -> Plan:
    """Return the plan for judging this file. A capture's own options are asked again only if they got no answer."""
    settings = plan.settings
    unanswered = _unanswered(replay)
    settled = [option for option in (STRICT, *_inherited(settings, replay)) if option not in unanswered]
    excerpt = replay.excerpt
    return replace(
        plan,
        settings=replace(settings, flags=(*settings.flags, *unanswered)),
        replayed_facts=_facts(settings, replay),
        settled=tuple(settled),
        lists_only_some_gpus=bool(excerpt and excerpt.only_some_gpus and not excerpt.lists_the_bus),
    )


def _facts(settings: Settings, replay: Replay) -> dict[str, Any]:
    """Return the file's facts, with those of a --python on this machine. A capture's own is never read here."""
    if not settings.python or "python" in _inherited(settings, replay):
        return replay.facts
    if not replay.capture and label_of_application(settings) in replay.facts:  # `merge` has read it once for all
        return replay.facts
    return replay.facts | as_facts(read_apart(settings), settings)


def _unanswered(replay: Replay) -> list[str]:
    """Return the options that got no answer in the captured run."""
    if replay.capture:
        return replay.capture.report.seen.unanswered
    return []


def _inherited(settings: Settings, replay: Replay) -> list[str]:
    """Return the options that this run has only because the capture was made with them."""
    if not replay.capture:
        return []
    given = msgspec.to_builtins(settings)
    return [
        option
        for option, value in replay.capture.options.items()
        if option not in settings.flags and json.dumps(given.get(option.replace("-", "_"))) == json.dumps(value)
    ]

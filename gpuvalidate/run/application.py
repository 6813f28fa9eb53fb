"""Read --python on this machine, as facts that can be added to those of a node in a file."""

from typing import Any

from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import UsageError
from gpuvalidate.inputs.recording import Recording
from gpuvalidate.node.access.child import Child, NoAnswer
from gpuvalidate.node.access.facts import Unreadable, label
from gpuvalidate.node.apps.facts import python_applications
from gpuvalidate.node.apps.model import Application, Request
from gpuvalidate.node.apps.places import place_apart


def label_of_application(settings: Settings) -> str:
    return label(python_applications, "", Request.of(settings))


def read_apart(settings: Settings) -> Application:
    """Return what --python holds. Raises UsageError if there is no such path."""
    from gpuvalidate.node.apps.reading import read_application  # most replays need not import it

    request = Request.of(settings)
    try:  # in a child, because a dead mount never answers
        return Child(lambda: read_application(place_apart(request)), settings.probe_timeout).result(Application)
    except Unreadable as error:
        raise UsageError(str(error)) from None
    except NoAnswer as silence:
        return Application(path=str(request.python), named=True, unreadable=f"reading {request.python}: {silence}")


def as_facts(app: Application, settings: Settings) -> dict[str, Any]:
    """Return the application as a run with these settings asks for it."""
    recording = Recording()
    recording.add(python_applications, Request.of(settings), value=[app])
    return recording.facts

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


def application_facts(settings: Settings) -> dict[str, Any]:
    """Return the one fact that describes the environment. Raises UsageError if there is none."""
    from gpuvalidate.node.apps.reading import read_application  # most replays need not import it

    request = Request.of(settings)
    try:  # in a child, because a dead mount never answers
        app = Child(lambda: read_application(place_apart(request)), settings.probe_timeout).result(Application)
    except Unreadable as error:
        raise UsageError(str(error)) from None
    except NoAnswer as silence:
        app = Application(path=str(request.python), named=True, unreadable=f"reading {request.python}: {silence}")
    recording = Recording()
    recording.add(python_applications, request, value=[app])
    return recording.facts

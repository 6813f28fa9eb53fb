"""The two facts about applications. Their readers are imported late, since most runs have no application."""

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.apps.model import Application, Request, Trials
from gpuvalidate.node.apps.places import places_for
from gpuvalidate.node.probes.probe import ProbedLibrary


@fact
def python_applications(node: Root, request: Request) -> list[Application]:
    """Return what is in each place that the request means. It is empty where there is none to look at."""
    if not (places := places_for(node, request)):
        return []
    from gpuvalidate.node.apps.reading import read_application

    return [read_application(place) for place in places]


@fact
def framework_trials(
    node: Root, request: Request, library: ProbedLibrary, module: str, devices: tuple[str, ...]
) -> Trials:
    """Return how the framework of --python computes on each device."""
    from gpuvalidate.node.apps.trial import run_trials

    return run_trials(node, request, library, module, devices)

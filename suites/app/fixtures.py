"""The applications of a run, and the GPUs and the driver that they are held to."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuvalidate import NotApplicable, Root, Settings, Unreadable
from gpuvalidate.arguments import Lazy, fixture
from gpuvalidate.node.access.facts import NotChecked, NotRecorded
from gpuvalidate.node.apps.facts import python_applications
from gpuvalidate.node.apps.model import Application, Request
from gpuvalidate.node.driver.cuda_releases import Release, dotted, release_of
from gpuvalidate.node.kernel.capabilities import capability_of
from gpuvalidate.node.kernel.loaded import known_loaded_module
from gpuvalidate.node.probes.cuda import Cuda
from gpuvalidate.node.probes.nvml import Nvml, chosen

OPTIONS = ["python", "container-root", "pid"]
NONE_JUDGED = "no application was judged: name one with --python"
WITHOUT_FORWARD_COMPATIBILITY = ("GeForce", "TITAN")


class Hardware(NamedTuple):
    models: dict[str, int]  # each model's architecture, such as 90
    driver: str  # empty if it is not known
    cuda: Release | None  # the newest release that the driver supports
    unknown: str = ""  # what is missing from this, for a verdict

    @property
    def in_words(self) -> str:
        return f"driver {self.driver or 'here'} supports CUDA {dotted(self.cuda or ())}"

    @property
    def is_consumer(self) -> bool:
        return any(brand in model for model in self.models for brand in WITHOUT_FORWARD_COMPATIBILITY)


@fixture()
def applications(node: Root, settings: Settings) -> list[Application]:
    """Each place that was looked at, also those without GPU software."""
    try:
        return python_applications(node, Request.of(settings))
    except NotRecorded:
        if settings.python or settings.container_root or settings.pid:
            raise
        return []


def require_packages(applications: list[Application]) -> None:
    """Raise unless one of the applications has a GPU package."""
    if any(app.packages for app in applications):
        return
    require_whole(applications)
    if not applications:
        raise NotApplicable(NONE_JUDGED)
    places = ", ".join(app.path for app in applications)
    raise NotApplicable(f"no application was judged: no Python package for the GPU was found in {places}")


def require_whole(applications: list[Application], reasons: Iterable[str] = ()) -> None:
    """Raise if a framework, or a whole place, could not be judged.

    That is undecided if --python names the application, or a framework was found in a container that an option names.
    """
    unread = [app.unreadable for app in applications]
    unread += [package.unreadable for app in applications for package in app.frameworks]
    if reason := next(filter(None, [*unread, *reasons]), ""):
        if any(app.named or (app.root and app.frameworks) for app in applications):
            raise Unreadable(reason)
        raise NotChecked(reason)


@fixture()
def hardware(node: Root, settings: Settings, nvml: Lazy[Nvml], cuda: Lazy[Cuda]) -> Hardware:
    """The selected GPUs and the driver: as NVML tells them or, on a Jetson, CUDA."""
    try:
        survey = nvml()
    except NotApplicable:
        return _hardware({device.name: device.capability for device in cuda().devices}, "", cuda().version)
    gpus = [gpu for gpu in chosen(survey.gpus, settings.gpus) if not gpu.failure]
    driver = survey.driver_version or ""
    if not driver and (module := known_loaded_module(node)):
        driver = module.version
    capabilities = {gpu.name or gpu.label: gpu.capability or capability_of(gpu.name or "") for gpu in gpus}
    return _hardware(capabilities, driver, survey.cuda_version or release_of(driver))


def _hardware(capabilities: dict[str, tuple[int, int] | None], driver: str, cuda: Release | None) -> Hardware:
    models = {model: 10 * each[0] + each[1] for model, each in capabilities.items() if each}
    unknown = ""
    if not capabilities:
        unknown = "no GPU is known to hold the application to"
    elif strangers := [model for model in capabilities if model not in models]:
        unknown = f"the compute capability of the {strangers[0]} is not known: give a capture of that node"
    elif not cuda:
        unknown = "the driver's CUDA version is not known"
    return Hardware(models, driver, cuda, unknown)

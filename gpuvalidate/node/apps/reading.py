"""Read one place into an Application. Of all that is installed there, only the GPU's packages are kept."""

from msgspec.structs import replace

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.apps import frameworks
from gpuvalidate.node.apps.blame import Blame
from gpuvalidate.node.apps.compat import compat_of
from gpuvalidate.node.apps.distributions import Installed
from gpuvalidate.node.apps.extensions import read_extension
from gpuvalidate.node.apps.interpreters import Environment, environment_at
from gpuvalidate.node.apps.loading import PythonProcess
from gpuvalidate.node.apps.model import Application, Package
from gpuvalidate.node.apps.packages import read_framework
from gpuvalidate.node.apps.places import Place
from gpuvalidate.node.driver.libraries import NVML, Libraries

TRUE = ("1", "t", "true")  # as the toolkit reads a switch
REQUIREMENT_LIMIT = 1 << 15


def read_application(place: Place) -> Application:
    """Return the first of the place's environments that holds GPU software. Call this inside a reader."""
    root = place.root
    path = root.name or "/"
    if place.named and len(place.candidates) == 1:
        path = root.show(place.candidates[0])
    bare = Application(path=path, root=root.name, named=place.named, process=place.process)
    try:
        bare = _with_its_container(bare, place)
        return _first_with_gpu_software(bare, place)
    except Unreadable as error:
        return replace(bare, unreadable=str(error))


def _with_its_container(app: Application, place: Place) -> Application:
    libraries = Libraries(place.root, place.variables.get("LD_LIBRARY_PATH", ""))
    compat = compat_of(libraries)
    if place.kind == "apart":
        app = replace(app, state="apart")
        if compat and compat.via != "LD_LIBRARY_PATH":  # it is only this machine's
            compat = None
    elif place.kind == "root" and libraries.find(NVML):
        app = replace(app, state="prepared")
    elif place.kind in ("root", "our image"):
        app = replace(app, state="image")
    if place.variables.get("NVIDIA_DISABLE_REQUIRE", "").lower() not in TRUE:
        app = replace(app, requirement=place.variables.get("NVIDIA_REQUIRE_CUDA", "")[:REQUIREMENT_LIMIT])
    return replace(app, compat=compat)


def _first_with_gpu_software(bare: Application, place: Place) -> Application:
    seen, problems = [], []
    for candidate in place.candidates:
        try:
            environment = environment_at(place.root, candidate, place.variables)
        except Unreadable as error:
            problems.append(error)
            continue
        if environment and environment.folders not in seen:
            seen.append(environment.folders)
            app = _with_packages(bare, place, environment)
            if app.packages or app.has_nccl:
                return app
    if problems:
        raise problems[0]
    if place.named and not seen:
        raise Unreadable(f"{bare.path} is neither a Python interpreter nor the directory of an environment")
    return bare


def _with_packages(app: Application, place: Place, environment: Environment) -> Application:
    installed = Installed(place.root, environment.folders)
    present = frameworks.present_in(installed)
    if not present and not installed.owners:
        return app
    packages, processes = _import_frameworks(installed, place, environment)
    parts = [part.name for each in present for part in frameworks.parts_of(each, installed)]
    others = [each for each in installed.by_name.values() if each.name not in parts]
    packages += filter(None, (read_extension(each, processes) for each in others))
    blame = Blame(installed, parts, {extra for each in present for extra in each.extras})
    libraries = [*installed.by_file_name, *(name for process in processes.values() for name in process.loaded)]
    return replace(
        app,
        path=place.root.show(environment.prefix),
        lost_interpreter=_lost(place, environment),
        packages=packages,
        overwritten=list(blame.overwritten({*parts, *(package.name for package in packages)})),
        has_nccl="libnccl.so.2" in libraries,
    )


def _lost(place: Place, environment: Environment) -> str:
    if not environment.lost:
        return ""
    return f"{place.root.show(environment.lost)} -> {place.root.link(environment.lost)}"


def _import_frameworks(
    installed: Installed, place: Place, environment: Environment
) -> tuple[list[Package], dict[str, PythonProcess]]:
    """Return each framework, and by its module a process that has imported it. A fresh process is under ""."""
    present = frameworks.present_in(installed)
    fresh = PythonProcess(installed, environment, place.variables)
    processes = {"": fresh} | {each.module: fresh.fork() for each in present}
    return [read_framework(each, processes[each.module]) for each in present], processes


def libraries_loaded_by(place: Place, environment: Environment) -> list[str]:
    """Return the libraries that the interpreter and its frameworks load, wherever they lie."""
    _, processes = _import_frameworks(Installed(place.root, environment.folders), place, environment)
    return [found.path for process in processes.values() for found in process.loaded.values() if found.elf.bits]

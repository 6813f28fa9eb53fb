"""Which Python environments a run means, and in which root each lies. No disk is searched."""

import os
import posixpath
import re
from typing import Literal, NamedTuple

from gpuvalidate.api.settings import Settings
from gpuvalidate.node.access.facts import Facts, Unreadable
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import PROC_TABLE_LIMIT, Root
from gpuvalidate.node.apps.images import image_variables
from gpuvalidate.node.apps.interpreters import environment_at, python_on
from gpuvalidate.node.apps.model import Request
from gpuvalidate.node.driver.containers import other_containers
from gpuvalidate.node.linking.glibc import system_interpreter
from gpuvalidate.node.system import surroundings
from gpuvalidate.node.system.machine import given_variables
from gpuvalidate.node.system.processes import command_line, process_variables

# Where images keep an environment. They are tried where no process shows which one is meant.
USUAL = ("/opt/venv", "/opt/conda", "/venv", "/.venv", "/app/.venv", "/app/venv", "/workspace/.venv")
ALSO_USUAL = ("/opt/*/bin/python", "/opt/*/envs/*/bin/python", "/usr/local/bin/python3", "/usr/bin/python3")
SIGNS = ("torch", "jaxlib", "tensorflow", "cupy", "nvidia")  # directories of packages
ACTIVATED = ("VIRTUAL_ENV", "CONDA_PREFIX")


class NoSuchPython(Unreadable):
    """--python names nothing."""


class Place(NamedTuple):
    root: Root
    variables: dict[str, str]  # that its programs get
    kind: Literal[
        "node",  # or our own container
        "beside",  # where we run, while the node is mounted
        "apart",  # this machine, while the node is in a file
        "our image",  # the same, but in a container: that is taken for the application's image
        "root",
        "process",
    ]
    process: str = ""  # as in Application
    candidates: tuple[str, ...] = ()  # interpreters or directories; the first with GPU software is meant
    named: bool = False


def places_for(node: Root, request: Request) -> list[Place]:
    """Return the places to look at. Call this inside a reader."""
    if request.python:
        return named_places(node, request)
    if containers := _containers(node, request):
        return [place._replace(candidates=_candidates(node, place)) for place in containers]
    own = _own_places(node, request)
    if request.scope == "container":
        unasked = [own[0]._replace(candidates=_started_by_python(own[0]) or _usual(node))]
    else:
        activated = _activated(own[0].variables)[:1]
        unasked = [each._replace(candidates=(path,)) for path in activated for each in own if _holds(each.root, path)]
    return [place for place in unasked[:1] if _may_hold_gpu_software(place, request.scope)]


@if_known(otherwise=False)
def _may_hold_gpu_software(place: Place, scope: str) -> bool:
    """Take a quick look where nobody asked for one, so that a run with no application pays nothing for it."""
    root = place.root
    if scope == "container" and (place.variables.get("NVIDIA_REQUIRE_CUDA") or root.stat("/usr/local/cuda")):
        return True
    for environment in filter(None, (environment_at(root, path, place.variables) for path in place.candidates)):
        if any(root.stat(f"{folder}/{name}") for folder in environment.folders for name in SIGNS):
            return True
        if root.names(f"{environment.prefix}/lib", "libcudart.so.*"):
            return True
    return False


def named_places(node: Root, request: Request) -> list[Place]:
    """Return each container that holds --python or, without one, where else it is. Raises NoSuchPython."""
    return _holding(request, _containers(node, request), _own_places(node, request))


def place_apart(request: Request) -> Place:
    """Return where --python is on this machine, to be judged against a node in a file. Raises NoSuchPython."""
    here = Place(Root("/", Facts()), _own_variables(request), "apart")
    if surroundings.inside_a_container(os.environ):
        here = here._replace(kind="our image")
    return _holding(request, [], [here])[0]


def _holding(request: Request, containers: list[Place], own: list[Place]) -> list[Place]:
    """Return those of the containers that hold --python, or else the first of our own places that does."""
    assert request.python
    if request.python.startswith("/") and (inner := _in_another_root(request, [*containers, *own])):
        return [inner]
    found = _each_with(request.python, containers) or _each_with(request.python, own)[:1]
    if found:
        return found
    if request.python.startswith("/"):
        raise NoSuchPython(f"--python: {request.python} does not exist")
    raise NoSuchPython(f"--python: {request.python} is no file here, and no program on PATH")


def _each_with(python: str, places: list[Place]) -> list[Place]:
    found = []
    for place in places:
        path: str | None = python
        if not python.startswith("/"):
            path = python_on(place.root, place.variables, (python,))
        if path and _holds(place.root, path):
            found.append(place._replace(candidates=(path,), named=True))
    return found


def _in_another_root(request: Request, places: list[Place]) -> Place | None:
    """Return the place that --python leads into, as a path on this machine: one of these, or an unpacked image."""
    assert request.python
    folder, name = posixpath.split(request.python)
    resolved = posixpath.join(os.path.realpath(folder), name)  # the interpreter's own link leads out of a venv
    if os.path.isdir(resolved) and os.path.islink(resolved):
        resolved = os.path.realpath(resolved)
    for path in (request.python, resolved):
        for place in [*places, *_image_around(path, request)]:
            for top in _tops(place):
                if f"{path}/".startswith(f"{top}/"):
                    return _within(place, path.removeprefix(top))
    return None


def _tops(place: Place) -> list[str]:
    """Return the ways to write the directory of the place's root. There are none for our own."""
    top = place.root.local("/")
    if place.kind == "process":  # that link reads "/" for any container
        return [place.root.name, top.rstrip("/")]
    return [each.rstrip("/") for each in (top, os.path.realpath(top)) if each != "/"]


def _within(place: Place, path: str) -> Place:
    """Return the place with this path of its root as the one that is meant. No path means the root's own Python."""
    if not path:
        return place._replace(candidates=_started_by_python(place, after=_usual(place.root)), named=True)
    if not _holds(place.root, path):
        raise NoSuchPython(f"--python: {place.root.name or place.root.local('/')}{path} does not exist")
    return place._replace(candidates=(path,), named=True)


def _holds(root: Root, path: str) -> bool:
    return bool(root.link(path) or root.stat(path))


def _image_around(path: str, request: Request) -> list[Place]:
    """Return the unpacked image that this path of ours lies in, if there is one."""
    while path != "/":
        root = Root(path, Facts(), name=path, trusted=False)
        if any(map(root.known_to_exist, ("/etc/os-release", "/usr/lib/os-release"))) and system_interpreter(root):
            return [_of_root(root, request)]
        path = posixpath.dirname(path)
    return []


def _containers(node: Root, request: Request) -> list[Place]:
    """Return each --container-root and --pid."""
    settings = Settings(container_root=request.container_root, pid=request.pid)
    roots = [libraries.root for libraries in other_containers(node, settings)]
    places = [_of_root(root, request) for root in roots[: len(request.container_root)]]
    for root, pid in zip(roots[len(places) :], request.pid, strict=True):
        places.append(Place(root, process_variables(node, pid), "process", str(pid)))
    return places


def _of_root(root: Root, request: Request) -> Place:
    variables = image_variables(root)
    if request.library_path is not None:
        variables["LD_LIBRARY_PATH"] = request.library_path
    return Place(root, variables, "root")


def _own_places(node: Root, request: Request) -> list[Place]:
    """Return the node and, if that is only mounted here, also the root that we run in."""
    variables = _own_variables(request)
    if node.local("/") == "/":
        return [Place(node, variables, "node", "self")]
    beside = Place(Root("/", Facts()), variables, "beside")
    if request.scope == "container":
        return [Place(node, variables, "node", "self"), beside]
    return [Place(node, variables, "node"), beside]


def _own_variables(request: Request) -> dict[str, str]:
    variables = given_variables()
    if request.library_path is not None:
        variables["LD_LIBRARY_PATH"] = request.library_path
    return variables


def _candidates(node: Root, container: Place) -> tuple[str, ...]:
    if not container.process:
        return _started_by_python(container, after=_usual(container.root))
    return _of_process(node, container) or _started_by_python(container)


def _of_process(node: Root, place: Place) -> tuple[str, ...]:
    """Return the Python that the process itself runs, if it is one."""
    program = command_line(node, int(place.process))[0]
    if re.fullmatch(r"python[\d.t]*", posixpath.basename(program)):
        if "/" in program:
            return (posixpath.normpath(posixpath.join(node.link(f"/proc/{place.process}/cwd") or "/", program)),)
        if found := python_on(place.root, place.variables, (program,)):
            return (found,)
    # Servers such as vLLM rename their processes.
    maps = node.text(f"/proc/{place.process}/maps", PROC_TABLE_LIMIT) or ""
    folders = re.findall(r" (/\S*?)/lib(?:64)?/python[\d.t]+/(?:site|dist)-packages/", maps)
    return tuple(dict.fromkeys(folders))


def _started_by_python(place: Place, after: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return the Python on the place's PATH, and the activated one. `after` are the others to try.

    The system's own comes last of all: an image whose PATH is not known is more likely to mean another.
    """
    found = [*filter(None, [python_on(place.root, place.variables)]), *_activated(place.variables)]
    of_the_system = [path for path in found if after and path.startswith(("/usr/", "/bin/"))]
    return tuple(dict.fromkeys([*(path for path in found if path not in of_the_system), *after, *of_the_system]))


def _activated(variables: dict[str, str]) -> list[str]:
    return [variables[name] for name in ACTIVATED if variables.get(name, "").startswith("/")]


def _usual(root: Root) -> tuple[str, ...]:
    return (*USUAL, *(path for pattern in ALSO_USUAL for path in root.glob(pattern)))

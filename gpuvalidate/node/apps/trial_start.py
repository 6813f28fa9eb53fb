"""Whether the application's Python may be started, and as whom."""

import contextlib
import os
import posixpath
import pwd
from importlib import resources
from typing import NamedTuple

from gpuvalidate.node.access.child import Child, NoAnswer
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.apps.interpreters import Environment, environment_at
from gpuvalidate.node.apps.model import Request
from gpuvalidate.node.apps.ownership import code_of, first_changeable
from gpuvalidate.node.apps.places import Place, named_places
from gpuvalidate.node.apps.reading import libraries_loaded_by
from gpuvalidate.node.probes.probe import ProbedLibrary


class Start(NamedTuple):
    """How to start the interpreter."""

    command: list[str]
    chroot: str  # empty for none
    user: pwd.struct_passwd | None  # None for our own
    variables: dict[str, str]  # beside those of the probe
    driver_libraries: list[str]


class MayNotRun(Exception):
    """The message says why."""


def how_to_start(node: Root, request: Request, library: ProbedLibrary) -> Start:
    """Raises MayNotRun."""
    place = named_places(node, request)[0]
    if not place.root.trusted or len(place.candidates) != 1:
        raise MayNotRun("nothing in a container's root is run")
    environment = environment_at(place.root, place.candidates[0], place.variables)
    if not environment or not environment.interpreter:
        raise MayNotRun(f"{place.candidates[0]} has no interpreter to start")
    chroot = place.root.local("/").rstrip("/")
    if chroot and os.geteuid():
        raise MayNotRun("starting a Python under --host-root needs root")
    user = _user_for(place, environment, may_change=not chroot)
    variables = {"PYTHONUSERBASE": place.variables.get("PYTHONUSERBASE") or f"{place.variables.get('HOME')}/.local"}
    if request.library_path is not None:
        variables["LD_LIBRARY_PATH"] = request.library_path
    if not os.geteuid() and not user:  # frameworks start programs such as ptxas
        folders = [folder for folder in place.variables.get("PATH", "").split(":") if folder.startswith("/")]
        safe = [folder for folder in folders if not first_changeable(place.root, [folder], whole=False)]
        variables["PATH"] = ":".join(safe)
    driver_libraries = []
    if place.kind == "beside":  # the driver is on the node, and this Python is not
        driver_libraries = [node.local(path) for path in library.files]
    program = resources.files(__package__).joinpath("trial_program.py").read_text()
    return Start(
        [_without_detours(place, environment.interpreter), "-B", "-c", program],
        chroot,
        user,
        variables,
        driver_libraries,
    )


def _without_detours(place: Place, interpreter: str) -> str:
    """Return the path in the directory that was judged. Its last part stays, since a venv is known by that."""
    folder, name = posixpath.split(interpreter)
    if entry := place.root.stat(folder):
        folder = entry.path
    return posixpath.join(folder, name)


def _user_for(place: Place, environment: Environment, may_change: bool) -> pwd.struct_passwd | None:
    """Return the user to run it as, or None for our own. Root runs only what nobody else can change."""
    if os.geteuid():
        return None

    def look() -> str:
        paths = code_of(place.root, environment, place.variables) + libraries_loaded_by(place, environment)
        return first_changeable(place.root, paths) or ""

    try:
        changeable = Child(look, place.root.time_limit).result(str)
    except NoAnswer as silence:
        raise Unreadable(f"cannot tell who may change the files of {environment.prefix}: {silence}") from None
    if not changeable:
        return None
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        if may_change and (caller := int(os.environ["SUDO_UID"])):
            return pwd.getpwuid(caller)
    raise MayNotRun(f"another user can change {changeable}, so root will not run it: run gpuvalidate as that user")

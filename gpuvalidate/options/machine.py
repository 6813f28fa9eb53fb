"""Hold the options against this machine: do the directories, processes and Python that they name exist?"""

import contextlib
import os

from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import UsageError
from gpuvalidate.node.access.child import Child, NoAnswer
from gpuvalidate.node.access.facts import Facts, Unreadable
from gpuvalidate.node.access.root import Root

MOST_WORKERS = 32
DIRECTORY_SECONDS = 5


def verify_inputs(settings: Settings) -> None:
    """Raise UsageError for a directory or process that is not there, and for too many workers."""
    for directory in settings.check_dirs:
        _verify_directory("--check-dirs", directory)
    if not settings.replay:  # the directories of a replayed file were on another machine
        _verify_node(settings)
    if settings.workers > MOST_WORKERS:
        raise UsageError(f"-n: at most {MOST_WORKERS} workers")


def _verify_node(settings: Settings) -> None:
    _verify_directory("--host-root", settings.host_root)
    for directory in settings.container_root:
        _verify_directory("--container-root", directory)
    proc = settings.mounts.get("/proc", f"{settings.host_root}/proc")
    for pid in settings.pid:
        if _is_missing(f"{proc}/{pid}"):
            raise UsageError(f"--pid: the node has no process {pid}")
    if "python" in settings.flags:  # a config may serve nodes that lack it, and their other checks must still run
        _verify_python(settings)


def _verify_python(settings: Settings) -> None:
    from gpuvalidate.node.apps.model import Request
    from gpuvalidate.node.apps.places import NoSuchPython, named_places

    def complaint() -> str:
        try:
            named_places(Root(settings.host_root, Facts(), mounts=settings.mounts), Request.of(settings))
        except NoSuchPython as error:
            return str(error)
        return ""

    with contextlib.suppress(NoAnswer, Unreadable):  # the app validator will report that
        if text := Child(complaint, DIRECTORY_SECONDS).result(str):
            raise UsageError(text)


def _verify_directory(flag: str, directory: str) -> None:
    if directory != "/" and _is_missing(directory):
        raise UsageError(f"{flag}: {directory} is not a directory that this user can open")


def _is_missing(directory: str) -> bool:
    """Return whether there is surely no such directory. It asks in a child, because a dead mount never answers."""
    try:
        return not Child(lambda: os.path.isdir(directory), DIRECTORY_SECONDS).result(bool)
    except NoAnswer:  # the checks that need it will report that, while the others still run
        return False

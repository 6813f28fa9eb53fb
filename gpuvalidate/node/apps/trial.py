"""Start the application's Python in a probe, and have one framework compute on each device."""

import collections
import contextlib
import functools
import os
import pwd
import signal
import subprocess
import tempfile
from importlib import resources
from typing import Any, NamedTuple

import msgspec

from gpuvalidate.node.access.child import Child, NoAnswer, describe_exit_code, die_with_parent
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.apps.interpreters import Environment, environment_at
from gpuvalidate.node.apps.model import Request, Trial, Trials
from gpuvalidate.node.apps.ownership import code_of, first_changeable
from gpuvalidate.node.apps.places import Place, named_place
from gpuvalidate.node.apps.reading import libraries_loaded_by
from gpuvalidate.node.apps.trial_program import BUSY, MARK
from gpuvalidate.node.logs.secrets import scrubbed
from gpuvalidate.node.probes.probe import Probe, ProbedLibrary
from gpuvalidate.node.probes.scratch_dev import mount_dev_at
from gpuvalidate.node.probes.surveys import SIDE_BY_SIDE
from gpuvalidate.node.system.machine import given_variables

QUOTED_LINES = 6
LONGEST_LINE = 1 << 16
SHARED_MEMORY = "/dev/shm"  # a pod with a read-only root can still write here
FOR_A_SMALL_TRIAL = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "CUDA_MODULE_LOADING": "LAZY",
    "CUPY_CACHE_IN_MEMORY": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "JAX_PLATFORMS": "cuda",  # it then says why that does not start
}


class _Message(msgspec.Struct):
    step: str = ""
    over: bool = False
    wrong: str = ""
    error: str = ""
    busy: bool = False


class _Start(NamedTuple):
    """How to start the interpreter."""

    command: list[str]
    chroot: str  # empty for none
    user: pwd.struct_passwd | None  # None for our own
    variables: dict[str, str]  # beside those of the probe
    driver_libraries: list[str]


class _MayNotRun(Exception):
    pass


def run_trials(node: Root, request: Request, library: ProbedLibrary, module: str, devices: tuple[str, ...]) -> Trials:
    """Return how the framework fared on each device. Call this inside a reader.

    The first device goes alone. If the framework does not even import, or hangs, no more are tried.
    """
    try:
        start = _how_to_start(node, request, library)
    except _MayNotRun as reason:
        return Trials(refusal=str(reason))
    batches = [devices[:1], *(devices[at : at + SIDE_BY_SIDE] for at in range(1, len(devices), SIDE_BY_SIDE))]
    trials: dict[str, Trial] = {}
    with _scratch_directory(start.user) as home:
        ask = functools.partial(_ask, start=start, module=module, home=home)
        for batch in batches:
            probes = {name: Probe(node, library, ask, {"CUDA_VISIBLE_DEVICES": name}) for name in batch}
            trials |= {name: probe.answer(Trial) for name, probe in probes.items()}
            if any(each.failure or (each.error and not each.imported) for each in trials.values()):
                break
    return Trials(by_device=trials)


def _how_to_start(node: Root, request: Request, library: ProbedLibrary) -> _Start:
    place = named_place(node, request)
    if not place.root.trusted or len(place.candidates) != 1:
        raise _MayNotRun("nothing in a container's root is run")
    environment = environment_at(place.root, place.candidates[0], place.variables)
    if not environment or not environment.interpreter:
        raise _MayNotRun(f"{place.candidates[0]} has no interpreter to start")
    chroot = place.root.local("/").rstrip("/")
    if chroot and os.geteuid():
        raise _MayNotRun("starting a Python under --host-root needs root")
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
    return _Start([environment.interpreter, "-B", "-c", program], chroot, user, variables, driver_libraries)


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
    raise _MayNotRun(f"another user can change {changeable}, so root will not run it: run gpuvalidate as that user")


def _scratch_directory(user: pwd.struct_passwd | None) -> "tempfile.TemporaryDirectory[str]":
    """Return a home for the frameworks' caches, so that they leave nothing behind."""
    parent = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None
    try:
        directory = tempfile.TemporaryDirectory(prefix="gpuvalidate-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise Unreadable(f"the frameworks need a temporary directory: {error}") from None
    if user:
        os.chown(directory.name, user.pw_uid, user.pw_gid)
    return directory


def _ask(probe: Probe, start: _Start, module: str, home: str) -> Trial:
    """In the probe: run the program, and follow its messages."""
    probe.calling("the start of Python")
    try:
        process = _launch(probe, start, module, home)
    except OSError as error:
        return Trial(step=probe.current_call, error=[f"{start.command[0]}: {error.strerror}"])
    assert process.stdout
    printed: collections.deque[str] = collections.deque(maxlen=QUOTED_LINES)
    steps = 0
    for line in iter(functools.partial(process.stdout.readline, LONGEST_LINE), ""):
        if not (message := _message_in(line)):
            printed.extend(filter(None, [line.strip()]))
        elif message.over:
            raised = _quoted(message.error.splitlines())[:QUOTED_LINES]
            return Trial(probe.current_call, raised, message.wrong, message.busy, steps > 1, _quoted(list(printed)))
        else:
            steps += 1
            probe.calling(message.step[:100])
    status = process.wait()
    if status == -signal.SIGKILL:
        raise Unreadable(f"{module} was killed in {probe.current_call}, most likely for lack of the host's memory")
    is_busy = any(map(BUSY.search, printed))  # XLA aborts where it has no memory
    ending = f"Python ended without an answer: {describe_exit_code(status)}"
    return Trial(probe.current_call, [ending, *_quoted(list(printed))], busy=is_busy, imported=steps > 1)


def _launch(probe: Probe, start: _Start, module: str, home: str) -> "subprocess.Popen[str]":
    if start.chroot and probe.has_scratch_dev:
        mount_dev_at(f"{start.chroot}/dev")

    def enter() -> None:
        if start.chroot:
            os.chroot(start.chroot)
        os.chdir(home if os.path.isdir(home) else "/")
        die_with_parent()

    identity: dict[str, Any] = {}
    if user := start.user:
        identity = {"user": user.pw_uid, "group": user.pw_gid}
        identity["extra_groups"] = os.getgrouplist(user.pw_name, user.pw_gid)
    return subprocess.Popen(
        [*start.command, module, *start.driver_libraries],
        env=given_variables() | start.variables | FOR_A_SMALL_TRIAL | {"HOME": home, "TMPDIR": home},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        preexec_fn=enter,
        umask=0o077,
        **identity,
    )


def _message_in(line: str) -> _Message | None:
    if line.startswith(MARK):
        with contextlib.suppress(msgspec.MsgspecError):
            return msgspec.json.decode(line.removeprefix(MARK), type=_Message)
    return None


def _quoted(lines: list[str]) -> list[str]:
    return [scrubbed(line) for line in lines if line.strip(" =-")]

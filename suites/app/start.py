"""A process was started with what its frameworks need: shared memory, and variables that name what is there."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuvalidate import Caution, Code, Examined, Fault, Findings, NotApplicable, Root, Settings, check
from gpuvalidate.node.apps.model import Application
from gpuvalidate.node.driver.containers import loader_variable, other_containers
from gpuvalidate.node.linking.loader import Loader
from gpuvalidate.node.linking.search import entries
from gpuvalidate.node.network.device_files import DEVICE_DIRECTORY
from gpuvalidate.node.network.job_limits import has_loaded_nccl, interface_names
from gpuvalidate.node.system.machine import version_key
from gpuvalidate.node.system.processes import process_variable
from gpuvalidate.text import some_of

from ..network.containers import judge_shared_memory
from ..network.fixtures import Container

PATHS = {
    "CUDA_HOME": "extensions and kernels cannot be compiled",
    "CUDA_PATH": "extensions and kernels cannot be compiled",
    "CUDA_MPS_PIPE_DIRECTORY": "CUDA does not reach the MPS server",
    "NCCL_TOPO_FILE": "NCCL guesses the topology",
    "TRITON_PTXAS_PATH": "Triton does not get that assembler",
}
UNREACHABLE = Code(
    "app.variable-unreachable",
    "A variable of the process names a network interface, an adapter or a file that the process does not have.",
    action="recreate-container",
    rule="NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME fail if the process has several GPUs or a WORLD_SIZE above 1."
    f" Otherwise they warn, as do NCCL_IB_HCA, LD_PRELOAD, {', '.join(PATHS)}.",
    kind="application",
)
WHERE_IT_IS_SET = "in the image, the pod's spec or the script that sets it"


class Process(NamedTuple):
    node: Root
    container: Container
    has_nccl: bool

    @property
    def id(self) -> str:
        return str(self.container.process)

    @property
    def name(self) -> str:
        if self.id == "self":
            return "programs that start here"
        return f"process {self.id}"

    @property
    def has_peers(self) -> bool:
        """Whether it works with several GPUs of this node: by itself, or as one of a launcher's ranks."""
        if len(self.container.root.names("/dev", "nvidia[0-9]*")) < 2:
            return False
        visible = self.variable("CUDA_VISIBLE_DEVICES")
        return not visible or "," in visible.strip(",") or self.number("LOCAL_WORLD_SIZE") > 1

    def number(self, name: str) -> int:
        return (*version_key(self.variable(name)), 0)[0]

    def variable(self, name: str) -> str:
        if self.id == "self":
            return loader_variable(self.node, name)
        return process_variable(self.node, int(self.id), name) or ""


def _processes(node: Root, settings: Settings, applications: list[Application]) -> list[Process]:
    """Return each --pid, and ourselves if an application's programs start as we did."""
    with_nccl = {app.process for app in applications if app.has_nccl}
    containers = [Container(each.root, str(each.pid)) for each in other_containers(node, settings) if each.pid]
    if any(app.process == "self" and (app.packages or app.has_nccl) for app in applications):
        containers.append(Container(node, "self"))
    if not containers:
        raise NotApplicable("no process of an application")
    return [Process(node, each, each.process in with_nccl) for each in containers]


@check(required=False, reads=["pid"])
def shared_memory(node: Root, settings: Settings, applications: list[Application]) -> Findings:
    """A process with NCCL and several GPUs has 1 GB of /dev/shm, through which GPUs without peer access talk.

    An init container has its own mounts, so give it the application's /dev/shm.
    """
    for process in _processes(node, settings, applications):
        uses_shared_memory = process.has_peers and process.variable("NCCL_SHM_DISABLE") != "1"
        if uses_shared_memory and (process.has_nccl or has_loaded_nccl(node, process.id)):
            yield from judge_shared_memory(node, process.container)


@check(required=False, reads=["pid"])
def variables(node: Root, settings: Settings, applications: list[Application]) -> Findings:
    """The interfaces, adapters and files that the process's variables name are there."""
    for process in _processes(node, settings, applications):
        yield from _missing_files(process)
        yield from _missing_adapters(process)
        yield from _missing_interfaces(process)
        yield Examined(process.container.subject)


def _unreachable(kind: type[Fault], process: Process, name: str, what: str, evidence: list[str], fix: str) -> Fault:
    return kind(
        f"{name} names {what} that {process.name} cannot reach",
        evidence=[f"{name}={process.variable(name)}", *evidence],
        fix=fix,
        code=UNREACHABLE,
        subject=process.container.subject,
    )


def _missing_files(process: Process) -> Iterator[Fault]:
    root = process.container.root
    for name, effect in PATHS.items():
        path = process.variable(name)
        if path.startswith("/") and not root.stat(path):
            fix = f"Put it into the image or mount it, or correct {name} {WHERE_IT_IS_SET}"
            yield _unreachable(Caution, process, name, "a path", [f"{root.show(path)} is missing, so {effect}"], fix)
    loader = Loader(root, process.variable("LD_LIBRARY_PATH"))
    preloads = [name for name in entries(process.variable("LD_PRELOAD"), r"[^\s:]+") if not name.startswith(".")]
    if absent := [name for name in preloads if loader.system and not loader.find(name)]:
        fix = f"Put it into the image, or correct LD_PRELOAD {WHERE_IT_IS_SET}"
        yield _unreachable(Caution, process, "LD_PRELOAD", "a library", [f"the loader finds no {absent[0]}"], fix)


def _missing_adapters(process: Process) -> Iterator[Fault]:
    wanted = process.variable("NCCL_IB_HCA")
    if not wanted or wanted.startswith("^") or process.variable("NCCL_IB_DISABLE") == "1":
        return
    adapters = process.node.names("/sys/class/infiniband")
    if not process.container.root.names(DEVICE_DIRECTORY, "uverbs*"):
        has, fix = f"it has no adapter in {DEVICE_DIRECTORY}", "Give it the pod's RDMA resource, or unset NCCL_IB_HCA"
    elif adapters and not _nccl_selects(wanted, adapters):
        has, fix = f"the adapters are {some_of(adapters)}", "Correct NCCL_IB_HCA"
    else:
        return
    evidence = [has, "NCCL then falls back on TCP, which is far slower"]
    yield _unreachable(Caution, process, "NCCL_IB_HCA", "adapters", evidence, f"{fix} {WHERE_IT_IS_SET}")


def _missing_interfaces(process: Process) -> Iterator[Fault]:
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        wanted = process.variable(name)
        if len(wanted) < 2:  # both ignore it then
            continue
        interfaces = interface_names(process.node, process.id)
        if name.startswith("NCCL") and _nccl_selects(wanted, interfaces):
            continue
        if name.startswith("GLOO") and set(interfaces).issuperset(filter(None, wanted.split(","))):
            continue
        kind = Fault if process.has_peers or process.number("WORLD_SIZE") > 1 else Caution
        fix = f"Name one of its own interfaces in {name}, or unset that, {WHERE_IT_IS_SET}"
        yield _unreachable(kind, process, name, "interfaces", [f"its interfaces are {some_of(interfaces)}"], fix)
        return


def _nccl_selects(wanted: str, names: list[str]) -> bool:
    """Whether a list as NCCL reads it leaves any of the names: prefixes, or whole names after `=`; `^` excludes."""
    excludes = wanted.startswith("^")
    is_exact = wanted.removeprefix("^").startswith("=")
    words = [word.partition(":")[0] for word in wanted.lstrip("^=").split(",") if word]
    if not words:
        return True
    if is_exact:
        return any((name in words) != excludes for name in names)
    return any(name.startswith(tuple(words)) != excludes for name in names)

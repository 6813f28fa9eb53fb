"""Fixtures for the node's RDMA adapters, and for the containers that were given some."""

from typing import NamedTuple

from gpuvalidate import Gpu, NotApplicable, Root, Settings
from gpuvalidate.arguments import IfKnown, Lazy, fixture
from gpuvalidate.node.driver.containers import other_containers
from gpuvalidate.node.kernel.generations import generation_of
from gpuvalidate.node.kernel.pci import known_pci_gpus
from gpuvalidate.node.network.adapters import Adapter, rdma_adapters
from gpuvalidate.node.network.device_files import DEVICE_DIRECTORY, rdma_device_files
from gpuvalidate.node.network.roles import adapters_in_use, job_adapters
from gpuvalidate.node.probes.nvml import Nvml

from ..health.answers import require_asked

NO_ADAPTER = "no RDMA adapter on this node"
FIRST_WITH_A_FABRIC = (9, 0)  # Hopper


class Container(NamedTuple):
    root: Root
    process: str | None  # `self` or a pid; a --container-root has none

    @property
    def subject(self) -> str:
        if self.root.name:
            return f"root {self.root.name}"
        return "node"

    @property
    def place(self) -> str:
        if self.root.name:
            return f"in {self.root.name}"
        return "in this container"


@fixture()
def rdma_for_jobs(node: Root) -> list[Adapter]:
    """The adapters that are there for GPU jobs."""
    if not rdma_adapters(node):
        raise NotApplicable(NO_ADAPTER)
    if found := job_adapters(node):
        return found
    raise NotApplicable("no RDMA adapter of this node is for GPU jobs")


@fixture()
def rdma_in_use(node: Root, rdma_for_jobs: list[Adapter]) -> list[Adapter]:
    """Those of them that are connected to a fabric."""
    if found := adapters_in_use(node):
        return found
    raise NotApplicable("no adapter is connected to an RDMA fabric")


@fixture(reads=["container-root", "pid"])
def rdma_containers(node: Root, settings: Settings) -> list[Container]:
    """The containers that were given adapters: our own, and those of --container-root and --pid."""
    if given := [container for container in _containers(node, settings) if _was_given_adapters(node, container)]:
        return given
    raise NotApplicable("no container that was given an RDMA adapter")


def _containers(node: Root, settings: Settings) -> list[Container]:
    processes = [None] * len(settings.container_root) + [str(pid) for pid in settings.pid]
    roots = [libraries.root for libraries in other_containers(node, settings)]
    containers = [Container(root, process) for root, process in zip(roots, processes, strict=True)]
    if settings.scope == "container":
        containers.insert(0, Container(node, "self"))
    return containers


def _was_given_adapters(node: Root, container: Container) -> bool:
    """Whether the container has files of RDMA adapters.

    A privileged container has rdma_cm even on a node without adapters.
    """
    names = container.root.names(DEVICE_DIRECTORY)
    if any(name.startswith("uverbs") for name in names):
        return True
    return bool(names and rdma_device_files(node))


@fixture()
def nvml_domain_gpus(node: Root, nvml: Lazy[IfKnown[Nvml]]) -> list[Gpu]:
    """The GPUs that have joined an NVLink domain. NVML is asked only where the GPUs are new enough to have one."""
    generations = [generation_of(gpu.device_id) for gpu in known_pci_gpus(node)]
    if generations and all(each and each.capability < FIRST_WITH_A_FABRIC for each in generations):
        return []
    if not (survey := nvml()):
        raise NotApplicable("NVML does not tell whether NVLink spans nodes")
    members = [gpu for gpu in survey.working if gpu.fabric_cluster and not gpu.fabric_status]
    if not members:
        require_asked(survey.working, "NVLink domain", "fabric_cluster")
    return members

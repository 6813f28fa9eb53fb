"""A container that was given adapters can open them, and has room in /dev/shm."""

from gpuvalidate import Caution, Code, Examined, Fault, Findings, Root, Unreadable, check
from gpuvalidate.node.kernel.devices import cgroup_refuses, may_use
from gpuvalidate.node.network.device_files import CLASSES, DEVICE_DIRECTORY, DeviceFile, flaw_of, rdma_device_files
from gpuvalidate.node.network.job_limits import shared_memory_size

from .fixtures import Container
from .memlock import size_in_words

ENOUGH_SHM = 10**9

DEVICE_FILES = Code(
    "network.container-devices",
    "A container was given an adapter, but its uverbs file is missing, stale or forbidden. NCCL then stops with"
    " 'unhandled system error'.",
    action="recreate-container",
    rule="It fails if no usable file is left, and warns otherwise. It also only warns if the files are merely"
    " mounted, so that the device cgroup refuses them all: a container that mounts /dev may have no use for them.",
)
SMALL_SHM = Code(
    "network.small-shm",
    f"A container has less than {ENOUGH_SHM // 10**9} GB in /dev/shm, which NCCL may run out of.",
    action="recreate-container",
    rule="It warns if the container was given adapters. app.shared-memory also raises it, for NCCL on several GPUs.",
    kind="application",
)


@check(required=False, reads=["container-root", "pid"])
def container_devices(node: Root, rdma_containers: list[Container]) -> Findings:
    """Each adapter that a container was given has a usable uverbs file there."""
    registered = rdma_device_files(node)
    if not registered:
        raise Unreadable(f"{CLASSES['uverbs']} is empty, so the device files cannot be compared with the kernel's")
    for container in rdma_containers:
        yield Examined(container.subject)
        yield from _judge_files(container, registered)


def _judge_files(container: Container, registered: list[DeviceFile]) -> Findings:
    """Yield a finding if the container cannot use an adapter that it was given."""
    present = container.root.names(DEVICE_DIRECTORY)
    # /sys lists all of the node's adapters, so only a device file shows that one was given.
    given = {file.adapter for file in registered if file.name in present}
    needed = [file for file in registered if file.kind == "uverbs" and file.adapter in given]
    if not needed:
        listing = f"{container.root.show(DEVICE_DIRECTORY)} has {', '.join(present[:8])}, and no adapter's uverbs"
        yield _unusable(container, [listing], none_left=True)
    elif flaws := [f"{flaw} ({file.adapter})" for file in needed if (flaw := _flaw(container, file))]:
        yield _unusable(container, flaws, none_left=len(flaws) == len(needed))
    elif container.process == "self" and _are_only_mounted(container.root, needed):
        yield _only_mounted(container)


def _are_only_mounted(root: Root, files: list[DeviceFile]) -> bool:
    """Where the GPUs are refused too, the driver validator has the cause."""
    return all(cgroup_refuses(root, file.path) for file in files) and not cgroup_refuses(root, "/dev/nvidiactl")


def _only_mounted(container: Container) -> Caution:
    """Return the finding for device files that the container sees but may not open.

    Only a warning, since a container that mounts all of /dev may have no use for them.
    """
    return Caution(
        "This container sees the RDMA device files, but may not open them",
        evidence=[f"its device cgroup refuses each uverbs file in {DEVICE_DIRECTORY}", "a mount does not grant access"],
        fix="If it needs RDMA, recreate the container with --device /dev/infiniband, or with its pod's RDMA resource",
        code=DEVICE_FILES,
        subject=container.subject,
    )


def _flaw(container: Container, file: DeviceFile) -> str | None:
    if flaw := flaw_of(container.root, file):
        return flaw
    if container.process == "self" and not may_use(container.root, file.path):
        return f"this user may not read and write {file.path}"
    return None


def _unusable(container: Container, flaws: list[str], none_left: bool) -> Fault:
    """Return the finding for these flaws of device files: a fault if no usable file is left, else a warning."""
    kind: type[Fault] = Caution
    if none_left:
        kind = Fault
    return kind(
        f"RDMA device files {container.place} are missing or unusable",
        evidence=flaws,
        fix="Recreate the container with --device /dev/infiniband, or with the RDMA resource of its pod."
        " On the node, the uverbs files need mode 666",
        code=DEVICE_FILES,
        subject=container.subject,
    )


@check(required=False)
def container_shm(node: Root, rdma_containers: list[Container]) -> Findings:
    """A container that was given adapters has the 1 GB of /dev/shm that NCCL advises."""
    for container in rdma_containers:
        if container.process:
            yield from judge_shared_memory(node, container)


def judge_shared_memory(node: Root, container: Container) -> Findings:
    """Warn if the /dev/shm of the container's process is too small for NCCL."""
    assert container.process
    size = shared_memory_size(node, container.process)
    yield Examined(container.subject)
    if size and size < ENOUGH_SHM:
        yield Caution(
            f"/dev/shm {container.place} holds only {size_in_words(size)}",
            evidence=[f"its mount has size={size >> 10}k", "NCCL may stop with 'failed to extend /dev/shm/nccl-'"],
            fix="Recreate the container with --shm-size=1g, or in a pod mount an emptyDir of medium Memory there",
            code=SMALL_SHM,
            subject=container.subject,
        )

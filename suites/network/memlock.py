"""Jobs may lock the memory that RDMA needs."""

import shlex

from gpuvalidate import Caution, Code, Examined, Fault, Findings, NotApplicable, Root, check
from gpuvalidate.node.network.adapters import Adapter
from gpuvalidate.node.network.job_limits import may_lock_any_amount, memlock_limit
from gpuvalidate.node.network.launchers import Launcher, launchers, service_of
from gpuvalidate.node.system.machine import known_distribution

from .fixtures import Container

ENOUGH = 1 << 30
NO_RDMA_AT_ALL = 64 << 10  # the kernel's default before Linux 5.16
SYMPTOM = "NCCL then fails in ibv_reg_mr or ibv_create_qp, with 'unhandled system error'"

INHERITED = Code(
    "network.memlock",
    "The container engine or slurmd hands its jobs a limit on locked memory that is too small for RDMA.",
    action="reconfigure",
    rule=f"It warns under {ENOUGH >> 30} GiB. An engine whose config sets a limit for containers is not judged, and"
    " nor are login sessions. If all your RDMA pods have IPC_LOCK, the limit does not matter: use --skip"
    " network.memlock.",
)
IN_A_CONTAINER = Code(
    "network.container-memlock",
    "A container that was given adapters may lock too little memory. NCCL then stops with 'unhandled system error'.",
    action="recreate-container",
    rule=f"It warns under {ENOUGH >> 30} GiB, and fails at {NO_RDMA_AT_ALL >> 10} KiB or less. IPC_LOCK lifts the"
    " limit.",
)


def size_in_words(size: int) -> str:
    if size < 1 << 20:
        return f"{size >> 10} KiB"
    return f"{size >> 20} MiB"


@check(scope="node", required=False)
def memlock(node: Root, rdma_in_use: list[Adapter]) -> Findings:
    """The container engine and slurmd let their jobs lock memory."""
    found = launchers(node)
    if not found:
        raise NotApplicable("no container engine or slurmd hands its own limit to jobs")
    yield Examined()
    for launcher in found:
        if launcher.memlock < ENOUGH:
            yield Caution(
                f"Jobs inherit a memlock limit of {size_in_words(launcher.memlock)} from {launcher.name}",
                evidence=[
                    f"/proc/{launcher.pid}/limits: Max locked memory {launcher.memlock}",
                    f"unless a job has IPC_LOCK or a limit of its own, {SYMPTOM}",
                ],
                fix=_raise_the_limit(node, launcher),
                code=INHERITED,
            )


def _raise_the_limit(node: Root, launcher: Launcher) -> str:
    """Return the fix that lifts the memlock limit of this daemon, whose containers or jobs inherit it."""
    service = service_of(node, launcher.pid)
    if not service or known_distribution(node).family == "image":
        return f"Start {launcher.name} with an unlimited memlock limit, or give RDMA containers the IPC_LOCK capability"
    directory = shlex.quote(f"/etc/systemd/system/{service}.d")
    return (
        f"mkdir -p {directory} && printf '[Service]\\nLimitMEMLOCK=infinity\\n' > {directory}/memlock.conf"
        f" && systemctl daemon-reload; then drain the node and run: systemctl restart {shlex.quote(service)}"
    )


@check(required=False)
def container_memlock(node: Root, rdma_containers: list[Container]) -> Findings:
    """A container that was given adapters may lock memory."""
    for container in rdma_containers:
        if not container.process:
            continue
        if not may_lock_any_amount(node, container.process):
            limit = memlock_limit(node, container.process).soft
            if limit < ENOUGH:
                yield _too_little(container, limit)
        yield Examined(container.subject)


def _too_little(container: Container, limit: int) -> Fault:
    """Return the finding for a container's low memlock limit in bytes: a fault if RDMA cannot work at all."""
    kind: type[Fault] = Caution
    if limit <= NO_RDMA_AT_ALL:
        kind = Fault
    return kind(
        f"The memlock limit {container.place} is {size_in_words(limit)}, too little for RDMA",
        evidence=[f"/proc/{container.process}/limits: Max locked memory {limit}, and no IPC_LOCK lifts it", SYMPTOM],
        fix="Recreate the container with --ulimit memlock=-1, or in a pod add IPC_LOCK to securityContext.capabilities",
        code=IN_A_CONTAINER,
        subject=container.subject,
    )

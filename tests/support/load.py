"""Run the load test on a simulated node, whose GPUs have 1 MiB of memory and two SMs."""

import re

from tests.support import elf
from tests.support.command import validate

# However short the duration, one round runs. So no test depends on how fast this machine is.
ONE_ROUND = ("--load-test", "0.01s")
ONLY_LOAD = (*ONE_ROUND, "--only", "load")


def load_test(node, *args):
    return validate(node, *ONLY_LOAD, *args)


def assert_undecided(outcome, check, reason):
    assert (outcome.status, outcome.codes) == (3, []), outcome
    assert re.search(reason, outcome.check(check)["reason"]), outcome


def measured(outcome, name):
    """The values of this name, by subject."""
    return {each["subject"]: each["value"] for each in outcome.report["measurements"] if each["name"] == name}


def install_nccl(node, path=None, **behaviour):
    """Install a stand-in for libnccl, by default where the node's loader finds it. standins/nccl.c has the keys."""
    source = elf.source_of("nccl.c")
    assert all(key in source + elf.source_of("behaviour.h") for key in behaviour)
    library = elf.library("libnccl.so.2", source)
    node.write(path or f"{node.libs}/libnccl.so.2", elf.behaving(library, behaviour), 0o755)
    node.ldconfig()


def add_rdma_adapter(node, state="4: ACTIVE"):
    node.write("/sys/class/infiniband/mlx5_0/ports/1/state", f"{state}\n")
    node.mknod("/dev/infiniband/uverbs0", 231, 192)


def once_loaded(node, before, after):
    """A value for the NVML stand-in of one GPU, which changes at the first arithmetic. It reinstalls libcuda."""
    marker = node.root.parent / "loaded"
    node.cuda(load_marker=marker)
    return f"{before} then {after} {marker}"


def log_under_load(node, message):
    """Have the first GPU's first arithmetic put this in the kernel log."""
    node.cuda(kernel_log={0: node / "/dev/kmsg"}, load_message=message)

"""A /dev of the probe's own. As root, the driver's libraries create and rewrite device files: let it be copies."""

import os
import stat
from collections.abc import Mapping

from gpuvalidate.node.access.child import libc
from gpuvalidate.node.access.root import Entry

CLONE_NEWNS, MS_REC, MS_PRIVATE, MS_BIND, MNT_DETACH = 0x20000, 0x4000, 0x40000, 0x1000, 2
BASICS = {"/dev/null": (1, 3), "/dev/zero": (1, 5), "/dev/random": (1, 8), "/dev/urandom": (1, 9)}


def enter_scratch_dev(files: Mapping[str, Entry]) -> bool:
    """Give this process a private /dev that holds these device files. False where that is not permitted."""
    # Until the mounts are private, a new one would spread to the node.
    if libc.unshare(CLONE_NEWNS) or libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None):
        return False
    shared_memory = libc.open(b"/dev/shm", os.O_PATH)
    if libc.mount(b"tmpfs", b"/dev", b"tmpfs", 0, b"mode=755"):
        return False
    os.umask(0)
    try:
        for directory in ("/dev/char", "/dev/shm"):
            os.mkdir(directory, 0o755)
        for path, numbers in BASICS.items():
            os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(*numbers))
        for path, entry in files.items():
            if entry.device:
                os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
                os.mknod(path, stat.S_IFCHR | entry.mode, os.makedev(*entry.device))
        os.close(os.open("/dev/null", os.O_RDWR))  # a security policy may forbid devices on this mount
    except OSError:
        libc.umount2(b"/dev", MNT_DETACH)
        return False
    # CUDA talks to an MPS server through this directory.
    libc.mount(b"/proc/self/fd/%d" % shared_memory, b"/dev/shm", None, MS_BIND, None)
    return True


def mount_dev_at(directory: str) -> None:
    """After `enter_scratch_dev`: show the private /dev there too, for a program that is started in a chroot."""
    libc.mount(b"/dev", os.fsencode(directory), None, MS_BIND | MS_REC, None)

"""The driver's device files, and the numbers that the kernel gave them."""

import ctypes
import errno
import os
import re

from gpuvalidate.node.access.child import libc
from gpuvalidate.node.access.facts import Malformed, fact
from gpuvalidate.node.access.root import Entry, Root
from gpuvalidate.node.driver.layout import Driver


@fact
def device_majors(root: Root) -> dict[str, int]:
    """The driver's character majors by name. The old name nvidia-frontend is given as nvidia."""
    text = root.text("/proc/devices") or ""
    if not text.startswith("Character devices:"):
        raise Malformed("/proc/devices:1: no list of character devices")
    rows = re.findall(r"^ *(\d{1,4}) (nvidia\S*)$", text.partition("Block devices:")[0], re.MULTILINE)
    return {name.removesuffix("-frontend"): int(major) for major, name in rows}


def device_root(node: Root, driver: Driver | None) -> Root:
    """The root whose /dev holds the device files: a driver container that has a /dev, or else the node."""
    if driver and driver.root is not node and driver.root.stat("/dev"):
        return driver.root
    return node


def device_files(root: Root) -> dict[str, Entry]:
    """Whatever stands under the driver's names in this root's /dev, by path."""
    paths = [*root.glob("/dev/nvidia*"), *root.glob("/dev/nvidia-caps/nvidia-cap*")]
    folders = ("/dev/nvidia-caps", "/dev/nvidia-caps-imex-channels")
    return {path: entry for path in paths if path not in folders and (entry := root.stat(path))}


@fact
def may_use(root: Root, path: str) -> bool:
    """Whether the file's permissions let this process read and write it. A device cgroup gives EPERM instead."""
    return _access_error(root, path) != errno.EACCES


@fact
def cgroup_refuses(root: Root, path: str) -> bool:
    """Whether this process's device cgroup keeps it from the device. The file is not opened."""
    return _access_error(root, path) == errno.EPERM


def _access_error(root: Root, path: str) -> int:
    if libc.access(os.fsencode(root.local(path)), os.R_OK | os.W_OK) == 0:
        return 0
    return ctypes.get_errno()


def nvidia_modprobe(root: Root) -> Entry | None:
    """The helper through which the libraries load modules and make device files. Others than root need it setuid."""
    entries = (root.stat(f"{folder}/nvidia-modprobe") for folder in ("/usr/bin", "/run/wrappers/bin"))
    return next((entry for entry in entries if entry and entry.kind == "file" and entry.mode & 0o111), None)


def is_setuid(program: Entry | None) -> bool:
    return bool(program and program.mode & 0o4000)

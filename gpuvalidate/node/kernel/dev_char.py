"""The /dev/char/MAJOR:MINOR links by which systemd finds a device. udev makes none for NVIDIA's."""

import os
import re
from collections.abc import Iterator, Mapping

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.programs import banner, which
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.devices import device_files, device_majors
from gpuvalidate.node.system.machine import variable

FOLDER = "/dev/char"
SWITCH = "DISABLE_DEV_CHAR_SYMLINK_CREATION"
LINKED = re.compile(r"/dev/nvidia(\d+|ctl|-modeset|-uvm|-uvm-tools|-caps/nvidia-cap\d+)")
Numbers = tuple[int, int]


def switched_off(node: Root) -> bool:
    """Whether the GPU Operator's variable that turns the links off is set."""
    return (variable(node, SWITCH) or "").strip().lower() in ("1", "t", "true")


def link_path(numbers: Numbers) -> str:
    """Return a path such as /dev/char/195:0."""
    return f"{FOLDER}/{numbers[0]}:{numbers[1]}"


def linkable_devices(node: Root, devices: Root) -> dict[Numbers, str]:
    """The device files in `devices`, as the node sees them. One left from an earlier load is not the driver's."""
    majors = device_majors(node).values()
    return {
        entry.device: devices.show(path)
        for path, entry in device_files(devices).items()
        if entry.device and entry.device[0] in majors and LINKED.fullmatch(path)
    }


def is_linked(node: Root, numbers: Numbers) -> bool:
    """Whether the link for these numbers leads to a device that has them."""
    try:
        entry = node.stat(link_path(numbers))
    except Unreadable:
        if node.link(link_path(numbers)):  # it leads in a circle
            return False
        raise
    return bool(entry and entry.device == numbers)


def make_links(node: Root, targets: Mapping[Numbers, str]) -> Iterator[str]:
    """Make or correct each link, and yield a line for each change. A target need not exist yet. Raises OSError."""
    folder = node.local(FOLDER)
    for numbers, target in targets.items():
        path = link_path(numbers)
        if is_linked(node, numbers) or node.link(path) == target:
            continue
        os.makedirs(folder, exist_ok=True)
        # By rename, so that a second run beside ours, or systemd, never meets a gap.
        scratch = f"{folder}/.gpuvalidate-{os.urandom(6).hex()}"
        os.symlink(target, scratch)
        try:
            os.replace(scratch, f"{folder}/{os.path.basename(path)}")
        except OSError:
            os.unlink(scratch)
            raise
        yield f"Linked {path} -> {target}"


def systemd_version(node: Root) -> int:
    """The version of the node's systemd. Raises Unreadable where nothing tells it."""
    for folder in ("/usr/lib/systemd", "/usr/lib64/systemd", "/usr/lib/*-linux-gnu/systemd"):
        for path in node.glob(f"{folder}/libsystemd-shared-*.so"):
            if named := re.search(r"shared-(\d{3})", path):
                return int(named[1])
    program = which(node, "systemctl")
    if program and (said := re.match(r"systemd (\d{1,9})", banner(node, program))):
        return int(said[1])
    raise Unreadable("neither systemctl nor a library's name gives systemd's version")


def runc_version(node: Root, program: str) -> str | None:
    """The version of this runc, or None for another runtime, such as crun. Raises Unreadable if it does not say."""
    text = banner(node, program)
    if said := re.match(r"runc version v?(\d+\.\d+\.\d+)", text):
        return said[1]
    if re.match(r"(?!runc\b)\S+ +(version|:)", text):
        return None
    raise Unreadable(f"{program} --version gives no version")

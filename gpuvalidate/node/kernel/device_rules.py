"""The config lines that set the permissions of the driver's device files, again at each boot."""

import re

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.module_rules import config_files

UDEV_MODE = re.compile(r'\bMODE\s*:?=\s*"([0-7]{3,4})"|\b(?:mknod -m|chmod) ([0-7]{3,4})\b')
MODULE_MODE = re.compile(r"\bNVreg_DeviceFileMode=(0[0-7]{1,4}|[1-9][0-9]{0,3})\b")
OPEN_TO_ALL = 0o006


@if_known(otherwise=[])
@fact
def restricting_udev_rules(root: Root) -> list[str]:
    """Each udev rule that keeps other users from NVIDIA's device files, as "FILE:LINE: mode 0660"."""
    rules = []
    for where, line in _lines(root, "udev/rules.d", "*.rules"):
        found = UDEV_MODE.search(line)
        if found and re.search(r'KERNEL\s*==\s*"nvidia|/dev/nvidia', line):
            mode = int(found[1] or found[2], 8)
            if mode & OPEN_TO_ALL != OPEN_TO_ALL:
                rules.append(f"{where}: mode {mode:04o}")
    return rules


@if_known(otherwise=[])
@fact
def device_mode_options(root: Root) -> list[str]:
    """Each modprobe option that sets the device files' mode, as "FILE:LINE: NVreg_DeviceFileMode=0660"."""
    options = []
    for where, line in _lines(root, "modprobe.d", "*.conf"):
        if found := MODULE_MODE.search(line):
            options.append(f"{where}: {found[0]}")
    return options


def _lines(root: Root, folder: str, pattern: str) -> list[tuple[str, str]]:
    """Each line that is no comment, with its FILE:LINE, from the files in effect."""
    lines = []
    for path in config_files(root, folder, pattern):
        for number, line in enumerate((root.text(path) or "").splitlines(), 1):
            if not line.lstrip().startswith("#"):
                lines.append((f"{path}:{number}", line))
    return lines

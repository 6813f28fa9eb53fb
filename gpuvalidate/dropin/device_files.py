"""Make the device files and the /dev/char links, which the operator's other pods expect from the driver step.

With the operator's own validator, running nvidia-smi as root makes most of the files as a side effect.
"""

import os
import re
import stat
from collections.abc import Iterator

from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.dev_char import linkable_devices, make_links
from gpuvalidate.node.kernel.devices import device_majors
from gpuvalidate.node.kernel.loaded import device_parameters, driver_gpus
from gpuvalidate.text import counted

# A file's name -> its major's name in /proc/devices, and its minor.
CONTROL_FILES = {
    "nvidiactl": ("nvidia", 255),
    "nvidia-modeset": ("nvidia", 254),
    "nvidia-uvm": ("nvidia-uvm", 0),
    "nvidia-uvm-tools": ("nvidia-uvm", 1),
}
CAPABILITIES = "/proc/driver/nvidia-caps/mig-minors"


def make_device_files(node: Root, devices: Root) -> Iterator[str]:
    """Make each missing or stale device file in `devices`, as the driver would. Yield a line for each."""
    majors = device_majors(node)
    parameters = device_parameters(node)
    if not parameters.get("ModifyDeviceFiles", 1):
        return
    gpu_files = {f"nvidia{gpu.minor}": ("nvidia", gpu.minor) for gpu in driver_gpus(node) if gpu.minor is not None}
    for name, (module, minor) in (CONTROL_FILES | gpu_files).items():
        if module not in majors:
            continue
        entry = devices.stat(f"/dev/{name}")
        if entry and entry.device in (None, (majors[module], minor)):  # it is right, or no device file at all
            continue
        ownership = {}
        if module == "nvidia":
            ownership = parameters
        _make_device_file(devices.local("/dev"), name, os.makedev(majors[module], minor), ownership)
        yield f"Made {devices.show(f'/dev/{name}')}"


def _make_device_file(directory: str, name: str, number: int, ownership: dict[str, int]) -> None:
    # Under another name first, because the toolkit's pod runs this step at the same time.
    temporary = f"{directory}/.gpuvalidate-{os.urandom(6).hex()}"
    os.mknod(temporary, stat.S_IFCHR, number)
    try:
        os.chown(temporary, ownership.get("DeviceFileUID", 0), ownership.get("DeviceFileGID", 0))
        os.chmod(temporary, ownership.get("DeviceFileMode", 0o666) & 0o777)
        os.replace(temporary, f"{directory}/{name}")
    except OSError:
        os.unlink(temporary)
        raise


def link_devices(node: Root, devices: Root) -> Iterator[str]:
    """Make the /dev/char links. Yield one line if any was made."""
    made = list(make_links(node, _mig_capabilities(node, devices) | linkable_devices(node, devices)))
    if made:
        yield f"Made {counted(len(made), 'link')} in /dev/char"


def _mig_capabilities(node: Root, devices: Root) -> dict[tuple[int, int], str]:
    """Return the numbers and path of each MIG device file, also of those that appear only when a GPU is divided."""
    major = device_majors(node).get("nvidia-caps")
    if not major:
        return {}
    gpus = {str(gpu.minor) for gpu in driver_gpus(node)}
    rows = re.findall(r"^(?:gpu(\d+)/\S+|config|monitor) (\d{1,6})$", node.text(CAPABILITIES) or "", re.MULTILINE)
    paths = {}
    for gpu, minor in rows:
        if not gpu or gpu in gpus:
            paths[major, int(minor)] = devices.show(f"/dev/nvidia-caps/nvidia-cap{minor}")
    return paths

"""The machine and its distribution."""

import os
import re
from typing import Literal, NamedTuple

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.varying import Varying

Platform = Literal["linux", "wsl", "tegra"]

# The packaging family of an os-release ID or ID_LIKE. An "image" has no package manager: its driver is baked in.
FAMILIES = {
    **dict.fromkeys(("cos", "bottlerocket", "talos", "flatcar", "rhcos", "scos", "nixos", "ubuntu-core"), "image"),
    **dict.fromkeys(("rhel", "fedora", "centos", "amzn", "azurelinux", "mariner"), "rhel"),
    **dict.fromkeys(("suse", "opensuse", "sles"), "suse"),
    "ubuntu": "ubuntu",
    "debian": "debian",
    "arch": "arch",
}
# The bundle's entry point moves LD_* and PYTHON* here, since a bad value would crash Python before it could be
# reported. It also sets a variable of just this name.
SET_ASIDE = "GPUVALIDATE_SAVED_"
UNIT_FOLDERS = ("/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system")


class Distribution(NamedTuple):
    id: str
    version: str
    family: str  # a value of FAMILIES, or empty
    variant: str = ""

    @property
    def is_coreos(self) -> bool:
        """Whether it is OpenShift's system or Fedora CoreOS. Their images hold no driver and no toolkit."""
        return self.id in ("rhcos", "scos") or self.variant == "coreos"


@fact
def host_name(root: Root) -> Varying[str]:
    """The node's host name, or our own where the node's cannot be read."""
    # procfs answers with the reader's own host name, which in a pod is the pod's.
    own = os.uname().nodename
    try:
        name = root.value("/proc/sys/kernel/hostname") or own
        if name == own and root.local("/") != "/":
            name = root.value("/etc/hostname") or name
    except Unreadable:
        return own
    return name.splitlines()[0][:253]


@fact
def variable(root: Root, name: str) -> str | None:
    """One variable of our own environment. It is recorded, so never ask for one that may hold a secret."""
    return os.environ.get(name)


def given_variables() -> dict[str, str]:
    """Return our environment as it was before the bundle's entry point changed it. Call this inside a reader."""
    given = dict(os.environ)
    if given.pop(SET_ASIDE, None):
        given = {name: value for name, value in given.items() if not name.startswith("PYTHON")}
    for name in [name for name in given if name.startswith(SET_ASIDE)]:
        given[name.removeprefix(SET_ASIDE)] = given.pop(name)
    return given


def kernel_release(root: Root) -> str:
    """The release of the running kernel, as `uname -r` prints it."""
    release = root.value("/proc/sys/kernel/osrelease")
    if not release:
        raise Unreadable("/proc/sys/kernel/osrelease is missing or empty: is the node's /proc mounted there?")
    return release


known_kernel_release = if_known(otherwise="")(kernel_release)


@fact
def boot_time(root: Root) -> Varying[int]:
    """When the node booted, in seconds since 1970."""
    found = re.search(r"^btime (\d{1,12})$", root.text("/proc/stat") or "", re.MULTILINE)
    if not found:
        raise Unreadable("/proc/stat gives no boot time")
    return int(found[1])


known_boot_time = if_known(otherwise=0)(boot_time)


@fact
def distribution(root: Root) -> Distribution:
    """The distribution that os-release names. An unreadable file gives an unknown one, with empty fields."""
    try:
        text = root.text("/etc/os-release") or root.text("/usr/lib/os-release") or ""
    except Unreadable:
        text = ""
    pairs = re.findall(r"""^[ \t]*(\w+)=["']?([\w .-]*)""", text, re.MULTILINE)
    keys = {key: value.strip().lower() for key, value in pairs}
    names = [keys.get("ID", ""), *keys.get("ID_LIKE", "").split()]
    family = next((FAMILIES[name] for name in names if name in FAMILIES), "")
    variant = keys.get("VARIANT_ID", "")
    if variant == "coreos":  # its ID is fedora or, from OpenShift 4.19 on, rhel
        family = "image"
    return Distribution(names[0], keys.get("VERSION_ID", ""), family, variant)


known_distribution = if_recorded(otherwise=Distribution("", "", ""))(distribution)  # for the wording of fixes


@fact
def is_virtual_machine(root: Root) -> bool:
    """Whether the CPU reports a hypervisor. Only x86 does."""
    with root.open("/proc/cpuinfo") as file:
        return bool(file and re.search(rb"\nflags\s*:.* hypervisor\b", file.read(1 << 14) or b""))
    return False


def platform(root: Root) -> Platform:
    """The kind of machine. A replayed file that does not tell is taken to be of an ordinary one."""
    return recorded_platform(root) or "linux"


@if_recorded(otherwise=None)
def recorded_platform(root: Root) -> Platform:
    """The kind of machine. On WSL2 and Jetson (tegra) the GPU is not on the PCI bus, and has no nvidia module."""
    if root.stat("/dev/dxg"):
        return "wsl"
    if root.stat("/etc/nv_tegra_release") or root.stat("/sys/module/nvgpu"):
        return "tegra"
    return "linux"


def version_key(version: str) -> tuple[int, ...]:
    """The version's numbers, for comparing: 580.65.06 gives (580, 65, 6)."""
    return tuple(int(part) for part in re.findall(r"[0-9]{1,18}", version))


def service_enabled(root: Root, name: str) -> bool | None:
    """Whether systemd starts it at boot. None where there is no such unit."""
    if not any(root.stat(f"{folder}/{name}.service") for folder in UNIT_FOLDERS):
        return None
    return any(
        root.glob(f"{folder}/*.{kind}/{name}.service") for folder in UNIT_FOLDERS for kind in ("wants", "requires")
    )

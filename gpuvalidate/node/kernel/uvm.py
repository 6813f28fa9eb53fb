"""Whether nvidia-uvm will load when the first CUDA program needs it."""

import re
from enum import Enum, auto
from typing import NamedTuple

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.engines.toolkit import PACKAGE_CONFIG
from gpuvalidate.node.kernel.attempts import log_since_installing, since_last_load
from gpuvalidate.node.kernel.devices import is_setuid, nvidia_modprobe
from gpuvalidate.node.kernel.loaded import loaded_module
from gpuvalidate.node.kernel.log import last_match, quote
from gpuvalidate.node.kernel.module_files import from_packages, known_module_on_disk, module_path
from gpuvalidate.node.kernel.module_rules import MODULES_DISABLED, loading_is_off, strongest_rule
from gpuvalidate.node.system.machine import kernel_release
from gpuvalidate.node.system.processes import daemons

# These start a job without privileges and with no_new_privs, under which a setuid program gains none.
UNPRIVILEGED_LAUNCHERS = ("enroot", "apptainer", "singularity", "ch-run")
LOADS_NO_MODULES = re.compile(r"^[ \t]*load-kmods[ \t]*=[ \t]*false\b", re.MULTILINE)
NO_CGROUPS = re.compile(r"^[ \t]*no-cgroups[ \t]*=[ \t]*true\b", re.MULTILINE)


class Reason(Enum):
    """Why nvidia-uvm will not load at first use."""

    LOADING_IS_OFF = auto()
    DRIVER_CONTAINER = auto()
    BLACKLISTED = auto()
    NO_FILE = auto()
    DOES_NOT_FIT = auto()
    NO_HELPER = auto()
    UNPRIVILEGED = auto()


class Obstacle(NamedTuple):
    reason: Reason
    evidence: str


def uvm_obstacle(node: Root, driver: Driver) -> Obstacle | None:
    """Return why the first CUDA program will not load nvidia-uvm, or None if it will."""
    if driver.root.is_nested and driver.loader.system:
        not_loaded = Obstacle(Reason.DRIVER_CONTAINER, f"the driver container at {driver.root.name} has not loaded it")
        return _loading_off(node) or not_loaded
    rule = strongest_rule(node, "nvidia-uvm")
    if rule and rule.absolute:
        return Obstacle(Reason.BLACKLISTED, f"it is blacklisted: {rule.source}")
    return _unfit_file(node, driver) or _loading_off(node) or _no_loader(node)


def _loading_off(node: Root) -> Obstacle | None:
    if loading_is_off(node):
        return Obstacle(Reason.LOADING_IS_OFF, f"{MODULES_DISABLED}: 1")
    return None


def _unfit_file(node: Root, driver: Driver) -> Obstacle | None:
    """Return an obstacle if nvidia-uvm is not on disk, or does not fit the loaded nvidia module."""
    file = None
    if from_packages(node, driver):
        release = kernel_release(node)
        if not module_path(node, release, "nvidia-uvm"):
            return Obstacle(Reason.NO_FILE, f"nvidia-uvm.ko is missing from /lib/modules/{release}")
        file = known_module_on_disk(node, release, "nvidia-uvm")
        loaded = loaded_module(node)
        if file and loaded and file.version not in (None, loaded.version):
            return Obstacle(Reason.DOES_NOT_FIT, f"{file.path} is of driver {file.version}, not {loaded.version}")
    log = since_last_load(log_since_installing(node, file))
    if log_match := last_match(log, "^nvidia.uvm: (Unknown symbol|disagrees|version magic)"):
        return Obstacle(Reason.DOES_NOT_FIT, quote(log_match.string))
    return None


def _no_loader(node: Root) -> Obstacle | None:
    """Return an obstacle if a job without privileges cannot load a module through nvidia-modprobe."""
    if launcher := _known_launcher(node):
        return Obstacle(Reason.UNPRIVILEGED, f"{launcher}: they cannot load a module, even through nvidia-modprobe")
    helper = nvidia_modprobe(node)
    if not helper:
        return Obstacle(Reason.NO_HELPER, "/usr/bin/nvidia-modprobe is not installed")
    if not is_setuid(helper):
        return Obstacle(Reason.NO_HELPER, f"{helper.path} is not setuid root")
    return None


@if_recorded(otherwise=None)
@fact
def unprivileged_launcher(root: Root) -> str | None:
    """Return the evidence that this node starts GPU jobs which cannot load modules."""
    for name in UNPRIVILEGED_LAUNCHERS:
        for path in (f"/usr/bin/{name}", f"/usr/local/bin/{name}"):
            if root.stat(path):
                return f"{path} starts jobs without privileges"
    config = root.text(PACKAGE_CONFIG) or ""
    if LOADS_NO_MODULES.search(config):
        return f"{PACKAGE_CONFIG} starts containers with load-kmods = false"
    # It is set for rootless Docker and Podman. Under a root daemon the hook still loads the module.
    if NO_CGROUPS.search(config) and not _runs_a_root_engine(root):
        return f"{PACKAGE_CONFIG} starts rootless containers, with no-cgroups = true"
    return None


_known_launcher = if_known(otherwise=None)(unprivileged_launcher)


@if_known(otherwise=False)
def _runs_a_root_engine(root: Root) -> bool:
    return bool(daemons(root, "dockerd", "containerd", "crio"))

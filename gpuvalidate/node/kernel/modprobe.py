"""Loading the driver's missing modules."""

from collections.abc import Iterator

from gpuvalidate.api.settings import Settings
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.programs import run, which
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.driver.layout import Driver, find_driver
from gpuvalidate.node.kernel.loaded import loaded_module, module_states
from gpuvalidate.node.kernel.module_files import module_path
from gpuvalidate.node.kernel.pci import pci_gpus
from gpuvalidate.node.kernel.uvm import uvm_obstacle
from gpuvalidate.node.system.machine import kernel_release, platform

MODULES = ("nvidia", "nvidia-uvm", "nvidia-modeset")


def uvm_loads_at_first_use(node: Root, driver: Driver) -> bool:
    """Tell whether the first CUDA program, whoever starts it, will load nvidia-uvm."""
    return uvm_obstacle(node, driver) is None


def load_missing_modules(node: Root, settings: Settings) -> Iterator[str]:
    """Under --load-modules, run modprobe for each module that is not loaded, and yield a line for each."""
    if not settings.load_modules or platform(node) != "linux" or all(gpu.passed_through for gpu in pci_gpus(node)):
        return
    # A loaded module is left alone: modprobe fails on one whose file it cannot find.
    missing = [name for name in MODULES if name.replace("-", "_") not in module_states(node)]
    if not missing:
        return
    root = _root_with_modprobe(node, settings)
    release = kernel_release(node)
    for name in missing:
        if path := module_path(root, release, name):
            yield _modprobe(root, name, path)
        elif name != "nvidia-modeset":  # a headless install may lack it
            raise Unreadable(f"{root.show('/lib/modules/')}{release} holds no {name} module to load")


def installed_driver_on(node: Root, settings: Settings) -> Driver | None:
    """Return the node's driver: of several, the one that fits the loaded module."""
    if loaded := loaded_module(node):
        return find_driver(node, settings.driver_root, loaded.version)
    return find_driver(node, settings.driver_root, None)


def _root_with_modprobe(node: Root, settings: Settings) -> Root:
    """Return the driver's root if it has a modprobe of its own, and otherwise the node."""
    driver = installed_driver_on(node, settings)
    if driver and which(driver.root, "modprobe"):
        return driver.root
    return node


def _modprobe(root: Root, name: str, path: str) -> str:
    """Load the module whose file is at `path`, and return a line that says so."""
    modprobe = which(root, "modprobe")
    if not modprobe:
        raise Unreadable(f"there is no modprobe to load {name} with")
    command = [modprobe]
    if path.startswith("/opt/"):  # Flatcar keeps the modules in a tree of their own
        command += ["-d", path.partition("/lib/modules/")[0]]
    output = run(root, [*command, name])
    if output.status:
        raise Unreadable(f"modprobe {name} ended with status {output.status}: {output.text.strip()[:300]}")
    return f"Ran {root.show(modprobe)} {name}"

"""The /dev/char links that keep a container's GPUs across a systemd reload."""

from collections.abc import Iterator

from gpuvalidate import Root, Settings, Validator
from gpuvalidate.node.driver.layout import find_driver
from gpuvalidate.node.kernel.dev_char import FOLDER, linkable_devices, make_links, switched_off
from gpuvalidate.node.kernel.devices import device_root
from gpuvalidate.node.kernel.loaded import loaded_module


def repair(node: Root, settings: Settings) -> Iterator[str]:
    """Link the device files that exist. Nothing is loaded, and no device file is made."""
    if settings.fix and not switched_off(node) and (module := loaded_module(node)):
        devices = device_root(node, find_driver(node, settings.driver_root, module.version))
        yield from make_links(node, linkable_devices(node, devices))


validator = Validator(suite="gpuvalidate.suites.devchar", scope="node", watches=(FOLDER,), repair=repair)

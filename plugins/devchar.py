"""The /dev/char links that keep a container's GPUs across a systemd reload.

The links that matter are those of the GPUs, nvidiactl, nvidia-uvm and MIG instances. --fix links the device files that
exist, corrects wrong links, and loads no module. /dev is emptied at boot, so run it after each one. Where the host root
is mounted read-only, add --mounts /dev/char=DIR. DISABLE_DEV_CHAR_SYMLINK_CREATION=true switches off both the check and
the repair.

Links protect only the devices that the engine knows of. Those that the legacy hook alone grants can still be lost at a
reload, unless CDI or PASS_DEVICE_SPECS=true is used. That default setup is not reported.
"""

from collections.abc import Iterator

from gpuvalidate import Root, Settings, Validator
from gpuvalidate.node.driver.layout import find_driver
from gpuvalidate.node.kernel.dev_char import FOLDER, linkable_devices, make_links, switched_off
from gpuvalidate.node.kernel.devices import device_root
from gpuvalidate.node.kernel.loaded import loaded_module


def repair(node: Root, settings: Settings) -> Iterator[str]:
    """Link the device files that exist. Nothing is loaded, and no device file is made."""
    if not switched_off(node) and (module := loaded_module(node)):
        devices = device_root(node, find_driver(node, settings.driver_root, module.version))
        yield from make_links(node, linkable_devices(node, devices))


validator = Validator(
    suite="gpuvalidate.suites.devchar",
    scope="node",
    watches=(FOLDER,),
    repair=repair,
    repair_under=["fix"],
    skip_heals=True,
    for_slurm=False,
)

"""CUDA needs a second module, nvidia-uvm."""

import shlex

from gpuvalidate import DEVICES, LIBRARIES, MODULE, Code, Examined, Fault, Findings, NotApplicable, Note, Root, check
from gpuvalidate.advice.packages import DRAIN_AND_REBOOT, RESTART_DRIVER_POD
from gpuvalidate.advice.remedy import Remedy
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import CUDA
from gpuvalidate.node.kernel.devices import nvidia_modprobe
from gpuvalidate.node.kernel.loaded import LoadedModule, module_states
from gpuvalidate.node.kernel.module_files import known_module_on_disk
from gpuvalidate.node.kernel.module_rules import strongest_rule
from gpuvalidate.node.kernel.uvm import UNPRIVILEGED_LAUNCHERS, Reason, uvm_obstacle
from gpuvalidate.node.system.machine import kernel_release

from .boot_rules import lift_blacklist
from .module_fixes import LOAD_BEFORE_IT_IS_OFF, build_module, rebuild_module

LAUNCHERS = ", ".join(UNPRIVILEGED_LAUNCHERS)
NO_UVM = Code(
    "driver.uvm-not-loaded",
    "The nvidia-uvm module is not loaded, and nothing will load it at first use. nvidia-smi works without it, but CUDA"
    " fails with error 999, 'unknown error'.",
    action="reconfigure",
    rule="It is no fault if the first CUDA program will load the module. That takes a fitting nvidia-uvm on"
    " disk that nothing blocks, and a setuid nvidia-modprobe. A job without privileges cannot use that"
    " program, so it fails all the same in three cases:\n"
    f"- The node has one of these launchers: {LAUNCHERS}.\n"
    "- The toolkit's config has load-kmods = false.\n"
    "- That config has no-cgroups = true and no engine runs as root, so the engines are rootless.",
)
LOAD_UVM = "nvidia-modprobe -u -c 0"  # unlike modprobe, it also makes the device files
LOAD_AT_BOOT = f'ACTION=="add", DEVPATH=="/bus/pci/drivers/nvidia", RUN+="/usr/bin/{LOAD_UVM}"'
UDEV_RULE_FILE = "/etc/udev/rules.d/71-nvidia-uvm.rules"


@check(scope="node", needs=MODULE, breaks=DEVICES)
def uvm(node: Root, module: LoadedModule | None, driver: Driver) -> Findings:
    """nvidia-uvm is loaded, or the first CUDA program will load it."""
    if not module or not driver.find(CUDA):
        raise NotApplicable("nothing here uses nvidia-uvm")
    loaded = "nvidia_uvm" in module_states(node)
    yield Examined()
    if loaded:
        return
    obstacle = uvm_obstacle(node, driver)
    if not obstacle:
        yield Note("nvidia-uvm loads at first use")
        return
    needs = MODULE
    if obstacle.reason is Reason.DOES_NOT_FIT:
        needs |= LIBRARIES  # an upgrade that awaits its reboot explains it
    remedy = _remedy(node, module, obstacle.reason)
    yield Fault(
        "The nvidia-uvm module is not loaded and nothing will load it, so CUDA cannot start",
        evidence=["/proc/modules lacks nvidia_uvm", obstacle.evidence],
        fix=remedy.fix,
        code=NO_UVM,
        needs=needs,
        # A driver container or a boot script may be about to load it.
        heals=obstacle.reason in (Reason.DRIVER_CONTAINER, Reason.NO_HELPER, Reason.UNPRIVILEGED),
        action=remedy.action,
    )


def _remedy(node: Root, module: LoadedModule, reason: Reason) -> Remedy:
    """Return the fix for this reason."""
    release = kernel_release(node)
    if reason is Reason.LOADING_IS_OFF:
        return Remedy(LOAD_BEFORE_IT_IS_OFF, "reconfigure")
    if reason is Reason.DRIVER_CONTAINER:
        return Remedy(RESTART_DRIVER_POD, "recreate-container")
    if reason is Reason.BLACKLISTED and (rule := strongest_rule(node, "nvidia-uvm")):
        return Remedy(lift_blacklist(node, rule, then="modprobe nvidia-uvm"), "reconfigure")
    if reason is Reason.NO_FILE:
        return Remedy(f"{build_module(node, release, module.version)}, then modprobe nvidia-uvm", "reconfigure")
    if reason is Reason.DOES_NOT_FIT:
        on_disk = known_module_on_disk(node, release)
        if on_disk and on_disk.version == module.version:  # a reboot would load the same pair again
            return Remedy(f"{rebuild_module(node, release, module.version)}, then modprobe nvidia-uvm", "reconfigure")
        return Remedy(DRAIN_AND_REBOOT, "reboot")
    return Remedy(_load_now_and_at_boot(node, reason), "reconfigure")


def _load_now_and_at_boot(node: Root, reason: Reason) -> str:
    """Return the fix that loads the module now, and after each reboot."""
    helper = nvidia_modprobe(node)
    command = LOAD_UVM
    if reason is Reason.UNPRIVILEGED:
        command += f" && echo {shlex.quote(LOAD_AT_BOOT)} >> {UDEV_RULE_FILE}"
    if not helper:
        return f"Install the driver's nvidia-modprobe program, then: {command}"
    if reason is Reason.NO_HELPER:
        return f"chmod u+s {shlex.quote(helper.path)} && {command}"
    return f"Load it now, and at each boot with a udev rule: {command}"

"""The module starts a GPU only when it is first opened, and that can fail."""

import re
import shlex

from gpuvalidate import GPU, Code, Examined, Fault, Findings, NotApplicable, Root, check, gpu_subject
from gpuvalidate.advice.module_packages import reinstall_firmware
from gpuvalidate.advice.return_codes import POWER_CYCLE
from gpuvalidate.node.driver import Driver
from gpuvalidate.node.facts import recorded_or
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.kernel.log import last_match, lines_before, quote, quoted, readable_log, since_last_load
from gpuvalidate.node.kernel.module_rules import FIRMWARE_PATH, has_gsp_firmware
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.kernel.xids import silent_on_the_bus
from gpuvalidate.node.probes.nvml import Nvml

from .refusals import per_cause

NO_FIRMWARE = Code(
    "driver.firmware-missing",
    "The kernel cannot find the GSP firmware of the loaded driver, without which the GPU does not start. nvidia-smi"
    " says 'No devices were found'.",
    action="reconfigure",
)
INIT_FAILED = Code(
    "driver.gpu-init-failed",
    "The module holds the GPU but could not start it ('RmInitAdapter failed'), so nvidia-smi does not list it. The"
    " kernel log's lines before that one say why.",
    action="inspect-hardware",
)
START_FAILED = "RmInitAdapter failed|rm_init_adapter failed"


@check(scope="node", needs=GPU, required=False)
def gpus_start(
    node: Root, gpus: list[PciDevice], module: LoadedModule | None, driver_if_known: Driver | None, nvml_answer: Nvml
) -> Findings:
    """No GPU is absent from NVML because the module failed to start it."""
    if not module or not nvml_answer.reached_gpus:
        raise NotApplicable("NVML did not reach the GPUs")
    driver_root = node
    if driver_if_known:
        driver_root = driver_if_known.root
    # A start that succeeds leaves no line, so only NVML can tell that a logged failure is over.
    working = {gpu.address for gpu in nvml_answer.working}
    faults = {}
    for gpu in gpus:
        if gpu.address in working:
            yield Examined(gpu_subject(gpu.address))
        elif gpu.driver == "nvidia" and (fault := _why_not_started(node, gpu, module, driver_root)):
            faults[gpu.address] = fault
    if working:
        yield Examined()
    yield from per_cause(faults, gpus)


def _why_not_started(node: Root, gpu: PciDevice, module: LoadedModule, driver_root: Root) -> Fault | None:
    """Return a fault whose summary has {} for the GPU. One that fell off the bus is left to the health checks."""
    log = since_last_load(readable_log(node))
    own = [line for line in log if gpu.address[:-2] in line.lower()]
    if last_match(own, "fallen off the bus") or recorded_or(False, silent_on_the_bus, node, gpu.address):
        return None
    if fault := _missing_firmware(node, module, driver_root, own):
        return fault
    failed = last_match(own, "RmInitAdapter failed") or last_match(own, START_FAILED)
    if not failed:
        return None
    about_it = [line for line in own if not re.search(START_FAILED, line)][-2:]
    reasons = dict.fromkeys([*about_it, *lines_before(log, failed.string), failed.string])
    return _start_failed([quote(line) for line in reasons])


def _start_failed(evidence: list[str]) -> Fault:
    """Return the fault for "RmInitAdapter failed", with the fix that the lines before it call for."""
    summary = "The module could not start {}: RmInitAdapter failed"
    if last_match(evidence, "power cables"):
        fix = "Drain the node, power it off and connect the GPU's power cables"
        return Fault(summary, evidence=evidence, fix=fix, code=INIT_FAILED)
    if last_match(evidence, "only ready for use on Data Center GPUs"):
        fix = "Drain the node, install driver 545 or newer, or this driver's proprietary module, and reboot"
        return Fault(summary, evidence=evidence, fix=fix, code=INIT_FAILED, action="reconfigure")
    return Fault(summary, evidence=evidence, fix=POWER_CYCLE, code=INIT_FAILED)


def _missing_firmware(node: Root, module: LoadedModule, driver_root: Root, own: list[str]) -> Fault | None:
    """Return a fault if the GPU needs GSP firmware that the kernel cannot find. `own` is the GPU's part of the log."""
    directory = f"nvidia/{module.version}"
    sought = last_match(own, rf"^(?=.*failed).*{re.escape(directory)}/(gsp\w*\.bin)")
    if not sought and not module.open:  # the proprietary module can do without the firmware
        return None
    file = "gsp*.bin"
    if sought:
        file = sought[1]
    # A bug report does not list the files, so there the kernel's error -2, "no such file", decides.
    logged_as_absent = last_match(own, rf"{re.escape(directory)}/gsp.*(error -2|\(-2\))")
    if recorded_or(not logged_as_absent, has_gsp_firmware, node, module.version, file):
        return None
    firmware = driver_root.show("/lib/firmware")
    where = f"{firmware}/{directory}/{file} is missing"
    fix = reinstall_firmware(driver_root, module.version)
    if driver_root is not node and has_gsp_firmware(driver_root, module.version, file):
        where = f"{directory}/{file} is in {driver_root.name}, but {FIRMWARE_PATH} does not lead there"
        fix = f"printf %s {shlex.quote(firmware)} > {FIRMWARE_PATH}"
    return Fault(
        f"The GSP firmware of driver {module.version} is missing, so the module cannot start {{}}",
        evidence=[where, *quoted(sought, last_match(own, START_FAILED))],
        fix=fix,
        code=NO_FIRMWARE,
    )

"""The module starts a GPU only when it is first opened, and that can fail."""

import re
import shlex

from msgspec.structs import replace

from gpuvalidate import GPU, Code, Examined, Fault, Findings, NotApplicable, Root, check
from gpuvalidate.advice.module_packages import reinstall_firmware
from gpuvalidate.advice.return_codes import POWER_CYCLE
from gpuvalidate.arguments import IfRecorded
from gpuvalidate.node.access.facts import NotRecorded
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.attempts import (
    ends_with_failed_start,
    last_load,
    last_start,
    lines_before,
    names_gpu,
    since_last_load,
)
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.kernel.log import last_match, quote, quoted, readable_log
from gpuvalidate.node.kernel.log_filter import START_FAILED
from gpuvalidate.node.kernel.module_rules import FIRMWARE_PATH, has_gsp_firmware
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.kernel.xids import silent_on_the_bus
from gpuvalidate.node.probes.nvml import Nvml

from .refusals import bar_without_address, per_cause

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
ANY_START_FAILURE = f"{START_FAILED}|rm_init_adapter failed"
NO_SMI_ANSWER = "the file does not hold an answer from nvidia-smi"


@check(scope="node", needs=GPU, required=False)
def gpus_start(
    node: Root,
    gpus: list[PciDevice],
    module: LoadedModule | None,
    installed_driver: IfRecorded[Driver],
    nvml_answer: IfRecorded[Nvml],
) -> Findings:
    """No GPU is absent from NVML because the module failed to start it."""
    nvml = nvml_answer
    if not module or (nvml and not nvml.reached_gpus):
        raise NotApplicable("NVML did not reach the GPUs")
    faults = failed_starts(node, gpus, module, installed_driver, nvml)
    if not nvml and not faults:
        raise NotRecorded(NO_SMI_ANSWER)
    if nvml and nvml.working:
        for gpu in nvml.working:
            yield Examined(gpu.subject)
        yield Examined()
    yield from faults


def failed_starts(
    node: Root, gpus: list[PciDevice], module: LoadedModule, driver: Driver | None, nvml: Nvml | None
) -> list[Fault]:
    """Return the faults of the GPUs that did not start. A start that succeeds leaves no line: only NVML shows it."""
    driver_root = node
    if driver:
        driver_root = driver.root
    if nvml:
        working = [gpu.address for gpu in nvml.working]
        silent = [gpu for gpu in gpus if gpu.address not in working]
        doubt = []
    else:
        log = since_last_load(readable_log(node))
        silent = [gpu for gpu in gpus if ends_with_failed_start(log, gpu.address)]
        doubt = [f"{NO_SMI_ANSWER}, which would show a later start"]
    faults = {}
    for gpu in silent:
        if gpu.driver == "nvidia" and (fault := _why_not_started(node, gpu, module, driver_root)):
            faults[gpu.address] = fault
    return [replace(fault, evidence=[*fault.evidence, *doubt], needs=GPU) for fault in per_cause(faults, gpus)]


def _why_not_started(node: Root, gpu: PciDevice, module: LoadedModule, driver_root: Root) -> Fault | None:
    """Return a fault whose summary has {} for the GPU. One that fell off the bus is left to the health checks."""
    since_load = since_last_load(readable_log(node))
    has_fallen = any(names_gpu(line, gpu.address) and "fallen off the bus" in line for line in since_load)
    if has_fallen or silent_on_the_bus(node, gpu.address):
        return None
    log = last_start(since_load, gpu.address)
    own = [line for line in log if names_gpu(line, gpu.address)]
    if fault := _missing_firmware(node, module, driver_root, own):
        return fault
    failed = last_match(own, ANY_START_FAILURE)
    if not failed:
        return None
    # The module takes a GPU whose memory has no address, and fails only when it starts it.
    if fault := bar_without_address(node, gpu, last_load(readable_log(node))):
        return replace(fault, evidence=[*fault.evidence, *quoted(failed)])
    about_it = [line for line in own if not re.search(ANY_START_FAILURE, line)][-2:]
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


_has_firmware = if_recorded(otherwise=None)(has_gsp_firmware)


def _missing_firmware(node: Root, module: LoadedModule, driver_root: Root, own: list[str]) -> Fault | None:
    """Return a fault if the GPU needs GSP firmware that the kernel cannot find. `own` is the GPU's part of the log."""
    directory = f"nvidia/{module.version}"
    sought = last_match(own, rf"^(?=.*failed).*{re.escape(directory)}/(gsp\w*\.bin)")
    if not sought and not module.open:  # the proprietary module can do without the firmware
        return None
    file = "gsp*.bin"
    if sought:
        file = sought[1]
    is_there = _has_firmware(node, module.version, file)
    if is_there is None:  # a bug report does not list the files, so the kernel's error -2, "no such file", decides
        is_there = not last_match(own, rf"{re.escape(directory)}/gsp.*(error -2|\(-2\))")
    if is_there:
        return None
    firmware = driver_root.show("/lib/firmware")
    where = f"{firmware}/{directory}/{file} is missing"
    fix = reinstall_firmware(driver_root, module.version)
    if driver_root is not node and has_gsp_firmware(driver_root, module.version, file):
        where = f"{directory}/{file} is in {driver_root.name}, but {FIRMWARE_PATH} does not lead there"
        fix = f"printf %s {shlex.quote(firmware)} > {FIRMWARE_PATH}"
    return Fault(
        f"The GSP firmware of driver {module.version} is missing, and the module did not start {{}} without it",
        evidence=[where, *quoted(sought, last_match(own, ANY_START_FAILURE))],
        fix=fix,
        code=NO_FIRMWARE,
    )

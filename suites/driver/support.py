"""The driver's branch or flavour does not fit the GPU.

One kernel message has several causes, so each claim is checked against the GPU's generation.
Each summary has {} where the GPUs are to be named.
"""

import re
from typing import NamedTuple

from gpuvalidate import Code, Fault, Root
from gpuvalidate.advice.packages import branch_of
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.kernel.generations import HIGHEST_KNOWN_ID, RECOMMENDED_BRANCH, Generation, generation_of
from gpuvalidate.node.kernel.log import last_match, quoted
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.system.machine import is_virtual_machine

from .module_fixes import change_driver, generations_on

UNSUPPORTED = Code(
    "driver.gpu-unsupported",
    "This driver does not serve the GPU: it has dropped its generation, is older than the GPU, or is the ordinary"
    " driver in a virtual machine that has a vGPU.",
    action="reconfigure",
    rule="The driver logs 'not supported by the ... driver release' for all of these, so the GPU's generation"
    " decides. The driver is called too old only if it is older than that generation, or the GPU is newer"
    " than any that gpuvalidate knows. In a virtual machine the likely cause is a vGPU, which needs"
    " NVIDIA's guest driver. A fix never names a driver that another GPU of the node cannot use.",
)
WRONG_FLAVOUR = Code(
    "driver.wrong-module-flavour",
    "The driver comes with an open and a proprietary kernel module, and this GPU needs the other one. The open module"
    " needs Turing or newer; Blackwell and newer need the open module.",
    action="reconfigure",
)
LISTS_ALL_OLD_MODELS = 470  # this branch came after the last GPUs of the generations before Turing
GUEST_DRIVER = (
    "Drain the node, replace the driver with the vGPU guest (GRID) driver that fits the host's vGPU release, and"
    " reboot. The cloud or the hypervisor's owner provides it"
)


class Candidate(NamedTuple):
    """The module that is loaded or, failing that, the one that would be."""

    version: str | None
    open: bool | None
    loaded: bool
    in_container: bool

    @property
    def branch(self) -> int:
        """Such as 550, or 0 if the version is not known."""
        return branch_of(self.version)


def dropped(node: Root, gpu: PciDevice, module: Candidate, log: list[str]) -> Fault | None:
    """Return a fault if the driver is too new: only a legacy branch serves the GPU."""
    log_match = last_match(log, r"supported through the NVIDIA (\d{2,4})\.[\w.]+ Legacy")
    last = _last_branch(gpu, log_match)
    if not last or (gpu.driver and not log_match):
        return None
    # That message names no address, so without a version it must name this GPU's last branch.
    if module.branch <= last and (module.branch or not log_match or int(log_match[1]) != last):
        return None
    return Fault(
        f"Driver {module.version or 'branch'} no longer supports {{}}: the last branch that does is the legacy {last}",
        evidence=[_identity(gpu), *quoted(log_match)],
        fix=change_driver(node, module.in_container, last, open_module=False),
        code=UNSUPPORTED,
    )


def _last_branch(gpu: PciDevice, log_match: re.Match[str] | None) -> int | None:
    """Return the last branch for the GPU: from our table or, for an unknown GPU without a driver, from the log."""
    if generation := generation_of(gpu.device_id):
        return generation.last_branch
    if log_match and not gpu.driver and gpu.device_id < HIGHEST_KNOWN_ID:
        return int(log_match[1])
    return None


def not_listed(node: Root, gpu: PciDevice, module: Candidate, log: list[str]) -> Fault | None:
    """Return a fault if the driver does not know the GPU: it is older than the GPU, or this is a vGPU guest."""
    log_match = _not_supported_line(gpu, module, log)
    if log_match and not module.version:
        module = module._replace(version=log_match[1] or None)
    generation = generation_of(gpu.device_id)
    too_old = generation and 0 < module.branch < generation.first_branch
    if generation and too_old and (log_match or not gpu.driver):
        return _older_than_the_generation(node, gpu, generation, module, quoted(log_match))
    if not log_match:
        return None
    summary, fix = _why_not_listed(node, gpu, generation, module)
    return Fault(summary, evidence=[_identity(gpu), *quoted(log_match)], fix=fix, code=UNSUPPORTED)


def _not_supported_line(gpu: PciDevice, module: Candidate, log: list[str]) -> re.Match[str] | None:
    """Find the module's refusal of this GPU, with the version in group 1. One by a replaced driver does not count."""
    log_match = last_match(log, rf"{_about(gpu)}.*not supported by the (?:NVIDIA )?([\d.]*).*driver release")
    if log_match and module.version and log_match[1] not in ("", module.version):
        return None
    return log_match


def _older_than_the_generation(
    node: Root, gpu: PciDevice, generation: Generation, module: Candidate, logged: list[str]
) -> Fault:
    """Return the fault of a driver branch that came before the GPU's generation."""
    return Fault(
        f"Driver {module.version} is too old: it does not support {{}} yet"
        f" ({generation.name} needs {generation.first_branch} or newer)",
        evidence=[_identity(gpu), *logged],
        fix=_recommended_driver(node, generation, module),
        code=UNSUPPORTED,
    )


_is_virtual_machine = if_known(otherwise=False)(is_virtual_machine)


def _why_not_listed(node: Root, gpu: PciDevice, generation: Generation | None, module: Candidate) -> tuple[str, str]:
    """Return the summary and the fix for a refused GPU whose generation does not explain that."""
    driver = f"Driver {module.version or 'branch'}"
    if not generation and gpu.device_id > HIGHEST_KNOWN_ID:
        newest = "Drain the node, install the newest driver branch with the open module, and reboot"
        return f"{driver} is too old: it does not support {{}} yet", newest
    if generation and _is_virtual_machine(node):
        fix = GUEST_DRIVER
        if not generation.last_branch:  # it may still be getting new models
            fix += ". If the whole GPU is passed through instead, install a newer driver release"
        return f"{driver} refuses {{}}, probably a vGPU: a virtual machine with one needs the vGPU guest driver", fix
    fix = "Drain the node, install a driver whose README lists this PCI ID, and reboot"
    if generation and _may_predate_the_model(module.branch, generation):
        fix = _recommended_driver(node, generation, module)
    return f"{driver} does not list the model of {{}}", f"A vGPU needs the vGPU guest driver. For any other GPU: {fix}"


def _may_predate_the_model(branch: int, generation: Generation) -> bool:
    """Tell whether a newer branch can list more models of this generation."""
    if generation.last_branch:
        return branch < LISTS_ALL_OLD_MODELS
    return branch < RECOMMENDED_BRANCH


def _recommended_driver(node: Root, generation: Generation, module: Candidate) -> str:
    """Return the fix that installs a current driver for this generation, in a flavour that every GPU can use."""
    branch = min(RECOMMENDED_BRANCH, generation.last_branch or RECOMMENDED_BRANCH)
    use_open = all(each.works_with(branch, open_module=True) for each in generations_on(node))
    return change_driver(node, module.in_container, branch, use_open)


def needs_open_module(node: Root, gpu: PciDevice, module: Candidate, log: list[str]) -> Fault | None:
    """Return a fault if the module is the proprietary one, and the GPU works only with the open one."""
    if module.open:
        return None
    log_match = last_match(log, rf"{_about(gpu)}.*requires use of the NVIDIA open")
    generation = generation_of(gpu.device_id)
    by_table = generation and generation.module == "open" and generation.served_by(module.branch)
    if not log_match and not (by_table and module.open is False):
        return None
    return Fault(
        "The proprietary module cannot drive {}: the open kernel module is required",
        evidence=[_identity(gpu), f"module {module.version or 'nvidia'} is the proprietary one", *quoted(log_match)],
        fix=change_driver(node, module.in_container, module.branch or RECOMMENDED_BRANCH, open_module=True),
        code=WRONG_FLAVOUR,
    )


def needs_proprietary_module(node: Root, gpu: PciDevice, module: Candidate, log: list[str]) -> Fault | None:
    """Return a fault if the module is the open one, and cannot drive the GPU."""
    if module.open is False:
        return None
    log_match = last_match(log, rf"{_about(gpu)}.*not supported by open")
    generation = generation_of(gpu.device_id)
    lacks_gsp = generation and generation.module == "proprietary"
    if not log_match and not (lacks_gsp and module.open and not gpu.driver):
        return None
    evidence = [_identity(gpu), f"module {module.version or 'nvidia'} is the open one", *quoted(log_match)]
    if log_match and _is_about_a_vgpu(log_match.string, generation):
        summary = "The open kernel module refuses {}, probably a vGPU, which needs the vGPU guest driver"
        return Fault(summary, evidence=evidence, fix=GUEST_DRIVER, code=UNSUPPORTED)
    return Fault(
        "The open kernel module cannot drive {}, which has no GSP: the proprietary module is required",
        evidence=evidence,
        fix=change_driver(node, module.in_container, _proprietary_branch(module, generation), open_module=False),
        code=WRONG_FLAVOUR,
    )


def _is_about_a_vgpu(line: str, generation: Generation | None) -> bool:
    """Whether the refused GPU is a vGPU.

    Turing and newer have a GSP, so the open module refuses one only when it is a vGPU.
    """
    return "NVIDIA vGPU" in line or bool(generation and generation.module != "proprietary")


def _proprietary_branch(module: Candidate, generation: Generation | None) -> int:
    """Return the module's own branch, or the generation's last one if that is earlier."""
    branch = module.branch or RECOMMENDED_BRANCH
    if generation and generation.last_branch:
        return min(branch, generation.last_branch)
    return branch


def _identity(gpu: PciDevice) -> str:
    """Return the GPU's PCI ID and generation, as evidence."""
    words = f"{gpu.folder}: PCI ID 10de:{gpu.device_id:04x}"
    if generation := generation_of(gpu.device_id):
        return f"{words}, {generation.name}"
    return words


def _about(gpu: PciDevice) -> str:
    """Return a pattern for the ways in which the driver names this GPU."""
    return f"(?:{re.escape(gpu.address)}|PCI ID: 10de:{gpu.device_id:04x})"

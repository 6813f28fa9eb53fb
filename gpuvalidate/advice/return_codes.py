"""What the driver's return codes usually mean, and what to do about each."""

import shlex
from typing import Literal, NamedTuple

import pynvml

from gpuvalidate.advice.packages import DRAIN_AND_REBOOT
from gpuvalidate.api.findings import DEVICES, GPU, LIBRARIES, MODULE, Action, Capability
from gpuvalidate.node.logs.sources import FABRIC_MANAGER, GRID, MPS, Service

EVERYTHING = MODULE | LIBRARIES | DEVICES | GPU
# All that a fault of wrong data needs. No hang or health finding may hide it, since a reset clears those.
RIGHT_DATA = Capability.RIGHT_DATA
PACKAGE = Capability.PACKAGE
REPORT_IT = "If it comes back, run nvidia-bug-report.sh and send the result to the machine's vendor"
REBOOT = f"{DRAIN_AND_REBOOT}. {REPORT_IT}"
POWER_CYCLE = f"Drain the node and power-cycle it. {REPORT_IT}"
SEE_THE_LOG = f"Read the driver's messages with: dmesg | grep NVRM. If they name nothing: {DRAIN_AND_REBOOT.lower()}"
RELOAD_UVM = f"{DRAIN_AND_REBOOT}, which reloads nvidia_uvm"
RESET_ALL = "Drain the node, then: nvidia-smi --gpu-reset (or reboot)"
MIXED = (
    f"If the driver was upgraded: {DRAIN_AND_REBOOT.lower()}. Otherwise take the stray library's directory off"
    " LD_LIBRARY_PATH and /etc/ld.so.conf.d, and run ldconfig"
)
GRANT_ACCESS = "Add this user to the group that owns /dev/nvidiactl, or give the container its devices"
DEVICE_CGROUP = (
    "Most often a device cgroup refuses the GPUs: recreate the container with them, or ask for them in the job."
    " Unless the engine is rootless, check that the container toolkit's no-cgroups is false"
)
BLOCKED_ON_WSL = (
    "Windows does not share the GPU: there, install the current NVIDIA driver, check that nvidia-smi shows the GPU in"
    " WDDM mode and not TCC, then run: wsl --shutdown. If only containers fail, set the container toolkit's no-cgroups"
    " to false"
)
BLOCKED = f"On WSL2: {BLOCKED_ON_WSL}. Elsewhere: {DEVICE_CGROUP}"
REINSTALL = "Drain the node, then reinstall the NVIDIA driver"
ON_MPS = "Read control.log and server.log of the MPS daemon, by default in /var/log/nvidia-mps"


class Advice(NamedTuple):
    """What one return code means, and what to do about it."""

    meaning: str
    fix: str
    action: Action
    needs: Capability = EVERYTHING  # a cause that breaks one of these explains the code
    heals: bool = False
    evidence: tuple[str, ...] = ()  # what on this node shaped the fix
    step: Literal["", "unblock", "reinstall", "reload-uvm"] = ""  # what `fix` says, where a node can make it exact
    service: Service | None = None  # its log can say more


def reinstall(meaning: str, needs: Capability = LIBRARIES) -> Advice:
    """The advice to install the driver again."""
    return Advice(meaning, REINSTALL, "reconfigure", needs, step="reinstall")


def reset(selector: str) -> str:
    """The fix that resets one GPU."""
    return f"Drain the node, then: nvidia-smi --gpu-reset -i {shlex.quote(selector)} (or reboot). {REPORT_IT}"


NVML_ADVICE = {
    pynvml.NVML_ERROR_NO_PERMISSION: Advice("it may not open the device files", GRANT_ACCESS, "reconfigure", DEVICES),
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: Advice(
        "a GPU's power cables are not attached",
        "Drain the node, power it off and seat the GPU's cables",
        "inspect-hardware",
        GPU,
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: Advice(
        "it cannot reach the kernel module",
        f"Check that the nvidia module is loaded and that /dev/nvidiactl is device 195:255. {SEE_THE_LOG}",
        "reconfigure",
    ),
    pynvml.NVML_ERROR_TIMEOUT: Advice("the driver timed out", REBOOT, "reboot", heals=True),
    pynvml.NVML_ERROR_IRQ_ISSUE: Advice(
        "a GPU's interrupts do not arrive",
        f"If pci=nomsi is on the kernel command line, take it off. {REBOOT}",
        "reboot",
        GPU,
    ),
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: reinstall("a library that it needs is missing"),
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: reinstall("the library lacks a function"),
    pynvml.NVML_ERROR_GPU_IS_LOST: Advice("a GPU is lost", POWER_CYCLE, "reboot", GPU),
    pynvml.NVML_ERROR_RESET_REQUIRED: Advice("a GPU needs a reset", RESET_ALL, "reset-gpu", GPU),
    pynvml.NVML_ERROR_OPERATING_SYSTEM: Advice(
        "the operating system blocks access to the GPUs", BLOCKED, "reconfigure", DEVICES, step="unblock"
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: Advice(
        "the library and the kernel module differ in version", MIXED, "reboot", MODULE | LIBRARIES
    ),
    pynvml.NVML_ERROR_MEMORY: Advice(
        "there is not enough memory",
        "Free memory on the node, or raise the container's limit",
        "reconfigure",
        heals=True,
    ),
    pynvml.NVML_ERROR_NOT_READY: Advice(
        "the driver is not ready", f"Give it time with --wait 5m. {SEE_THE_LOG}", "wait", heals=True
    ),
    pynvml.NVML_ERROR_GPU_NOT_FOUND: Advice("it finds no GPU", SEE_THE_LOG, "reboot"),
}
# By CUresult, the number that CUDA's programs print.
CUDA_ADVICE = {
    2: Advice(
        "there is not enough memory",
        "Free memory, and lift any limit on virtual memory: ulimit -v unlimited",
        "reconfigure",
    ),
    3: Advice("the driver did not initialise", RELOAD_UVM, "reboot", step="reload-uvm"),
    34: Advice(
        "libcuda is the toolkit's stub",
        "Take the stubs directory off LD_LIBRARY_PATH and /etc/ld.so.conf.d, and run ldconfig",
        "reconfigure",
        LIBRARIES,
    ),
    46: Advice(
        "the GPU is unavailable",
        f"See whether its compute mode allows contexts: nvidia-smi -q -d COMPUTE. If it does: {REBOOT}",
        "reboot",
    ),
    100: Advice("it finds no GPU", SEE_THE_LOG, "reboot"),
    101: Advice("a GPU is named twice or not valid", f"Check CUDA_VISIBLE_DEVICES. {SEE_THE_LOG}", "reconfigure"),
    102: Advice(
        "the vGPU has no licence",
        "Renew the licence, then: systemctl restart nvidia-gridd",
        "reconfigure",
        GPU,
        heals=True,
        service=GRID,
    ),
    214: Advice("an uncorrectable ECC error", RESET_ALL, "reset-gpu", GPU),
    221: reinstall("libnvidia-ptxjitcompiler.so.1 is missing"),
    222: reinstall("the JIT compiler does not fit the driver"),
    223: Advice("JIT compilation is switched off", "unset CUDA_DISABLE_PTX_JIT", "reconfigure", LIBRARIES),
    304: Advice(
        "a system call was refused",
        "Look for a seccomp, SELinux or AppArmor denial: dmesg | grep -i denied",
        "reconfigure",
    ),
    802: Advice(
        "the system is not ready, most often its NVLink fabric",
        "Give it time with --wait 5m. Then, on the node, find the reason with: gpuvalidate --only cuda",
        "wait",
        GPU,
        heals=True,
        service=FABRIC_MANAGER,
    ),
    803: Advice("libcuda does not fit the kernel module", MIXED, "reboot", MODULE | LIBRARIES),
    804: Advice(
        "this GPU cannot use a forward-compatible libcuda",
        "Take /usr/local/cuda/compat off LD_LIBRARY_PATH and /etc/ld.so.conf.d, and run ldconfig",
        "reconfigure",
        MODULE | LIBRARIES,
    ),
    805: Advice("it cannot connect to the MPS daemon or server", ON_MPS, "restart-service", heals=True, service=MPS),
    806: Advice("a call to the MPS server failed", ON_MPS, "restart-service", heals=True, service=MPS),
    807: Advice("the MPS server is not ready", ON_MPS, "wait", heals=True, service=MPS),
    808: Advice("the MPS server has too many clients", "Run fewer clients on this GPU", "wait", heals=True),
    809: Advice("the MPS server has too many connections", "Run fewer clients on this GPU", "wait", heals=True),
    810: Advice("the MPS server ended this client", ON_MPS, "recreate-container", service=MPS),
    999: Advice("an unknown error, most often from nvidia_uvm", RELOAD_UVM, "reboot", step="reload-uvm"),
}
UNLISTED = Advice("an unknown error", SEE_THE_LOG, "reboot")

# What each library returns when it is kept from the device files.
NVML_WHEN_REFUSED = (
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_OPERATING_SYSTEM,
    pynvml.NVML_ERROR_GPU_NOT_FOUND,
    pynvml.NVML_ERROR_UNKNOWN,
)
CUDA_WHEN_REFUSED = (100, 304, 800, 999)  # no device, operating system, not permitted, unknown

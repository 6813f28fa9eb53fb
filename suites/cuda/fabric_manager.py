"""The fabric manager of an HGX or DGX board is installed, fits the driver, and runs."""

import contextlib
import re
from typing import NamedTuple

import pynvml

from gpuvalidate import Caution, Code, Examined, Findings, NotApplicable, Root, Unreadable, check
from gpuvalidate.advice.packages import RESTART_DRIVER_POD, install_fabric_manager, package_manager
from gpuvalidate.node.access.programs import banner, which
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.loaded import module_states
from gpuvalidate.node.probes.nvml import Gpu, Nvml
from gpuvalidate.node.probes.surroundings import FABRIC_MANAGER, nvswitch_count
from gpuvalidate.node.system.machine import service_enabled, version_key
from gpuvalidate.node.system.processes import daemons, processes

NOT_INSTALLED = Code(
    "cuda.fabric-manager-missing",
    "The GPUs sit behind NVSwitches, and no fabric manager is installed.",
    action="reconfigure",
)
WRONG_VERSION = Code(
    "cuda.fabric-manager-version",
    "The fabric manager starts only under a driver of exactly its own version.",
    action="reconfigure",
    rule="It fails if CUDA cannot work now. If a fabric manager still runs and CUDA works, it warns about the next"
    " start.",
)
PREREQUISITE = Code(
    "cuda.fabric-prerequisite",
    "On HGX B200 and B300 the fabric manager reaches the switches over InfiniBand, for which it needs the ib_umad"
    " module and the NVLink subnet manager, nvlsm.",
    action="reconfigure",
)
STOPPED = Code(
    "cuda.fabric-manager-stopped",
    "The right fabric manager is installed, but it does not run.",
    action="restart-service",
)
NOT_ENABLED = Code(
    "cuda.fabric-manager-not-enabled",
    "The fabric manager runs, but systemd will not start it at boot, so CUDA will fail with 802 after a reboot.",
    action="reconfigure",
)

SERVICE = "nvidia-fabricmanager"
OVER_INFINIBAND = re.compile(r"\bB[23]00\b")  # but not GB200, whose switches are in other trays
NVLSM_PATH = "/opt/nvidia/nvlsm/sbin:/usr/sbin:/usr/bin:/usr/local/bin"
GPUS_ON_A_BOARD = 8


class ManagerProblem(NamedTuple):
    """A finding, before it is known whether it fails or warns."""

    summary: str
    evidence: list[str]
    fix: str
    code: Code
    heals: bool = False


@check(scope="node", required=False, skip_heals=True)
def fabric_after_reboot(node: Root) -> Findings:
    """A fabric manager that runs as a service also starts at boot."""
    enabled = service_enabled(node, SERVICE)
    if enabled is None or not (running := daemons(node, FABRIC_MANAGER)):
        raise NotApplicable("no fabric manager runs as a service")
    yield Examined()
    if not enabled:
        yield Caution(
            "After a reboot the fabric manager will not start: its service is not enabled",
            evidence=[
                f"process {running[0].pid} runs now, but no target in /etc/systemd/system wants {SERVICE}.service"
            ],
            fix=f"systemctl enable {SERVICE} (no drain)",
            code=NOT_ENABLED,
        )


def managed_board(node: Root, nvml: Nvml) -> str | None:
    """The evidence that this node must run a fabric manager itself, or None if it need not."""
    if switches := nvswitch_count(node):
        return f"{switches} NVSwitches on the PCI bus"
    # A virtual machine with part of the board leaves the fabric to its hypervisor.
    vgpu = pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
    whole = [gpu for gpu in nvml.working if _needs_infiniband(gpu) and gpu.virtualization != vgpu]
    if len(whole) >= GPUS_ON_A_BOARD:
        return f"{len(whole)} x {whole[0].name}, an HGX board"
    return None


def manager_problem(node: Root, driver: Driver, loaded_version: str, nvml: Nvml) -> ManagerProblem | None:
    """The most basic thing that is wrong with the fabric manager."""
    running = bool(processes(node, FABRIC_MANAGER))
    root, program = _find_manager(node, driver)
    if not program:
        if running:
            return None
        evidence = [f"no {FABRIC_MANAGER} in {driver.root.show('/usr/bin')}, and no such process"]
        fix = _install(root, loaded_version)
        return ManagerProblem("The fabric manager is not installed", evidence=evidence, fix=fix, code=NOT_INSTALLED)

    wanted = loaded_version
    if running and driver.version:  # it has passed its own version check, and will next meet the driver on disk
        wanted = driver.version
    if problem := _wrong_version(root, program, wanted):
        return problem
    if any(map(_needs_infiniband, nvml.working)) and (problem := _missing_prerequisite(node, root)):
        return problem
    if not running:
        return _stopped(root, program)
    return None


def _needs_infiniband(gpu: Gpu) -> bool:
    return bool(OVER_INFINIBAND.search(gpu.name or ""))


def _find_manager(node: Root, driver: Driver) -> tuple[Root, str | None]:
    """The root that holds the program, or should, and its path there."""
    if program := which(driver.root, FABRIC_MANAGER, ":".join(driver.program_folders)):
        return driver.root, program
    if program := which(node, FABRIC_MANAGER):
        return node, program
    return driver.root, None


def _wrong_version(root: Root, program: str, wanted: str) -> ManagerProblem | None:
    """Return a problem if the fabric manager says that it is of another version than `wanted`."""
    found = None
    with contextlib.suppress(Unreadable):  # the version only sharpens the finding
        found = re.search(r"\d{3,4}\.\d+(\.\d+)?", banner(root, program))
    if not found or version_key(found[0]) == version_key(wanted):
        return None
    return ManagerProblem(
        f"Fabric manager {found[0]} does not start under driver {wanted}",
        evidence=[f"{root.show(program)} --version: {found[0]}"],
        fix=_install(root, wanted),
        code=WRONG_VERSION,
    )


def _missing_prerequisite(node: Root, root: Root) -> ManagerProblem | None:
    """Return a problem if ib_umad or nvlsm, which a B200 or B300 board needs, is missing."""
    restart = f"systemctl restart {SERVICE}"
    if root.is_nested:
        restart = RESTART_DRIVER_POD
    if "ib_umad" not in module_states(node):
        return ManagerProblem(
            "The fabric manager needs the ib_umad module, which is not loaded",
            evidence=["/proc/modules: no ib_umad"],
            fix=f"modprobe ib_umad && echo ib_umad > /etc/modules-load.d/ib_umad.conf. Then: {restart}",
            code=PREREQUISITE,
            heals=True,
        )
    if which(root, "nvlsm", NVLSM_PATH) or processes(node, "nvlsm"):
        return None
    install = "Install the nvlsm package from NVIDIA's repository"
    if root.is_nested or not package_manager(root):
        install = "Use an image that holds nvlsm"
    return ManagerProblem(
        "The fabric manager needs nvlsm, which is not installed",
        evidence=[f"no {root.show('/opt/nvidia/nvlsm/sbin/nvlsm')}, and no such process"],
        fix=f"{install}. Then: {restart}",
        code=PREREQUISITE,
    )


def _stopped(root: Root, program: str) -> ManagerProblem:
    """Return the problem of a fabric manager that is installed and does not run."""
    fix = f"systemctl enable --now {SERVICE}. If it stops again, see why with: journalctl -u {SERVICE}"
    if root.is_nested:
        fix = RESTART_DRIVER_POD
    evidence = [f"{root.show(program)} is installed, but no such process runs"]
    return ManagerProblem("The fabric manager is not running", evidence=evidence, fix=fix, code=STOPPED, heals=True)


def _install(root: Root, version: str) -> str:
    """Return the fix that installs this version and, on a host, starts it."""
    fix = install_fabric_manager(root, version)
    if package_manager(root) and not root.is_nested:
        fix += f", then: systemctl enable --now {SERVICE}"
    return fix

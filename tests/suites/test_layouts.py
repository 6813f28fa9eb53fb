"""Every way to install the driver that we know passes all validators, without a warning."""

import pytest

from gpuvalidate.node.kernel.module_rules import LOCKDOWN, SECURE_BOOT
from tests.support import elf
from tests.support.node import B200, CONTAINERD_CONFIG, DRIVER_CONTAINER, RTX5090
from tests.support.platforms import (
    debian,
    gke,
    jetson,
    move_modules,
    real_bottlerocket,
    real_talos,
    real_talos_1_11,
    wsl2,
)


def without_containers(node):
    node.without_containerd()
    node.remove("/usr/bin/runc")
    node.without_toolkit()


def ubuntu_dkms(node):
    move_modules(node.healthy(kernel="6.8.0-45-generic"), "updates/dkms/nvidia{}.ko.zst")
    node.os_release("ubuntu", "24.04", "debian")
    node.link(f"/var/lib/dkms/nvidia/kernel-{node.kernel}-x86_64", f"{node.version}/{node.kernel}/x86_64")
    node.write("/usr/lib/modules/6.8.0-99-generic/modules.dep")  # what a purged kernel leaves


def ubuntu_prebuilt_under_secure_boot(node):
    move_modules(node.healthy(kernel="5.15.0-119-generic"), "kernel/nvidia-550srv/nvidia{}.ko")
    node.os_release("ubuntu", "22.04", "debian")
    node.write(SECURE_BOOT, b"\6\0\0\0\1")
    node.write(LOCKDOWN, "none [integrity] confidentiality\n")
    node.log("Loading of unsigned module is rejected")
    node.log("Lockdown: swapper/0: hibernation is restricted; see man kernel_lockdown.7")


def rhel(node):
    node.healthy(centos7=True, kernel="3.10.0-1160.119.1.el7.x86_64")
    move_modules(node, "weak-updates/drivers/video/nvidia/nvidia{}.ko.xz")
    for name in ("vmlinuz-3.10.0-1160.el7.x86_64", "vmlinuz-0-rescue-9f2c"):
        node.write(f"/boot/{name}", "kernel")


def runfile_without_containers(node):
    move_modules(node.healthy(), "kernel/drivers/video/nvidia{}.ko")
    node.program("/usr/bin/nvidia-uninstall")
    without_containers(node)


def gke_on_ubuntu(node):
    gke(node, "ubuntu")


def bottlerocket(node):
    node.healthy(libdir="/usr/lib/nvidia/tesla", bindir="/usr/libexec/nvidia/tesla/bin")
    node.write("/etc/ld.so.conf.d/nvidia.conf", f"{node.libdir}\n")
    node.ldconfig()
    node.remove("/boot", "/usr/bin/sh")
    node.os_release("bottlerocket")


def talos(node):
    move_modules(node.healthy(libdir="/usr/local/glibc/usr/lib", bindir="/usr/local/bin"), "extras/nvidia{}.ko")
    node.write("/etc/ld.so.conf.d/nvidia.conf", f"{node.libdir}\n")
    node.ldconfig()
    node.copy(node / "/etc/ld.so.cache", "/usr/local/glibc/etc/ld.so.cache")
    node.remove("/boot", "/run/systemd", "/usr/lib/systemd", "/usr/bin/systemctl", "/usr/bin/sh")
    node.process(1, "/sbin/init")
    node.replace(CONTAINERD_CONFIG, "SystemdCgroup = true", "SystemdCgroup = false")
    node.os_release("talos")


def flatcar(node):
    home = f"/opt/nvidia/{node.version}/6.6.43-flatcar"
    move_modules(node.healthy(kernel="6.6.43-flatcar", libdir=f"{home}/usr/lib64", bindir="/opt/bin"), "")
    node.link("/opt/nvidia/current", home)
    node.write("/etc/ld.so.conf.d/nvidia.conf", "/opt/nvidia/current/usr/lib64\n")
    node.ldconfig()
    node.os_release("flatcar", like="coreos")


def nixos(node):
    store = "/nix/store/0c9q-nvidia-x11"
    node.healthy(libdir=f"{store}/lib", bindir="/run/booted-system/sw/bin")
    move_modules(node, "kernel/drivers/video/nvidia{}.ko.xz", "/run/booted-system/kernel-modules/lib/modules")
    for file in (node / node.libdir).iterdir():
        node.link(f"/run/opengl-driver/lib/{file.name}", f"{node.libdir}/{file.name}")
    without_containers(node)
    node.remove("/etc/ld.so.cache", "/usr/lib/modules")
    node.os_release("nixos")


def driver_container(node):
    node.under_operator()
    node.write("/boot/vmlinuz-6.1.0-30-amd64", "kernel")
    node.write("/etc/modprobe.d/host.conf", "blacklist nvidia\n")


def flatcar_driver_container(node):
    node.under_operator(f"{DRIVER_CONTAINER}/opt/nvidia/{node.version}/lib/modules/{node.kernel}")
    node.os_release("flatcar")


def host_driver_under_the_operator(node):
    node.healthy().mkdir(DRIVER_CONTAINER, "/run/nvidia/validations")


def one_passed_through_one_excluded_and_a_display_card(node):
    node.healthy()
    node.pci("0000:90:00.0", node.model.device_id)
    node.bind("0000:90:00.0", "vfio-pci")
    node.pci("0000:91:00.0", node.model.device_id)
    node.bind("0000:91:00.0", "nvidia")
    node.write("/proc/driver/nvidia/gpus/0000:91:00.0/information", "Model: T4\nDevice Minor: 2\nGPU Excluded: Yes\n")
    node.pci("0000:92:00.0", 0x128B, 0x030000)
    node.pci("0000:92:00.1", 0x0E0F, 0x040300)
    node.log(
        "NVRM: The NVIDIA GeForce GT 710 GPU installed in this system is supported through the NVIDIA 470.xx Legacy"
    )
    return ["--expect-gpus", "2"]


def passthrough_host(node):
    node.system()
    node.machine()
    node.ldconfig()
    for address in node.addresses:
        node.bind(address, "vfio-pci")
    return ["--expect-gpus", "2"]


def a_gpu_and_driver_of_the_future(node):
    node.healthy(model=RTX5090._replace(name="NVIDIA X900", device_id=0x4A01, sm=140), version="700.10")


def blackwell(node):
    node.healthy(model=B200._replace(name="NVIDIA RTX PRO 6000", device_id=0x2BB5, sm=120), version="580.65.06")


def aarch64(node):
    """Only the ELF headers say so: nothing of it can run here."""
    node.healthy(libdir="/usr/lib/aarch64-linux-gnu")
    without_containers(node)
    node.write("/etc/ld.so.conf.d/aarch64.conf", f"{node.libdir}\n")
    node.ldconfig()
    for path in [path for path in (node / "/usr").rglob("*") if path.is_file() and not path.is_symlink()]:
        with path.open("r+b") as file:
            if file.read(18).startswith(b"\x7fELF"):
                file.write((183).to_bytes(2, "little"))
    cache = (node / "/etc/ld.so.cache").read_bytes()
    node.write("/etc/ld.so.cache", cache.replace(b"\x03\x03\0\0", b"\x03\x0a\0\0"))
    return [] if elf.TRIPLET.startswith("aarch64") else ["--skip", "cuda,health,driver.nvml,driver.gpus-start"]


LAYOUTS = [
    *(ubuntu_dkms, ubuntu_prebuilt_under_secure_boot, debian, rhel, runfile_without_containers, aarch64),
    *(gke, gke_on_ubuntu, bottlerocket, talos, flatcar, nixos, wsl2, jetson),
    *(real_bottlerocket, real_talos, real_talos_1_11),
    *(driver_container, flatcar_driver_container, host_driver_under_the_operator),
    *(one_passed_through_one_excluded_and_a_display_card, passthrough_host, a_gpu_and_driver_of_the_future, blackwell),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_healthy_node_passes(node, validate, layout):
    outcome = validate(node, *(layout(node) or ()))
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome


@pytest.mark.parametrize(
    "hidden",
    [
        ["/sys/bus/pci"],
        ["/sys"],
        ["/proc/driver/nvidia"],
        ["/proc/driver/nvidia", "/sys/module"],
        ["/proc/driver", "/sys", "/proc/modules", "/proc/devices", "/dev/kmsg"],
    ],
    ids=" ".join,
)
def test_a_container_in_a_sandbox_passes(node, validate, hidden):
    without_containers(node.healthy())
    node.remove(*hidden, "/usr/lib/modules", "/usr/lib/firmware", "/boot", "/dev/char")
    outcome = validate(node, "--scope", "container", "--expect-gpus", "2", "--expect-driver", "550")
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome
    assert [outcome.check(name)["status"] for name in ("driver.nvml", "cuda.init")] == ["passed"] * 2

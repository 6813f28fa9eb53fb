"""Simulated nodes of platforms that bring their own driver.

Bottlerocket and Talos follow those projects' packaging. Their loader is this machine's, which finds libc through
ld.so.cache; tests/node/test_loader.py covers the directories that their own loaders have compiled in.
"""

import platform
from pathlib import Path

from tests.support import elf
from tests.support.node import CONTAINERD_CONFIG, MULTIARCH, TOOLKIT_CONFIG

KUBELET = ("/usr/bin/kubelet", "--container-runtime-endpoint=unix:///run/containerd/containerd.sock")
WITHOUT_CRI = 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n'


def move_modules(node, pattern, tree=""):
    """Where `pattern`, such as extra/{}.ko.xz, puts nvidia.ko and the others. Their content is opaque."""
    node.remove(f"/usr/lib/modules/{node.kernel}")
    tree = f"{tree or '/usr/lib/modules'}/{node.kernel}"
    files = [pattern.format(suffix) for suffix in ("", "-uvm", "-modeset")] if pattern else []
    for file in files:
        node.write(f"{tree}/{file}", "packed")
    node.write(f"{tree}/modules.dep", "".join(f"{file}:\n" for file in files))


def without_gpus_on_the_bus(node, folder, marker):
    """WSL2 and Jetson: no module in the usual sense, and libraries whose names hold no version."""
    node.set(gpus=0, libdir=folder).system()
    node.machine()
    node.set(gpus=1).userspace()
    for link in (node / folder).glob("*.so.[0-9]"):
        link.resolve().rename(f"{link}.1")
        node.link(f"{folder}/{link.name}", f"{link.name}.1")
    node.write("/etc/ld.so.conf.d/nvidia.conf", f"{folder}\n")
    node.ldconfig()
    node.mknod(marker, 10, 127) if marker.startswith("/dev") else node.write(marker, "# R36 (release)\n")


def debian(node):
    """Debian's own packages rename the modules, and link a few of the libraries onto the loader's path."""
    node.healthy(libdir=f"{MULTIARCH}/nvidia/current")
    move_modules(node, "updates/dkms/nvidia-current{}.ko.xz")
    node.write("/etc/modprobe.d/nvidia.conf", "install nvidia modprobe -i nvidia-current $CMDLINE_OPTS\n")
    for soname in ("libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1"):
        node.link(f"/etc/alternatives/nvidia--{soname}", f"{node.libs}/{soname}")
        node.link(f"{MULTIARCH}/{soname}", f"/etc/alternatives/nvidia--{soname}")
    node.ldconfig()


def gke(node, system="cos"):
    node.healthy(libdir="/home/kubernetes/bin/nvidia/lib64", bindir="/home/kubernetes/bin/nvidia/bin")
    move_modules(node, "")
    node.without_toolkit()
    node.write(CONTAINERD_CONFIG, "version = 2\n")
    node.os_release(system)


def wsl2(node):
    node.bindir = "/usr/lib/wsl/lib"
    without_gpus_on_the_bus(node, "/usr/lib/wsl/lib", "/dev/dxg")
    node.pci("0000:30:00.0", 0x008E, vendor=0x1414)


def jetson(node):
    without_gpus_on_the_bus(node, "/usr/lib/aarch64-linux-gnu/nvidia", "/etc/nv_tegra_release")
    node.remove("/usr/bin/nvidia-*")
    node.pci("0000:01:00.0", 0x229E, 0x060400)  # a bridge of NVIDIA's
    node.load("nvgpu")


def _move_system_libraries(node, folder):
    """Move glibc and the toolkit's libraries, and leave only a link to the loader in /usr/lib, which is /lib64."""
    node.mkdir(folder)
    for file in list((node / MULTIARCH).iterdir()):
        file.rename(node / folder / file.name)
    node.remove(MULTIARCH, "/usr/lib64", "/etc/ld.so.conf.d")
    node.link("/usr/lib64", "lib")
    loader = Path(elf.LOADER).name
    if folder != "/usr/lib":
        node.link(f"/usr/lib/{loader}", f"{folder}/{loader}")


def _bottlerocket_engine(node):
    """nvidia-oci adds the hook in place of nvidia-container-runtime. A second containerd runs host containers."""
    node.remove("/usr/bin/nvidia-container-runtime")
    node.program("/usr/bin/nvidia-oci")
    node.containerd("nvidia-oci")
    node.write(TOOLKIT_CONFIG, '[nvidia-container-cli]\nroot = "/"\nldconfig = "@/sbin/ldconfig"\n')
    node.write(
        "/etc/host-containerd/config.toml", WITHOUT_CRI + '[grpc]\naddress = "/run/host-containerd/containerd.sock"\n'
    )
    node.socket("/run/host-containerd/containerd.sock")
    node.process(700, "/usr/bin/containerd", "--config", "/etc/host-containerd/config.toml")
    node.process(900, *KUBELET)


def _talos_engine(node):
    """The toolkit is in /usr/local/bin, and nvidia is not the default runtime. The first containerd is Talos's own."""
    for program in list((node / "/usr/bin").glob("nvidia-c*")):
        program.rename(node / "/usr/local/bin" / program.name)
    node.remove("/etc/nvidia-container-runtime")
    node.containerd("/usr/local/bin/nvidia-container-runtime", "/etc/cri/conf.d/cri.toml")
    node.replace("/etc/cri/conf.d/cri.toml", 'default_runtime_name = "nvidia"', "")
    node.replace("/etc/cri/conf.d/cri.toml", "SystemdCgroup = true", "")
    node.write("/etc/cri/containerd.toml", 'version = 2\nimports = ["/etc/cri/conf.d/cri.toml"]\n')
    node.process(
        810, "/bin/containerd", "--address", "/run/containerd/containerd.sock", "--config", "/etc/cri/containerd.toml"
    )
    node.write(CONTAINERD_CONFIG, WITHOUT_CRI)
    node.socket("/system/run/containerd/containerd.sock")
    node.process(700, "/bin/containerd", "--address", "/system/run/containerd/containerd.sock")
    node.process(900, *KUBELET)


def real_bottlerocket(node):
    """/usr is a link into a sys-root, there is no shell, and the modules are linked together at boot."""
    node.healthy(libdir="/usr/lib/nvidia/tesla", bindir="/usr/libexec/nvidia/tesla/bin")
    move_modules(node, "kernel/drivers/extra/video/nvidia/tesla/nvidia{}.ko")
    _bottlerocket_engine(node)
    _move_system_libraries(node, "/usr/lib")
    node.program("/usr/bin/nvidia-modprobe", mode=0o4755)
    node.remove("/usr/bin/sh", f"{node.libdir}/libcuda.so")
    node.library(f"{node.libdir}/libEGL.so.{node.version}", "libEGL.so.1", link=False)
    node.library(f"{node.libdir}/libnvidia-pkcs11.so.{node.version}", needed=["libcrypto.so.1.1"])
    node.write("/etc/ld.so.conf", "include ld.so.conf.d/*.conf\n")
    node.write("/etc/ld.so.conf.d/nvidia-tesla.conf", f"{node.libdir}/\n")
    sys_root = f"{platform.machine()}-bottlerocket-linux-gnu/sys-root"
    node.mkdir(sys_root)
    (node / "/usr").rename(node / sys_root / "usr")
    node.link("/usr", f"./{sys_root}/usr")
    node.write("/usr/lib/os-release", "ID=bottlerocket\nVARIANT_ID=aws-k8s-1.31-nvidia\nVERSION_ID=1.29.0\n")
    node.link("/etc/os-release", "../usr/lib/os-release")
    node.ldconfig()


def real_talos(node, libdir="/usr/local/lib"):
    """A musl system without systemd or a shell. Extensions add glibc and the driver below /usr/local."""
    node.healthy(libdir=libdir, bindir="/usr/local/bin")
    move_modules(node, "extras/nvidia{}.ko")
    _talos_engine(node)
    _move_system_libraries(node, libdir)
    node.library(f"/usr/lib/ld-musl-{platform.machine()}.so.1", "libc.so")
    node.program("/usr/local/bin/nvidia-modprobe", mode=0o4755)
    node.remove("/boot", "/run/systemd", "/usr/lib/systemd", "/usr/bin/systemctl", "/usr/bin/sh", "/dev/char/*")
    node.process(1, "/sbin/init")
    node.write("/etc/ld.so.conf", f"{libdir}\n")
    node.os_release("talos", "v1.13.0")
    node.ldconfig()


def real_talos_1_11(node):
    """Its glibc has the prefix /usr/local/glibc, and each toolkit program is behind one compiled wrapper."""
    real_talos(node, "/usr/local/glibc/usr/lib")
    node.link("/usr/local/glibc/lib", "usr/lib/")
    node.copy(node / "/etc/ld.so.cache", "/usr/local/glibc/etc/ld.so.cache")
    node.remove("/etc/ld.so.conf")
    for program in list((node / "/usr/local/bin").glob("nvidia-c*")):
        if program.name != "nvidia-container-cli":
            program.rename(f"{program}.real")
            node.link(f"/usr/local/bin/{program.name}", "nvidia-container-runtime-wrapper")
    node.program("/usr/local/bin/nvidia-container-runtime-wrapper", "NVIDIA Container Toolkit version 1.17.8")
    node.copy(elf.ldconfig(), "/usr/local/glibc/sbin/ldconfig")
    node.write(
        "/usr/local/etc/nvidia-container-runtime/config.toml",
        '[nvidia-container-cli]\nldcache = "/usr/local/glibc/etc/ld.so.cache"\n'
        'ldconfig = "@/usr/local/glibc/sbin/ldconfig"\nload-kmods = false\n',
    )
    node.os_release("talos", "v1.11.0")

"""A booted machine with GPUs on its bus: /proc, /sys and the kernel log."""

import os
from typing import NamedTuple

from tests.support.tree import BOOTED, UPTIME, Tree


class Model(NamedTuple):
    name: str
    device_id: int
    sm: int


K80 = Model("Tesla K80", 0x102D, 37)
P4 = Model("Tesla P4", 0x1BB3, 61)
V100 = Model("Tesla V100-SXM2-16GB", 0x1DB1, 70)
T4 = Model("Tesla T4", 0x1EB8, 75)
A100 = Model("NVIDIA A100-SXM4-80GB", 0x20B2, 80)
L4 = Model("NVIDIA L4", 0x27B8, 89)
H100 = Model("NVIDIA H100 80GB HBM3", 0x2330, 90)
B200 = Model("NVIDIA B200", 0x2901, 100)
RTX5090 = Model("NVIDIA GeForce RTX 5090", 0x2B85, 120)

HOST_NAMESPACES = {"pid": 4026531836, "user": 4026531837, "mnt": 4026531841}


class Machine(Tree):
    hostname = "gpu-7"
    kernel = "6.1.0-28-amd64"
    model = T4
    gpus = 2

    @property
    def addresses(self):
        """0000:1a:00.0, 0000:28:00.0, ...: the stand-in libraries count in the same way."""
        return [f"0000:{0x1A + 0x0E * index:02x}:00.0" for index in range(self.gpus)]

    def uuid(self, index, instance=None):
        kind, number = ("GPU", 0) if instance is None else ("MIG", instance + 1)
        return f"{kind}-c0ffee00-1d2e-4f30-9a4b-{number:06x}{index + 1:06x}"

    def log(self, message, seconds=None, facility=0):
        """Add a kernel log record, `seconds` after boot. A line break in it is escaped as the kernel does."""
        number = self.read("/dev/kmsg").count("\n")
        when = int((number if seconds is None else seconds) * 1e6)
        self.append("/dev/kmsg", f"{facility * 8 + 4},{number},{when},-;" + message.replace("\n", "\\x0a") + "\n")

    def process(self, pid, *argv, uid=0, host=True, environ=(), cgroup="", started=10, state="S"):
        """A process that began `started` seconds after boot; with host=False, in a container's namespaces."""
        home, name, parent = f"/proc/{pid}", os.path.basename(argv[0])[:15], min(pid - 1, 1)
        fields = [pid, f"({name})", state, parent, *[0] * 17, int(started * 100), *[0] * 30]
        status = {"Name": name, "State": state, "Pid": pid, "PPid": parent, "Uid": "\t".join([str(uid)] * 4)}
        status["NSpid"] = pid if host else f"{pid}\t1"
        cgroup = cgroup or (f"/system.slice/{name}.service" if parent else "/init.scope")
        variables = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", **dict(environ)}
        self.write(f"{home}/comm", f"{name}\n")
        self.write(f"{home}/cmdline", "".join(f"{word}\0" for word in argv))
        self.write(f"{home}/environ", "".join(f"{key}={value}\0" for key, value in variables.items()))
        self.write(f"{home}/stat", " ".join(map(str, fields)) + "\n")
        self.write(f"{home}/status", "".join(f"{key}:\t{value}\n" for key, value in status.items()))
        self.write(f"{home}/cgroup", f"1:name=systemd:{cgroup}\n" if self.centos7 else f"0::{cgroup}\n")
        for link, target in {"exe": os.path.join("/usr/bin", argv[0]), "root": "/", "cwd": "/"}.items():
            self.link(f"{home}/{link}", target)
        for kind, inode in HOST_NAMESPACES.items():
            self.link(f"{home}/ns/{kind}", f"{kind}:[{inode if host or kind == 'user' else inode + 1000}]")

    def mount(self, path, kind, options="rw"):
        number = 20 + self.read("/proc/mounts").count("\n")
        self.append("/proc/mounts", f"{kind} {path} {kind} {options} 0 0\n")
        self.append("/proc/1/mountinfo", f"{number} 20 0:{number} / {path} rw - {kind} {kind} {options}\n")

    def pci_folder(self, address):
        return f"/sys/devices/pci0000:00/{address}"

    def pci(self, address, device, pci_class=0x030200, vendor=0x10DE, **files):
        """A PCI function. Keywords replace or add files, such as current_link_width="8"."""
        bus = int(address.split(":")[1], 16)
        windows = [(0xC0000000 + (bus << 20), 1 << 20, 0x40200), ((bus + 1) << 36, 1 << 28, 0x14220C)]
        resources = [(start, start + size - 1, flags) for start, size, flags in windows] + [(0, 0, 0)] * 11
        defaults = {"vendor": f"0x{vendor:04x}", "device": f"0x{device:04x}", "class": f"0x{pci_class:06x}"}
        defaults["driver_override"] = "(null)"
        defaults["resource"] = "\n".join(" ".join(f"0x{value:016x}" for value in row) for row in resources)
        for kind in ("current", "max"):
            defaults |= {f"{kind}_link_width": "16", f"{kind}_link_speed": "16.0 GT/s PCIe"}
        for name, value in (defaults | files).items():
            self.write(f"{self.pci_folder(address)}/{name}", f"{value}\n")
        self.write(f"{self.pci_folder(address)}/config", (device << 16 | vendor).to_bytes(64, "little"))
        self.link(f"/sys/bus/pci/devices/{address}", "../../.." + self.pci_folder(address).removeprefix("/sys"))

    def bind(self, address, driver):
        folder = self.pci_folder(address)
        self.link(f"{folder}/driver", f"../../../bus/pci/drivers/{driver}")
        self.link(f"/sys/bus/pci/drivers/{driver}/{address}", "../../../.." + folder.removeprefix("/sys"))

    def register(self, *majors):
        """Add lines such as "195 nvidia" to the character devices in /proc/devices."""
        self.replace("/proc/devices", "\nBlock", "".join(f"{line}\n" for line in majors) + "\nBlock")

    def load(self, module, *majors, version="", taints="", state="Live"):
        self.append("/proc/modules", f"{module} 262144 0 - {state} 0x{0:016x}{taints and f' ({taints})'}\n")
        for name, value in {"initstate": "live", "refcnt": "0", "version": version}.items():
            if value:
                self.write(f"/sys/module/{module}/{name}", f"{value}\n")
        if majors:
            self.register(*majors)

    def machine(self):
        """A kernel and systemd that have booted, and GPUs that no driver holds."""
        files = {
            "/etc/hostname": f"{self.hostname}\n",
            "/etc/group": "root:x:0:\nvideo:x:44:\n",
            "/proc/sys/kernel/hostname": f"{self.hostname}\n",
            "/proc/sys/kernel/modules_disabled": "0\n",
            "/proc/sys/kernel/osrelease": f"{self.kernel}\n",
            "/proc/sys/kernel/random/boot_id": "0b007ed0-52aa-4c1e-8f63-d41c09e7a5b2\n",
            "/proc/sys/net/core/bpf_jit_harden": "0\n",
            "/proc/version": f"Linux version {self.kernel} #1 SMP\n",
            "/proc/cmdline": "root=/dev/vda1 ro\n",
            "/proc/uptime": f"{UPTIME}.00 {UPTIME}.00\n",
            "/proc/stat": f"cpu  1 0 1 1 0 0 0 0 0 0\nbtime {BOOTED}\n",
            "/proc/modules": f"ext4 983040 1 - Live 0x{0:016x}\n",
            "/proc/devices": "Character devices:\n  1 mem\n\nBlock devices:\n254 virtblk\n",
            "/proc/mounts": "",
            "/proc/1/mountinfo": "",
            "/dev/kmsg": f"5,0,0,-;Linux version {self.kernel}\n",
            f"/boot/vmlinuz-{self.kernel}": "kernel",
            f"/usr/lib/modules/{self.kernel}/modules.dep": "",
        }
        for path, content in files.items():
            self.write(path, content)
        self.mkdir("/run/systemd/system", "/dev/char", "/etc/modprobe.d", "/sys/module")
        self.link("/var/run", "../run")
        self.link("/proc/1/mounts", "../mounts")
        self.mknod("/dev/null", 1, 3)
        for path, kind in {"/": "ext4", "/proc": "proc", "/sys": "sysfs", "/dev": "devtmpfs", "/run": "tmpfs"}.items():
            self.mount(path, kind)
        if self.centos7:
            self.mount("/sys/fs/cgroup/devices", "cgroup", "rw,devices")
            self.write("/sys/fs/cgroup/devices/devices.list", "a *:* rwm\n")
        else:
            self.mount("/sys/fs/cgroup", "cgroup2")
            self.write("/sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory pids\n")
        self.program("/usr/sbin/modprobe")
        for path in ("/usr/bin/systemctl", "/usr/lib/systemd/systemd"):
            self.program(path, "systemd 219" if self.centos7 else "systemd 252")
        self.process(1, "/usr/lib/systemd/systemd", started=0)
        self.pci("0000:00:00.0", 0x29C0, 0x060000, vendor=0x8086)
        for address in self.addresses:
            self.pci(address, self.model.device_id)

"""NVIDIA's driver on a simulated machine: modules, device files and libraries."""

from tests.support import elf, parts
from tests.support.machine import Machine

UVM_MAJOR, CAPS_MAJOR, NVSWITCH_MAJOR = 509, 235, 236
CUDA_SINCE = {0: 11040, 525: 12000, 535: 12020, 550: 12040, 560: 12060, 570: 12080, 580: 13000, 590: 13010}
MODULES = ("nvidia", "nvidia-uvm", "nvidia-modeset")
OTHER_LIBRARIES = ("libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4", "libnvidia-cfg.so.1", "libEGL_nvidia.so.0")


class Driver(Machine):
    version = "550.90.12"
    driver_root = ""
    libdir = ""  # the system's own unless set
    bindir = "/usr/bin"
    proprietary = False  # from branch 570 on the module is the open one, unless this is set

    @property
    def branch(self):
        return int(self.version.partition(".")[0])

    @property
    def open_module(self):
        return self.branch >= 570 and not self.proprietary

    @property
    def libs(self):
        """The folder that holds the driver's libraries."""
        return self.driver_root + (self.libdir or self.system_libdir)

    def module_files(self, folder="", kernel="", version="", names=MODULES, depends=""):
        kernel = kernel or self.kernel
        folder = folder or f"{self.driver_root}/usr/lib/modules/{kernel}"
        info = {"version": version or self.version, "vermagic": f"{kernel} SMP preempt mod_unload"}
        info["license"] = "Dual MIT/GPL" if self.open_module else "NVIDIA"
        info["depends"] = depends
        self.write(f"{folder}/modules.dep")
        for name in names:
            file = f"updates/dkms/{name}.ko"
            self.write(f"{folder}/{file}", elf.kernel_module(name=name.replace("-", "_"), **info).read_bytes())
            self.append(f"{folder}/modules.dep", f"{file}:{'' if name == 'nvidia' else ' updates/dkms/nvidia.ko'}\n")

    def firmware(self, version=""):
        for chip in ("tu10x", "ga10x"):
            self.write(f"{self.driver_root}/usr/lib/firmware/nvidia/{version or self.version}/gsp_{chip}.bin", "gsp")

    def begin_loading(self):
        """The module's first line, at each attempt that gets as far as its own code."""
        self.log("nvidia-nvlink: Nvlink Core is being initialized, major device number 243")

    def load_driver(self, uvm=True):
        """What the kernel shows once the modules are loaded and hold the GPUs."""
        built = {"version": self.version, "taints": "OE" if self.open_module else "POE"}
        names = ("nvidia", "nvidia-modeset", "nvidiactl") if self.branch >= 545 else ("nvidia-frontend",)
        self.load("nvidia", *(f"195 {name}" for name in names), f"{CAPS_MAJOR} nvidia-caps", **built)
        self.load("nvidia_modeset", **built)
        if uvm:
            self.load("nvidia_uvm", f"{UVM_MAJOR} nvidia-uvm", **built)
        flavour = "Open Kernel Module for x86_64" if self.open_module else "x86_64 Kernel Module"
        banner = f"NVRM version: NVIDIA UNIX {flavour}  {self.version}  Tue Sep  3 09:14:27 UTC 2024"
        self.begin_loading()
        self.log(banner.replace("NVRM version:", "NVRM: loading"))
        self.write("/proc/driver/nvidia/version", f"{banner}\nGCC version:  gcc version 12.2.0 (GCC)\n")
        parameters = "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n"
        self.write("/proc/driver/nvidia/params", parameters)
        self.write("/proc/driver/nvidia-caps/mig-minors", "config 1\nmonitor 2\n")
        for index, address in enumerate(self.addresses):
            self.bind(address, "nvidia")
            fields = {"Model": self.model.name, "GPU UUID": self.uuid(index), "Video BIOS": "90.04.b4.00.04"}
            fields |= {"Bus Type": "PCIe", "Bus Location": address, "Device Minor": index, "GPU Excluded": "No"}
            text = "".join(f"{key}: \t {value}\n" for key, value in fields.items())
            self.write(f"/proc/driver/nvidia/gpus/{address}/information", text)

    def device_numbers(self, uvm=True):
        numbers = {f"nvidia{index}": (195, index) for index in range(self.gpus)}
        numbers.update({"nvidia-modeset": (195, 254), "nvidiactl": (195, 255)})
        if uvm:
            numbers.update({"nvidia-uvm": (UVM_MAJOR, 0), "nvidia-uvm-tools": (UVM_MAJOR, 1)})
        return numbers

    def devices(self, root="", uvm=True):
        for name, numbers in self.device_numbers(uvm).items():
            self.mknod(f"{root}/dev/{name}", *numbers)

    def dev_char(self, dev="..", uvm=True):
        for name, (major, minor) in self.device_numbers(uvm).items():
            self.link(f"/dev/char/{major}:{minor}", f"{dev}/{name}")

    def nvswitches(self, count=4):
        self.register(f"{NVSWITCH_MAJOR} nvidia-nvswitch")
        for name, minor in {"ctl": 255, **{index: index for index in range(count)}}.items():
            self.mknod(f"{self.driver_root}/dev/nvidia-nvswitch{name}", NVSWITCH_MAJOR, minor)
            self.link(f"/dev/char/{NVSWITCH_MAJOR}:{minor}", f"{self.driver_root}/dev/nvidia-nvswitch{name}")
        for address in (f"0000:e{index}:00.0" for index in range(count)):
            self.pci(address, 0x22A3 if self.model.sm >= 90 else 0x1AF1, 0x068000)
            self.bind(address, "nvidia-nvswitch")
            self.mkdir(f"/proc/driver/nvidia-nvswitch/devices/{address}")

    def _standin(self, source, soname, version, folder, size, without, behaviour):
        text = elf.source_of(source)
        for key in behaviour:
            assert key == "trace" or key.removeprefix("nvmlDevice") in text, f"{source} has no behaviour {key}"
        version, folder = version or self.version, folder or self.libs
        cuda = max(cuda for branch, cuda in CUDA_SINCE.items() if branch <= int(version.partition(".")[0]))
        facts = {"version": version, "cuda": cuda, "gpus": self.gpus, "model": self.model.name}
        facts |= {"device_id": self.model.device_id, "sm": self.model.sm}
        data = elf.behaving(elf.library(soname, text), facts | behaviour)
        for symbol in without:
            data = data.replace(f"\0{symbol}\0".encode(), f"\0{symbol.upper()}\0".encode())
        file = soname.removesuffix("1") + version
        self.write(f"{folder}/{file}", data, 0o755, size)
        self.link(f"{folder}/{soname}", file)

    def nvml(self, version="", folder="", without=(), **behaviour):
        """Install libnvidia-ml, lacking the symbols in `without`. standins/nvml.c has the behaviours. For example:

        init=18, init="hang", gpus=1, lost={1: True}, ecc_errors={0: 4}, nvmlDeviceGetUUID={1: 999}
        """
        self._standin("nvml.c", "libnvidia-ml.so.1", version, folder, 2 << 20, without, behaviour)

    def cuda(self, version="", folder="", without=(), size=28 << 20, **behaviour):
        """Install libcuda. For example: init=802, wrong_result={1: True}, cuLaunchKernel="crash"."""
        self._standin("cuda.c", "libcuda.so.1", version, folder, size, without, behaviour)
        self.link(f"{folder or self.libs}/libcuda.so", "libcuda.so.1")

    def cuda_stub(self, folder="/usr/local/cuda/lib64/stubs"):
        """The CUDA toolkit's link-time stub, and the SONAME link that people add to it."""
        self.library(f"{folder}/libcuda.so", "libcuda.so.1", "int cuInit(unsigned flags) { return 34; }")

    def userspace(self, version=""):
        self.nvml(version)
        self.cuda(version)
        for soname in OTHER_LIBRARIES:
            self.library(f"{self.libs}/{soname.rpartition('.')[0]}.{version or self.version}", soname)
        self.copy(elf.compiled(elf.source_of("smi.c"), "-ldl"), f"{self.driver_root}{self.bindir}/nvidia-smi")
        self.program(f"{self.driver_root}{self.bindir}/nvidia-persistenced")

    def real_userspace(self, branch=535):
        """NVIDIA's own libraries and nvidia-smi, whose version is parts.nvidia_version(branch)."""
        for file in parts.nvidia(branch).iterdir():
            if file.is_symlink():
                self.link(f"{self.libs}/{file.name}", str(file.readlink()))
            else:
                self.copy(file, f"{self.libs if '.so' in file.name else self.driver_root + self.bindir}/{file.name}")

"""Why the driver is not up."""

import pytest

from gpuvalidate.node.kernel.modinfo import SIGNATURE
from gpuvalidate.node.kernel.module_rules import LOCKDOWN, SECURE_BOOT
from gpuvalidate.node.probes.probe import Probe
from tests.support.node import BOOTED, DRIVER_CONTAINER, K80, RTX5090, V100
from tests.support.twins import twins

OLDER, NEWER = "6.1.0-9-amd64", "6.1.0-30-amd64"
FIRST, SECOND = "0000:1a:00.0", "0000:28:00.0"
LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.12  Tue Sep  3 09:14:27 UTC 2024"
CUDA_REPOSITORY = "/etc/apt/sources.list.d/cuda.list"
KERNEL_SIDE = ("--only", "driver")


@pytest.fixture(autouse=True)
def _probes_may_open_the_devices(monkeypatch):
    """Without root a probe meets our own /dev, which has none, and would rightly leave a missing GPU undecided."""
    monkeypatch.setattr(Probe, "refused_devices", lambda probe: {})


def modules(node, kernel=""):
    return f"/usr/lib/modules/{kernel or node.kernel}"


def without_modules(node):
    node.remove(f"{modules(node)}/updates")
    node.write(f"{modules(node)}/modules.dep")


def secure_boot(node, lockdown="none [integrity] confidentiality"):
    node.write(SECURE_BOOT, b"\6\0\0\0\1")
    node.write(LOCKDOWN, lockdown)


def sign(node, kernel=""):
    node.append(f"{modules(node, kernel)}/updates/dkms/nvidia.ko", SIGNATURE.decode())


def newer_kernel(node, **module):
    node.write(f"/boot/vmlinuz-{NEWER}", "kernel")
    node.module_files(kernel=NEWER, **module)


def rebooted_under_operator(node):
    node.under_operator()
    node.remove("/run/nvidia/*", "/proc/driver", "/sys/module/*", "/sys/devices/*/*/driver", "/dev/char/*")
    node.machine()


def without_bar1(node, address):
    rows = node.read(path := f"{node.pci_folder(address)}/resource").splitlines()
    node.write(path, "\n".join([rows[0], rows[-1], *rows[2:]]) + "\n")


@twins("driver.no-gpu", clues=["No NVIDIA GPU"])
def test_no_gpu(node, broken):
    node.installed(gpus=0) if broken else node.healthy(gpus=1)


@twins("driver.module-not-loaded", clues=["not loaded"], fix="modprobe nvidia")
def test_not_loaded(node, broken):
    node.installed() if broken else node.healthy()


@twins("driver.module-not-loaded", clues=["still loading"], fix="--wait")
def test_still_loading(node, broken):
    node.healthy()
    if broken:
        node.replace("/proc/modules", "nvidia 262144 0 - Live", "nvidia 262144 0 - Loading")


@twins("driver.not-installed", clues=["libcuda"])
def test_no_libraries(node, broken):
    node.healthy()
    node.remove(*(f"{node.libs}/{name}*" for name in (["libcuda", "libnvidia-ml"] if broken else ["libEGL"])))
    node.ldconfig()


@twins("driver.not-injected", clues=["NVIDIA_VISIBLE_DEVICES"], fix="--gpus")
def test_not_injected(node, broken):
    node.healthy()
    if broken:
        node.remove(f"{node.libs}/libcuda*", f"{node.libs}/libnvidia-ml*", "/dev/nvidia*")
        node.ldconfig()
    return ["--scope", "container"]


@twins("driver.gpu-held", clues=["nouveau", "the 2 GPUs", SECOND], fix="blacklist nouveau.*update-initramfs.*drain")
def test_nouveau_holds_all(node, broken):
    node.installed() if broken else node.healthy()
    node.load("nouveau")
    for address in node.addresses if broken else ():
        node.bind(address, "nouveau")


@twins("driver.gpu-held", clues=["nouveau", "0000:90:00.0"])
def test_nouveau_holds_a_compute_gpu_or_the_display_card(node, broken):
    node.healthy()
    node.pci("0000:90:00.0", *((node.model.device_id,) if broken else (0x128B, 0x030000)))
    node.bind("0000:90:00.0", "nouveau")


@twins("driver.gpu-not-taken", clues=["0000:90:00.0", "error -1"], fix="drivers/nvidia/bind")
def test_unbound_or_passed_through(node, broken):
    node.healthy()
    node.pci("0000:90:00.0", node.model.device_id)
    node.log("nvidia: probe of 0000:90:00.0 failed with error -1")
    if not broken:
        node.bind("0000:90:00.0", "vfio-pci")


@pytest.mark.parametrize("logged", [True, False])
@twins("driver.pci-resources", clues=["BAR1", FIRST], fix="Above 4G.*pci=realloc")
def test_bar_unassigned(node, broken, logged):
    node.installed(gpus=1) if broken else node.healthy(gpus=1)
    if logged:
        node.log(
            "NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:\n"
            f"NVRM: BAR1 is 0M @ 0x0 (PCI:{FIRST})"
        )
    if broken:
        without_bar1(node, FIRST)


@twins("driver.gpu-unsupported", clues=["590.44.01", "Volta", r"\b580\b"], fix="cuda-drivers-580")
def test_dropped(node, broken):
    node.installed(model=V100, version="590.44.01" if broken else "580.65.06", proprietary=True)
    node.write(CUDA_REPOSITORY)
    node.log(
        "NVRM: The NVIDIA Tesla V100 GPU installed in this system is\n"
        "NVRM:  supported through the NVIDIA 580.xx Legacy drivers."
    )
    if not broken:
        node.start()


@twins("driver.gpu-unsupported", clues=["0000:90:00.0", r"\b470\b"])
def test_one_dropped_gpu_or_an_old_display_card(node, broken):
    node.healthy()
    node.pci("0000:90:00.0", K80.device_id, 0x030200 if broken else 0x030000)


@twins("driver.gpu-unsupported", clues=["550.90.12", "too old", "not supported by the NVIDIA 550"])
def test_unknown_new_gpu_told_in_several_records(node, broken):
    node.installed(model=RTX5090._replace(device_id=0x4001), gpus=1)
    node.log(f"NVRM: The NVIDIA GPU {FIRST} (PCI ID: 10de:4001)")
    node.log("NVRM: installed in this system is not supported by the")
    node.log(f"NVRM: NVIDIA {'550.90.12' if broken else '535.104.05'} driver release.")
    if not broken:
        node.start()


@twins("driver.wrong-module-flavour", clues=["proprietary", "Blackwell"], fix="nvidia-open-570")
def test_blackwell_needs_the_open_module(node, broken):
    node.healthy(model=RTX5090, version="570.124.06", proprietary=broken)
    node.write(CUDA_REPOSITORY)
    node.log(
        f"NVRM: The NVIDIA GPU {FIRST} (PCI ID: 10de:2b85)\n"
        "NVRM: installed in this system requires use of the NVIDIA open kernel modules."
    )
    if broken:
        node.nvml(gpus=0)
        node.cuda(init=100)


@twins("driver.wrong-module-flavour", clues=["open kernel module", "Volta"], fix="cuda-drivers-570")
def test_volta_needs_the_proprietary_module(node, broken):
    node.installed(model=V100, version="570.124.06", proprietary=not broken)
    node.write(CUDA_REPOSITORY)
    if not broken:
        node.start()


@twins(
    "driver.no-module", clues=["6.1.0-28", OLDER, "make.log"], fix="linux-headers-6.1.0-28-amd64 && dkms autoinstall"
)
def test_built_for_another_kernel_only(node, broken):
    node.installed() if broken else node.healthy()
    node.module_files(kernel=OLDER)
    node.write("/var/lib/dkms/nvidia/550.90.12/build/make.log")
    if broken:
        without_modules(node)


@pytest.mark.parametrize("working", [0, 1])
@twins("driver.gpu-init-failed", clues=["RmInitAdapter", SECOND, "power cables"], workload=True)
def test_failed_to_start_or_has_started_since(node, broken, working):
    node.healthy().log(LOADED)
    for address in node.addresses[working:]:
        node.log(f"NVRM: GPU {address}: GPU does not have the necessary power cables connected.")
        node.log(f"NVRM: GPU {address}: RmInitAdapter failed! (0x24:0x1c:1436)")
    if broken:
        node.nvml(gpus=working)
        node.cuda(gpus=working, init=0 if working else 100)


def test_a_failure_before_the_last_load_explains_nothing(node, validate):
    node.healthy().log(f"NVRM: GPU {SECOND}: RmInitAdapter failed! (0x24:0x1c:1436)")
    node.log(LOADED)
    node.nvml(gpus=1)
    assert validate(node, *KERNEL_SIDE).codes == ["driver.gpu-unseen"]


@pytest.mark.parametrize("logged", [True, False])
@twins("driver.firmware-missing", clues=["GSP firmware", "570.124.06/gsp"], fix="firmware-nvidia-gsp", workload=True)
def test_firmware(node, broken, logged):
    node.healthy(version="570.124.06", proprietary=not broken).remove("/usr/lib/firmware")
    for address in node.addresses if logged else ():
        node.log(f"nvidia {address}: Direct firmware load for nvidia/570.124.06/gsp_tu10x.bin failed with error -2")
    if broken:
        node.nvml(gpus=0)
        node.cuda(init=100)


@twins("driver.firmware-missing", clues=["firmware_class"], fix=f"{DRIVER_CONTAINER}/lib/firmware >")
def test_firmware_in_a_driver_container(node, broken):
    node.set(version="570.124.06").under_operator()
    if broken:
        node.write("/sys/module/firmware_class/parameters/path", "\n")
        node.nvml(gpus=0)


@twins("driver.secure-boot", clues=["Secure Boot", "unsigned"], fix="mokutil --import /var/lib/dkms/mok.pub")
def test_secure_boot(node, broken):
    node.installed() if broken else node.healthy()
    secure_boot(node)
    node.write("/var/lib/dkms/mok.pub")
    node.log("Loading of unsigned module is rejected")


@pytest.mark.parametrize("line", ["blacklist nvidia", "install  nvidia /bin/false # policy", "alias nvidia off"])
@twins("driver.module-blacklisted", clues=["/etc/modprobe.d/off.conf"], fix="Remove the line")
def test_blacklisted(node, broken, line):
    node.installed() if broken else node.healthy()
    node.write("/etc/modprobe.d/off.conf", f"{line}\r\n")


def stray(node):
    node.write(f"{modules(node)}/modules.dep")


def copied(node):
    node.module_files(modules(node), kernel=OLDER)


def nothing_installed(node):
    without_modules(node)
    node.remove(f"{node.libs}/libcuda*", f"{node.libs}/libnvidia-ml*")
    node.bind(FIRST, "nouveau")


def key_not_enrolled(node):
    secure_boot(node)
    sign(node)
    node.log("Loading of module with unavailable key is rejected")
    for address in node.addresses:
        node.bind(address, "nouveau")


def another_module_was_rejected(node):
    secure_boot(node)
    sign(node)
    node.log("Loading of unsigned module is rejected")


def other_modules_blacklisted(node):
    node.write(
        "/etc/modprobe.d/a.conf", "blacklist nvidiafb\n# blacklist nvidia\ninstall nvidia modprobe -i nvidia-current\n"
    )
    node.write("/usr/lib/modprobe.d/b.conf", "blacklist nvidia\n")
    node.link("/etc/modprobe.d/b.conf", "/dev/null")


def being_built(node):
    without_modules(node)
    node.process(700, "/usr/sbin/dkms")


@pytest.mark.parametrize(
    ("change", "code", "words", "heals"),
    [
        (stray, "no-module", "depmod", False),
        (copied, "no-module", "not built for", False),
        (being_built, "no-module", "is built for", True),
        (nothing_installed, "no-module", "not installed", True),
        (key_not_enrolled, "secure-boot", "not enrolled", False),
        (another_module_was_rejected, "module-not-loaded", "not loaded", True),
        (lambda node: secure_boot(node, "[none] integrity"), "module-not-loaded", "not loaded", True),
        (other_modules_blacklisted, "module-not-loaded", "not loaded", True),
        (lambda node: node.write("/proc/cmdline", "ro module_blacklist=a,nvidia"), "module-blacklisted", "", False),
        (lambda node: node.remove("/dev/kmsg"), "module-not-loaded", "not loaded", True),
        (lambda node: node.pci("0000:90:00.0", 0x128B, 0x030000), "module-not-loaded", "not loaded", True),
    ],
)
def test_reasons_are_told_apart(node, validate, change, code, words, heals):
    change(node.installed())
    (cause,) = validate(node, *KERNEL_SIDE).causes
    assert (cause["code"], cause["heals"]) == (f"driver.{code}", heals)
    assert words in cause["summary"]


@pytest.mark.parametrize("stage", ["absent", "building", "unmarked", "unmounted"])
@twins("driver.container-not-ready", clues=[DRIVER_CONTAINER, "driver-ctr-ready"], fix="--wait")
def test_driver_container(node, broken, stage):
    rebooted_under_operator(node) if broken and stage in ("absent", "building") else node.under_operator()
    if broken:
        node.remove("/run/nvidia/validations/.driver-ctr-ready")
        if stage == "building":
            node.system(DRIVER_CONTAINER)
            node.userspace()
            node.ldconfig(DRIVER_CONTAINER)
        if stage == "unmounted":
            node.remove(f"{DRIVER_CONTAINER}/*", "/dev/char/*")
    elif stage == "unmarked":
        node.remove("/run/nvidia/validations/.driver-ctr-ready")
        node.write("/run/nvidia/validations/driver-ready")


@pytest.mark.parametrize(("lack", "clue"), [("helper", "not installed"), ("setuid", "setuid"), ("file", "uvm.ko")])
def test_why_nothing_loads_uvm(node, validate, lack, clue):
    node.installed().start(uvm=False)
    if lack != "helper":
        node.program("/usr/bin/nvidia-modprobe", mode=0o755 if lack == "setuid" else 0o4755)
    if lack == "file":
        node.remove(f"{modules(node)}/updates/dkms/nvidia-uvm.ko")
    (cause,) = validate(node, *KERNEL_SIDE).causes
    assert clue in cause["evidence"][1]


@twins("driver.uvm-not-loaded", clues=["nvidia-uvm", "nvidia-modprobe"], workload=True)
def test_uvm(node, broken):
    node.installed().start(uvm=False)
    node.cuda(init=999)
    if not broken:
        node.program("/usr/bin/nvidia-modprobe", mode=0o4755)


@twins("driver.gpu-count", clues=[r"\b3\b", r"\b2\b", "vfio-pci"], fix="driverctl")
def test_expected_gpus(node, broken):
    node.healthy()
    node.pci("0000:90:00.0", node.model.device_id, driver_override="vfio-pci")
    node.write("/etc/driverctl.d/pci-0000:90:00.0", "vfio-pci\n")
    node.bind("0000:90:00.0", "vfio-pci")
    return ["--expect-gpus", 3 if broken else 2]


@twins("driver.all-passed-through", clues=["vfio-pci"], warning=True)
def test_passthrough_host(node, broken):
    node.installed()
    for address in node.addresses:
        node.bind(address, "vfio-pci")
    if not broken:
        without_modules(node)
        return ["--expect-gpus", 2]
    return []


@pytest.mark.parametrize(("right", "wrong"), [("550", "55"), ("550.90.12", "550.90.07"), ("550.90", "570")])
@twins("driver.unexpected-version", clues=["550.90.12"])
def test_expected_driver(node, broken, right, wrong):
    node.healthy()
    return ["--expect-driver", wrong if broken else right, *(KERNEL_SIDE if "." in right else ("--scope", "container"))]


@twins("driver.next-boot-no-module", clues=[NEWER, "reboot"], fix=f"linux-headers-{NEWER}", warning=True)
def test_newer_kernel_without_a_module(node, broken):
    node.healthy()
    node.write(f"/boot/vmlinuz-{OLDER}", "kernel")
    newer_kernel(node, **({"names": ()} if broken else {}))


@twins("driver.next-boot-no-module", clues=["6.1.0-28"], warning=True)
def test_module_gone_from_disk(node, broken):
    without_modules(node.healthy())
    if not broken:
        node.os_release("flatcar")


@twins("driver.next-boot-no-module", clues=["535.104.05", "550.90.12"], warning=True)
def test_newer_kernel_with_another_drivers_module(node, broken):
    newer_kernel(node.healthy(), version="535.104.05" if broken else "")


@twins("driver.next-boot-blocked", clues=["Secure Boot"], warning=True)
def test_rebuilt_unsigned(node, broken):
    secure_boot(node.healthy())
    node.mtime = BOOTED + 60
    node.module_files()
    if not broken:
        sign(node)


@twins("driver.next-boot-blocked", clues=["blacklisted"], warning=True)
def test_blacklisted_since_boot(node, broken):
    node.healthy().program("/usr/bin/nvidia-modprobe", mode=0o4755)
    node.write("/etc/modprobe.d/off.conf", "install nvidia /bin/false" if broken else "blacklist nvidia")


@twins("driver.next-boot-blocked", clues=["GSP firmware"], fix="firmware-nvidia-gsp", warning=True)
def test_firmware_removed_since_boot(node, broken):
    node.healthy(version="570.124.06", proprietary=not broken).remove("/usr/lib/firmware")


def test_a_refusal_of_one_gpu_explains_a_module_that_did_not_stay(node, validate):
    node.installed().log(f"NVRM: BAR1 is 0M @ 0x0 (PCI:{FIRST})")
    assert validate(node, "--only", "driver").codes == ["driver.pci-resources"]

"""One symptom of the kernel module with several causes, and fixes that are carried out."""

import pytest

from gpuvalidate.advice.module_reload import reload_uvm
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from tests.support import nvidia_files
from tests.support.captures import replay
from tests.support.damages import inflict
from tests.support.machine import Model
from tests.support.node import CONTAINERD_CONFIG, H100, K80, OPERATOR_TOOLKIT, P4, RTX5090, UVM_MAJOR, V100
from tests.support.nvidia_files import NO_MODULE
from tests.support.pasting import paste
from tests.support.twins import twins

FIRST, SECOND = "0000:1a:00.0", "0000:28:00.0"
DRIVER = ("--only", "driver")
MODULES = "/usr/lib/modules/6.1.0-28-amd64"
UNKNOWN_AND_OLD = Model("Tesla M2090", 0x1091, 20)


def only_cause(node, validate, *args):
    outcome = validate(node, *DRIVER, *args)
    assert len(outcome.causes) == 1, outcome
    return outcome.causes[0]


def refuse(node, *reasons):
    node.begin_loading()
    for line in (*reasons, f"nvidia: probe of {FIRST} failed with error -1"):
        node.log(line)
    node.log("NVRM: The NVIDIA probe routine failed for 1 device(s).")
    node.log("NVRM: None of the NVIDIA devices were initialized.")


def not_supported(node, by):
    gpu = f"NVRM: The NVIDIA GPU {FIRST} (PCI ID: 10de:{node.model.device_id:04x})"
    refuse(node, f"{gpu}\nNVRM: installed in this system is not supported by {by}")


def with_setuid_helper(node):
    node.installed().start(uvm=False)
    node.program("/usr/bin/nvidia-modprobe", mode=0o4755)
    return node


def replace_uvm_on_disk(node, version):
    node.module_files("/tmp/other", version=version)
    node.copy(node / "/tmp/other/updates/dkms/nvidia-uvm.ko", f"{MODULES}/updates/dkms/nvidia-uvm.ko")


@pytest.mark.parametrize(
    ("model", "version", "virtual", "claim", "fix"),
    [
        (P4, "535.104.05", True, "vGPU", "guest (GRID) driver"),
        (P4, "535.104.05", False, "does not list", "README"),
        (H100, "525.60.13", False, "does not list", "580 with the open"),
        (K80, "470.57.02", False, "does not list", "README"),
        (H100, "525.60.13", True, "vGPU", "passed through instead"),
        (RTX5090, "550.90.12", True, "too old", "580 with the open"),
        (V100, "590.44.01", True, "no longer supports", "580 with the proprietary"),
        (UNKNOWN_AND_OLD, "550.90.12", False, "does not list", "README"),
    ],
)
def test_not_supported_is_read_by_the_generation(node, validate, model, version, virtual, claim, fix):
    node.installed(model=model, version=version, gpus=1, proprietary=True)
    node.write("/proc/cpuinfo", f"processor\t: 0\nflags\t\t: fpu{' hypervisor' * virtual}\n")
    not_supported(node, f"the\nNVRM: NVIDIA {version} driver release.")
    cause = only_cause(node, validate)
    assert claim in cause["summary"]
    assert fix in cause["fix"]


def test_the_open_module_is_not_blamed_for_a_gpu_that_has_a_gsp(node, validate):
    not_supported(node.installed(model=H100, version="570.124.06", gpus=1), "open\nNVRM: nvidia.ko.")
    assert "vGPU guest" in only_cause(node, validate)["fix"]


def test_no_driver_is_recommended_that_another_gpu_cannot_use(node, validate):
    node.healthy(model=H100, gpus=1).pci("0000:90:00.0", K80.device_id)
    assert "cannot drive this node's Hopper GPU" in only_cause(node, validate)["fix"]


@pytest.mark.parametrize(("model", "words"), [(V100, "cannot drive this node's Volta"), (H100, "install driver 590")])
def test_an_expected_driver_is_checked_against_the_gpus(node, validate, model, words):
    assert words in only_cause(node.healthy(model=model), validate, "--expect-driver", "590")["fix"]


def test_a_mistyped_expectation_costs_no_gpu(node, validate):
    fix = only_cause(node.healthy(model=H100), validate, "--expect-driver", "505.90.12")["fix"]
    assert fix.startswith("If 550.90.12 is the right driver, correct --expect-driver")
    assert "remove" not in fix and "vfio" not in fix


@twins("driver.pci-resources", clues=["above 4GB by the system BIOS"], fix="pci=realloc")
def test_bar_above_4_gb(node, broken):
    node.installed(gpus=1) if broken else node.healthy(gpus=1)
    refuse(node, "NVRM: This is a 64-bit BAR mapped above 4GB by the system", "NVRM: BIOS or the Linux kernel.")


@pytest.mark.parametrize("reason", ["NVRM: Can't find an IRQ for your NVIDIA card!", "NVRM: A reason of next year."])
@twins("driver.module-refused", clues=["IRQ|next year", "error -1"])
def test_tried_and_refused(node, broken, reason):
    node.installed(gpus=1) if broken else node.healthy(gpus=1)
    refuse(node, reason)


def test_a_refusal_before_a_later_load_is_history(node, validate):
    refuse(node.installed(gpus=1), f"NVRM: BAR1 is 0M @ 0x0 (PCI:{FIRST})")
    node.log("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.12  Tue Sep  3")
    assert only_cause(node, validate)["code"] == "driver.module-not-loaded"


def test_a_failed_dkms_build_is_quoted(node, validate):
    node.installed().remove(f"{MODULES}/updates")
    header = f"DKMS make.log for nvidia-550.90.12 for kernel {node.kernel} (x86_64)\n"
    errors = "/bin/sh: 1: gcc-12: not found\nmake: *** [Makefile:82: modules] Error 2\n"
    node.write("/var/lib/dkms/nvidia/550.90.12/build/make.log", header + errors)
    cause = only_cause(node, validate)
    assert "DKMS build of 550.90.12 failed" in cause["summary"]
    assert any("gcc-12: not found" in line for line in cause["evidence"])


@pytest.mark.parametrize("launcher", ["/usr/bin/enroot", "/usr/local/bin/apptainer"])
@twins("driver.uvm-not-loaded", clues=["without privileges"], fix="nvidia-modprobe -u -c 0.*udev/rules.d")
def test_a_launcher_without_privileges_cannot_load_uvm(node, broken, launcher):
    with_setuid_helper(node) if broken else node.healthy()
    node.program(launcher)


@pytest.mark.parametrize(
    ("setting", "root_daemon", "status"),
    [("load-kmods = false", True, 1), ("no-cgroups = true", False, 1), ("no-cgroups = true", True, 0)],
)
def test_a_toolkit_that_cannot_load_uvm(node, validate, setting, root_daemon, status):
    with_setuid_helper(node).write("/etc/nvidia-container-runtime/config.toml", f"[nvidia-container-cli]\n{setting}\n")
    if not root_daemon:
        node.without_containerd()
    assert validate(node, "--only", "driver.uvm").status == status


def test_wsl_without_a_gpu_is_sent_to_windows(node, validate):
    node.set(gpus=0, kernel="5.15.90.1-microsoft-standard-WSL2").system()
    node.machine()
    assert "On Windows" in only_cause(node, validate)["fix"]


@twins("driver.uvm-not-loaded", clues=["nvidia-uvm.ko is of driver 535.104.05"], fix="dkms install --force")
def test_uvm_on_disk_is_of_another_release(node, broken):
    with_setuid_helper(node).mkdir("/var/lib/dkms/nvidia/550.90.12")
    replace_uvm_on_disk(node, "535.104.05" if broken else node.version)


@twins("driver.mixed-modules", clues=["nvidia_uvm/version: 535"], fix=r"dcgm \(pid 77\).*rmmod", workload=True)
def test_loaded_uvm_is_of_another_release(node, broken):
    node.healthy().process(77, "dcgm")
    node.link("/proc/77/fd/3", "/dev/nvidia-uvm")
    if broken:
        node.write("/sys/module/nvidia_uvm/version", "535.104.05\n")
        node.cuda(init=999)


@pytest.mark.parametrize("sign", ["log", "disk"])
@twins("driver.mixed-modules", clues=["535.104.05"], warning=True)
def test_other_modules_of_another_release_only_warn(node, broken, sign):
    node.healthy()
    if sign == "disk":
        replace_uvm_on_disk(node, "535.104.05" if broken else node.version)
        return
    node.log("nvidia-modeset: Version mismatch: nvidia.ko(550.90.12) nvidia-modeset.ko(535.104.05)")
    if broken:
        node.replace("/proc/modules", "nvidia_modeset", "other")


@pytest.mark.parametrize("loaded_differs", [True, False])
@pytest.mark.parametrize("damage", ["directory", "empty", "garbage", "huge"])
def test_a_module_file_that_cannot_be_read_hides_no_fault_and_is_no_pass(
    node, validate, tmp_path, damage, loaded_differs
):
    uvm = node.healthy() / f"{MODULES}/updates/dkms/nvidia-uvm.ko"
    inflict(damage, uvm, uvm.rename(tmp_path / "aside"))
    if loaded_differs:
        node.write("/sys/module/nvidia_uvm/version", "535.104.05\n")
    outcome = validate(node, "--only", "driver.module-versions")
    assert ("driver.mixed-modules" in outcome.codes) == loaded_differs, outcome
    assert outcome.check("driver.module-versions")["unchecked"] != loaded_differs, outcome


def test_the_hosts_module_files_do_not_count_beside_a_driver_container(node, validate):
    node.under_operator().module_files(MODULES)
    replace_uvm_on_disk(node, "535.104.05")
    assert validate(node, "--only", "driver.module-versions").warning_codes == []


@pytest.mark.parametrize("suspended", [True, False])
def test_reloading_uvm_names_the_suspend(node, suspended):
    node.machine()
    if suspended:
        node.log("PM: suspend exit")
    assert ("nvidia-resume" in reload_uvm(Root(str(node.root), Facts())).fix) == suspended


@pytest.mark.parametrize(
    ("also", "code"),
    [
        ((), "no-module"),
        (("/var/lib/kubelet",), "container-not-ready"),
        (("/var/lib/kubelet", "/run/nvidia/validations", "/var/log/pods/kube-system_kube-proxy-x_1"), "no-module"),
        (("/var/log/pods/gpu-operator_nvidia-driver-daemonset-x_1",), "container-not-ready"),
    ],
)
def test_leftover_files_are_no_operator(node, validate, also, code):
    node.system()
    node.machine()
    node.ldconfig()
    node.write(CONTAINERD_CONFIG, "version = 2\n")
    node.mkdir(OPERATOR_TOOLKIT, *also)
    assert only_cause(node, validate)["code"] == f"driver.{code}"


def test_prime_select_is_named_with_all_its_lines(node, validate):
    lines = ["blacklist nvidia", "blacklist nvidia-drm", "alias nvidia off", "alias nvidia-drm off"]
    node.installed().write("/usr/lib/modprobe.d/blacklist-nvidia.conf", "\n".join(lines))
    node.write("/etc/prime-discrete", "off\n")
    cause = only_cause(node, validate)
    assert [line.partition(": ")[2] for line in cause["evidence"][:4]] == lines
    assert cause["fix"].startswith("Run: prime-select nvidia")


def test_one_paste_lifts_every_blacklist(node, validate):
    kept = "install nvidia modprobe -i nvidia-current\nblacklist nouveau\n"
    node.installed().write("/etc/modprobe.d/it's off.conf", f"blacklist nvidia\n{kept}alias nvidia off\n")
    node.write("/usr/lib/modprobe.d/b c.conf", "install nvidia_uvm /bin/false\r\n")
    fix = only_cause(node, validate)["fix"]
    assert paste(node, fix[fix.index("sed -i") : fix.index(". Then")]) == ["update-initramfs -u -k all"]
    assert kept in node.read("/etc/modprobe.d/it's off.conf")
    assert only_cause(node, validate)["code"] == "driver.module-not-loaded"
    outcome = validate(node.start(), *DRIVER)
    assert (outcome.status, outcome.warnings) == (0, [])


def test_a_udev_rule_that_removes_the_gpu_is_named_and_turned_off(node, validate):
    rule = 'ACTION=="add", ATTR{{vendor}}=="0x10de", ATTR{{class}}=="{}", ATTR{{remove}}="1"\n'.format
    node.installed(gpus=0).write("/etc/udev/rules.d/50-off.rules", rule("0x040300") + rule("0x03[0-9]*"))
    fix = only_cause(node, validate)["fix"]
    paste(node, fix[fix.index("sed -i") : fix.index(". Then")])
    assert node.read("/etc/udev/rules.d/50-off.rules") == rule("0x040300") + "#" + rule("0x03[0-9]*")
    assert "udev" not in only_cause(node, validate)["summary"]


def test_the_setuid_fix_lets_uvm_load(node, validate):
    with_setuid_helper(node).program("/usr/bin/nvidia-modprobe")
    assert paste(node, only_cause(node, validate)["fix"]) == ["nvidia-modprobe -u -c 0"]
    assert validate(node, *DRIVER).status == 0


def test_the_firmware_fix_leads_the_kernel_to_the_driver_container(node, validate):
    node.set(version="570.124.06").under_operator().write("/sys/module/firmware_class/parameters/path", "\n")
    node.nvml(gpus=0)
    check = ("--only", "driver.gpus-start")
    paste(node, validate(node, *check).finding("driver.firmware-missing")["fix"])
    assert not validate(node, *check).causes


def test_the_bind_fix_clears_the_override_of_each_gpu(node, validate):
    node.healthy().remove("/sys/devices/*/*/driver")
    node.write(f"{node.pci_folder(SECOND)}/driver_override", "none\n")
    unbound, reserved = validate(node, "--only", "driver.gpus-taken").causes
    paste(node, unbound["fix"].partition(". ")[0])
    assert node.read("/sys/bus/pci/drivers/nvidia/bind") == f"{FIRST}\n"
    paste(node, reserved["fix"])
    assert node.read("/sys/bus/pci/drivers_probe") == f"{SECOND}\n"
    for address in node.addresses:
        node.bind(address, "nvidia")
    assert node.read(f"{node.pci_folder(SECOND)}/driver_override") == "\n"
    assert validate(node, *DRIVER).status == 0


def test_the_nouveau_fix_keeps_the_files_other_lines(node, validate):
    node.installed(gpus=1).bind(FIRST, "nouveau")
    node.write("/etc/modprobe.d/blacklist-nouveau.conf", "options nouveau modeset=0\n")
    paste(node, only_cause(node, validate)["fix"].partition(", then")[0])
    assert node.read("/etc/modprobe.d/blacklist-nouveau.conf") == "options nouveau modeset=0\nblacklist nouveau\n"
    assert validate(node.start(), *DRIVER).status == 0


def test_the_stale_link_fix_removes_only_the_other_release(node, validate):
    node.healthy().nvml("535.104.05", init=18)
    paste(node, only_cause(node, validate)["fix"])
    assert [file.name for file in (node / node.libs).glob("libnvidia-ml.so.*.*")] == ["libnvidia-ml.so.550.90.12"]
    node.link(f"{node.libs}/libnvidia-ml.so.1", "libnvidia-ml.so.550.90.12")  # as ldconfig does
    assert validate(node, *DRIVER).status == 0


def test_the_process_that_keeps_a_driver_container_from_starting_is_named(node, validate):
    node.under_operator().remove("/run/nvidia/driver/*", "/dev/char/*")
    node.process(77, "nv-hostengine")
    node.link("/proc/77/fd/3", "/dev/nvidiactl")
    assert "stop nv-hostengine (pid 77)" in only_cause(node, validate)["fix"]


def test_the_launcher_fix_loads_uvm_at_each_boot(node, validate):
    with_setuid_helper(node).program("/usr/bin/enroot")
    node.mkdir("/etc/udev/rules.d")
    assert paste(node, only_cause(node, validate)["fix"].partition(": ")[2]) == ["nvidia-modprobe -u -c 0"]
    assert node.read("/etc/udev/rules.d/71-nvidia-uvm.rules").endswith('RUN+="/usr/bin/nvidia-modprobe -u -c 0"\n')
    node.load("nvidia_uvm", f"{UVM_MAJOR} nvidia-uvm")
    node.devices()
    assert validate(node, *DRIVER).status == 0


def test_the_depmod_fix_names_the_running_kernel(node, validate):
    node.installed().write(f"{MODULES}/modules.dep")
    assert paste(node, only_cause(node, validate)["fix"]) == [f"depmod {node.kernel}", "modprobe nvidia"]
    node.module_files()
    assert validate(node.start(), *DRIVER).status == 0


@pytest.mark.parametrize("function", ["_nv011430rm", "init_module"])
def test_a_load_that_crashed_is_quoted(node, validate, function):
    node.installed().load("nvidia", state="Loading")
    node.log(f"traps: Missing ENDBR: {function}+0x0/0x10 [nvidia]")
    assert "ibt=off" in only_cause(node, validate)["fix"]


START_FAILED = f"NVRM: GPU {FIRST}: RmInitAdapter failed! (0x61:0x56:1770)\n"
NO_FIRMWARE = f"nvidia {FIRST}: Direct firmware load for nvidia/550.90.12/gsp_ga10x.bin failed with error -2\n"
NO_DEVICES = {nvidia_files.SMI: "No devices were found\n"}


@pytest.mark.parametrize(
    ("sections", "dmesg", "words"),
    [
        (NO_MODULE, "secureboot: Secure boot enabled\nLoading of unsigned module is rejected\n", "Secure Boot rejects"),
        (NO_MODULE, "nvidia: disagrees about version of symbol module_layout\n", "not built for running kernel"),
        (NO_MODULE | {"*** /proc/cmdline": "module_blacklist=nvidia\n"}, "Linux\n", "blacklisted"),
        (NO_DEVICES, START_FAILED, "RmInitAdapter failed"),
        (NO_DEVICES, NO_FIRMWARE + START_FAILED, "GSP firmware"),
    ],
)
def test_a_bug_report_alone_names_the_cause(tmp_path, sections, dmesg, words):
    (tmp_path / "report").write_bytes(nvidia_files.bug_report(sections | {"dmesg:": dmesg}))
    (cause,) = replay(tmp_path / "report").causes
    assert words in cause["summary"]


def test_a_bug_report_does_not_prove_that_the_module_would_load(tmp_path):
    (tmp_path / "report").write_bytes(nvidia_files.bug_report(NO_MODULE))
    assert replay(tmp_path / "report").check("driver.module-loadable")["status"] == "skipped"

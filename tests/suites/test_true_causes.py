"""A cause says only what its evidence shows, on a node whose log holds the failures of earlier attempts."""

import json
import re

import pytest

from tests.suites.test_module_causes import FIRST, MODULES, SECOND, only_cause, refuse, with_setuid_helper
from tests.support.captures import replay
from tests.support.command import run_main
from tests.support.node import BOOTED
from tests.support.pasting import paste
from tests.support.platforms import move_modules, wsl2
from tests.support.twins import twins

MODULES_DISABLED = "/proc/sys/kernel/modules_disabled"
BAD_OPTION = "nvidia: `yes' invalid for parameter `NVreg_EnableMSI'"
UNKNOWN_SYMBOL = "nvidia: Unknown symbol drm_gem_object_free (err -2)"
OTHER_KERNEL = "nvidia: version magic '6.1.0-9-amd64 SMP' should be '6.1.0-28-amd64 SMP'"
NO_FIRMWARE = f"nvidia {FIRST}: Direct firmware load for nvidia/550.90.12/gsp_tu10x.bin failed with error -2"
EARLIER_FAILURES = {
    "option": lambda node: node.log(BAD_OPTION),
    "symbol": lambda node: node.log(UNKNOWN_SYMBOL),
    "kernel": lambda node: node.log(OTHER_KERNEL),
    "firmware": lambda node: node.log(NO_FIRMWARE),
    "interrupt": lambda node: refuse(node, "NVRM: Can't find an IRQ for your NVIDIA card!"),
    "bar": lambda node: refuse(node, f"NVRM: BAR1 is 0M @ 0x0 (PCI:{FIRST})"),
}
after_each_failure = pytest.mark.parametrize("earlier", EARLIER_FAILURES.values(), ids=EARLIER_FAILURES)


def needing_drm(node, installed=True):
    node.module_files(depends="drm")
    node.append(f"{MODULES}/modules.dep", "kernel/drm.ko:\n")
    if installed:
        node.write(f"{MODULES}/kernel/drm.ko", "drm")


def reserved(node):
    node.write(f"{node.pci_folder(FIRST)}/driver_override", "vfio-pci\n")
    node.begin_loading()
    node.log("NVRM: No NVIDIA devices probed.")


def drm_is_blocked(node):
    needing_drm(node)
    node.write("/etc/modprobe.d/cis.conf", "install drm /bin/false\n")


def option_is_set(node):
    node.write("/etc/modprobe.d/msi.conf", "# quicker\noptions nvidia NVreg_EnableMSI=yes\n")
    node.log(BAD_OPTION)


TODAYS_FAULTS = [
    (reserved, "driver.gpu-not-taken", "reserves GPU .* for vfio-pci"),
    (lambda node: node.write(MODULES_DISABLED, "1\n"), "driver.modules-disabled", "no more modules"),
    (lambda node: needing_drm(node, installed=False), "driver.dependency-missing", "needs the drm module"),
    (drm_is_blocked, "driver.module-blacklisted", "drm module, which is blacklisted"),
    (lambda node: node.write(f"{MODULES}/updates/dkms/nvidia.ko"), "driver.no-module", "damaged"),
    (option_is_set, "driver.module-refused", "option NVreg_EnableMSI"),
    (lambda node: refuse(node, "NVRM: A reason of next year."), "driver.module-refused", "refused GPU"),
]


@after_each_failure
@pytest.mark.parametrize(("damage", "code", "summary"), TODAYS_FAULTS)
def test_todays_fault_is_named_whatever_failed_earlier(node, validate, earlier, damage, code, summary):
    earlier(node.installed(gpus=1))
    damage(node)
    cause = only_cause(node, validate)
    assert (cause["code"], bool(re.search(summary, cause["summary"]))) == (code, True), cause
    assert not re.search("Unknown symbol|version magic|firmware|IRQ|BAR1", " ".join(cause["evidence"])), cause


@after_each_failure
def test_a_failure_says_nothing_of_a_module_that_was_installed_after_it(node, validate, earlier):
    earlier(node.installed(gpus=1))
    node.mtime = BOOTED + 600
    node.module_files()
    assert only_cause(node, validate)["code"] == "driver.module-not-loaded"


@pytest.mark.parametrize("line", [UNKNOWN_SYMBOL, OTHER_KERNEL])
def test_a_refusal_that_the_files_do_not_explain_is_quoted_and_tried_again(node, validate, line):
    node.installed().log(line)
    cause = only_cause(node, validate)
    assert (cause["code"], cause["evidence"][0]) == ("driver.module-refused", f"kernel log: {line}")
    assert cause["fix"].startswith("modprobe nvidia. If that fails again")


def test_an_option_counts_only_while_it_is_set(node, validate):
    option_is_set(node.installed())
    assert "/etc/modprobe.d/msi.conf:2" in only_cause(node, validate)["fix"]
    node.write("/etc/modprobe.d/msi.conf", "options nvidia NVreg_EnableMSI=1\n")
    assert only_cause(node, validate)["code"] == "driver.module-not-loaded"
    node.write("/proc/cmdline", "ro nvidia.NVreg_EnableMSI=yes\n")
    assert "kernel arguments" in only_cause(node, validate)["fix"]


@twins("driver.modules-disabled", clues=["modules_disabled: 1"], fix="modules-load.d.*reboot")
def test_loading_is_off(node, broken):
    node.installed() if broken else node.healthy()
    node.write(MODULES_DISABLED, "1\n")


def key_is_rejected(node):
    file = node / f"{MODULES}/updates/dkms/nvidia.ko"
    node.write(f"{MODULES}/updates/dkms/nvidia.ko", file.read_bytes() + b"~Module signature appended~\n")
    node.log("Loading of module with unavailable key is rejected")


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda node: move_modules(node, ""), "driver.no-module"),
        (lambda node: node.bind(FIRST, "nouveau"), "driver.gpu-held"),
        (key_is_rejected, "driver.secure-boot"),
    ],
)
def test_loading_is_off_and_a_reboot_would_not_be_enough(node, validate, damage, code):
    damage(node.installed(gpus=1))
    node.write(MODULES_DISABLED, "1\n")
    assert sorted(validate(node, "--only", "driver").codes) == sorted([code, "driver.modules-disabled"])


def test_another_modules_installation_does_not_end_a_failure(node, validate):
    key_is_rejected(node.installed())
    node.touch(f"{MODULES}/updates/dkms")
    node.mtime = BOOTED + 600
    node.touch(f"{MODULES}/modules.dep")
    assert only_cause(node, validate)["code"] == "driver.secure-boot"
    node.touch(f"{MODULES}/updates/dkms")  # as when a package brings a file with its build time
    assert only_cause(node, validate)["code"] == "driver.module-not-loaded"


@twins("driver.uvm-not-loaded", clues=["modules_disabled: 1"], fix="modules-load.d.*reboot")
def test_loading_is_off_before_the_first_cuda_program(node, broken):
    with_setuid_helper(node).write(MODULES_DISABLED, f"{broken:d}\n")


@twins("driver.dependency-missing", clues=["drm.ko"], fix="--reinstall linux-image-6.1.0-28-amd64")
def test_a_module_that_it_needs_is_absent(node, broken):
    needing_drm(node.installed() if broken else node.healthy(), installed=False)


def test_a_dependency_that_is_loaded_built_in_or_only_blacklisted_for_the_boot_is_no_obstacle(node, validate):
    needing_drm(node.installed())
    node.write("/etc/modprobe.d/drm.conf", "blacklist drm\nalias drm off\n")
    assert only_cause(node, validate)["code"] == "driver.module-not-loaded"
    node.remove(f"{MODULES}/kernel/drm.ko")
    node.write(f"{MODULES}/modules.builtin", "kernel/drivers/gpu/drm/drm.ko\n")
    assert only_cause(node, validate)["code"] == "driver.module-not-loaded"
    node.remove(f"{MODULES}/modules.builtin")
    node.load("drm")
    assert only_cause(node, validate)["code"] == "driver.module-not-loaded"


@pytest.mark.parametrize(("file", "code"), [("a.conf", "module-blacklisted"), ("z.conf", "module-not-loaded")])
def test_only_a_modules_first_install_line_counts(node, validate, file, code):
    node.installed().write("/usr/lib/modprobe.d/nvidia.conf", "install nvidia modprobe -i nvidia\n")
    node.write(f"/etc/modprobe.d/{file}", "install nvidia /bin/false\n")
    assert only_cause(node, validate)["code"] == f"driver.{code}"


@pytest.mark.parametrize(
    "line", ["", "alias nvidia nvidia_current", "install nvidia /sbin/modprobe --ignore-install nvidia-current; true"]
)
def test_modprobe_is_not_advised_where_it_cannot_find_the_module(node, validate, line):
    move_modules(node.installed(), "updates/dkms/nvidia-current{}.ko.xz")
    node.write("/etc/modprobe.d/nvidia.conf", line)
    assert only_cause(node, validate)["fix"].startswith("modprobe nvidia" if line else "update-glx")


def test_one_paste_lifts_every_override(node, validate):
    node.installed()
    files = [f"{node.pci_folder(address)}/driver_override" for address in (FIRST, SECOND)]
    for file in files:
        node.write(file, "vfio-pci\n")
    assert paste(node, only_cause(node, validate)["fix"]) == ["modprobe nvidia"] * 2
    assert [node.read(file) for file in files] == ["\n"] * 2


def test_a_key_is_enrolled_only_where_secure_boot_would_trust_it(node, validate):
    node.installed().write("/sys/module/module/parameters/sig_enforce", "Y\n")
    fix = only_cause(node, validate)["fix"]
    assert re.match("If the kernel arguments have module.sig_enforce.* If mokutil --sb-state shows Secure Boot", fix)


def test_a_failed_start_quotes_only_its_own_lines(node, validate):
    node.healthy(gpus=1).nvml(gpus=0)
    node.log(f"NVRM: GPU {FIRST}: GPU does not have the necessary power cables connected.")
    for code in ("0x24:0x1c:1436", "0x62:0x25:2416", "0x62:0x25:2416"):
        node.log(f"NVRM: GPU {FIRST}: RmInitAdapter failed! ({code})")
        node.log(f"NVRM: GPU {FIRST}: rm_init_adapter failed, device minor number 0")
    cause = only_cause(node, validate)
    assert cause["evidence"] == [f"kernel log: NVRM: GPU {FIRST}: RmInitAdapter failed! (0x62:0x25:2416)"]
    assert "cables" not in cause["fix"]


def test_a_gpu_that_is_back_on_the_bus_and_does_not_start_is_not_lost(node, validate):
    node.installed(gpus=1).log(f"NVRM: GPU {FIRST}: GPU has fallen off the bus.")
    node.start()
    node.nvml(gpus=0)
    node.log(f"NVRM: GPU {FIRST}: RmInitAdapter failed! (0x62:0x25:2416)")
    assert validate(node).codes == ["driver.gpu-init-failed"]


def test_a_failed_start_is_put_down_to_a_bar_without_an_address(node, validate):
    node.healthy(gpus=1).nvml(gpus=0)
    node.write(f"{node.pci_folder(FIRST)}/resource", "0xa0000000 0xa0ffffff 0x40200\n" + "0x0 0x0 0x0\n" * 5)
    node.log(f"NVRM: GPU {FIRST}: RmInitAdapter failed! (0x24:0x72:1436)")
    assert only_cause(node, validate)["code"] == "driver.pci-resources"


@pytest.mark.parametrize("validator", ["health", "cuda"])
@pytest.mark.parametrize("working", [0, 1])
def test_no_row_is_ok_for_a_gpu_that_never_answered(node, validate, working, validator):
    node.healthy().nvml(gpus=working)
    node.cuda(gpus=working)
    assert re.search(rf"(?m)^-- +{validator} +blocked by driver.gpu-unseen", validate(node).text)
    assert validate(node, "--only", validator).codes == ["driver.gpu-unseen"]
    if working:
        assert validate(node, "--only", validator, "--gpus", FIRST).status == 0


def test_loading_uvm_is_not_advised_when_no_gpu_answers(node, validate):
    with_setuid_helper(node)
    assert validate(node).warning_codes == ["cuda.uvm-not-loaded"]
    node.nvml(gpus=0)
    outcome = validate(node)
    assert (outcome.codes, outcome.warnings) == (["driver.gpu-unseen"], []), outcome


def test_access_that_the_operating_system_blocks_is_no_matter_of_groups(node, validate, tmp_path):
    (tmp_path / "smi").write_text("Failed to initialize NVML: GPU access blocked by the operating system\n")
    unknown_platform = replay(tmp_path / "smi").causes[0]["fix"]
    assert "WDDM" in unknown_platform and "device cgroup" in unknown_platform
    wsl2(node)
    node.nvml(init=17)
    node.ldconfig()
    on_wsl = only_cause(node, validate)["fix"]
    assert "WDDM" in on_wsl and "device cgroup" not in on_wsl
    assert "nvidiactl" not in unknown_platform + on_wsl


@pytest.mark.parametrize(("arguments", "name"), [((), "gpu-7"), (("--node-name", "ip-1.internal"), "ip-1.internal")])
def test_a_kubectl_command_names_the_node(node, validate, arguments, name):
    node.under_operator().write("/sys/module/nvidia_modeset/version", "535.104.05\n")
    [warning] = validate(node, "--only", "driver.module-versions", *arguments).warnings
    assert warning["fix"].endswith(f"--field-selector spec.nodeName={name}")


def test_a_fleets_kubectl_command_does_not_name_one_node_for_all(node, validate, tmp_path):
    node.under_operator().write("/sys/module/nvidia_uvm/version", "535.104.05\n")
    for name in ("gpu-a", "gpu-b"):
        (tmp_path / f"{name}.json").write_text(
            json.dumps(validate(node, "--only", "driver", "--node-name", name).report)
        )
    assert "spec.nodeName=gpu-a" in run_main("merge", tmp_path / "gpu-a.json").text
    assert "spec.nodeName=NODE" in run_main("merge", tmp_path / "gpu-a.json", tmp_path / "gpu-b.json").text

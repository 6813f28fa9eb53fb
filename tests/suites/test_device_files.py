import os

import pytest

from tests.support.node import DRIVER_CONTAINER, UVM_MAJOR
from tests.support.twins import twins


def laid_out(node, where):
    """The tree that holds the device files, the path of its /dev there, and the arguments that judge it."""
    if where == "driver container":
        return node.under_operator(), f"{DRIVER_CONTAINER}/dev", []
    node.healthy()
    if where == "root":
        return (inner := node.container()), "/dev", ["--container-root", inner.root]
    return node, "/dev", ["--scope", "container"] if where == "own container" else []


everywhere = pytest.mark.parametrize("where", ["node", "driver container", "own container", "root"])


@everywhere
@twins("driver.device-missing", clues=["/dev/nvidiactl is missing"])
def test_missing(node, broken, where):
    tree, dev, arguments = laid_out(node, where)
    tree.remove(f"{dev}/{'nvidiactl' if broken else 'nvidia-uvm-tools'}")
    return arguments


@everywhere
@twins(
    "driver.device-numbers", clues=["nvidia-uvm is 510:0", f"{UVM_MAJOR}:0"], fix=f"mknod.* c {UVM_MAJOR} 0|Recreate"
)
def test_stale_major(node, broken, where):
    tree, dev, arguments = laid_out(node, where)
    tree.mknod(f"{dev}/nvidia-uvm", 510 if broken else UVM_MAJOR, 0)
    return arguments


@twins("driver.device-missing", clues=["/dev/nvidia1"], fix="mknod -m 666 /dev/nvidia1 c 195 1")
def test_made_at_first_use(node, broken):
    node.healthy().remove("/dev/nvidia1")
    node.program("/usr/bin/nvidia-modprobe", mode=0o4755)
    node.write("/proc/driver/nvidia/params", f"ModifyDeviceFiles: {int(not broken)}\n")


@twins("driver.device-missing", clues=["/dev/nvidia1", "enroot"])
def test_a_launcher_without_privileges_cannot_make_them(node, broken):
    node.healthy().remove("/dev/nvidia1")
    node.program("/usr/bin/nvidia-modprobe", mode=0o4755)
    if broken:
        node.program("/usr/bin/enroot")


def test_a_remade_file_keeps_the_sites_mode_and_group(node, validate):
    node.healthy().remove("/dev/nvidia1")
    node.write("/proc/driver/nvidia/params", "DeviceFileGID: 44\nDeviceFileMode: 432\n")
    fix = validate(node, "--only", "driver.device-files").causes[0]["fix"]
    assert fix.startswith("mknod -m 660 /dev/nvidia1 c 195 1 && chown 0:44 /dev/nvidia1.")


def test_every_rule_that_would_close_the_files_again_is_named(node, validate):
    node.healthy().mknod("/dev/nvidiactl", 195, 255, 0o600)
    node.write("/proc/driver/nvidia/params", "DeviceFileMode: 384\n")
    node.write("/etc/modprobe.d/my gpu.conf", "\ufeff# ours\r\noptions nvidia NVreg_DeviceFileMode=0600\r\n")
    rule = 'KERNEL=="nvidia*", MODE="0600"\n'
    node.write("/etc/udev/rules.d/70-gpu.rules", f'#{rule}{rule}KERNEL=="nvidia-uvm", MODE="0666"\n{rule}')
    node.write("/usr/lib/udev/rules.d/60-masked.rules", rule)
    node.link("/etc/udev/rules.d/60-masked.rules", "/dev/null")
    [cause] = validate(node, "--only", "driver.device-files").causes
    assert [line for line in cause["evidence"] if line.startswith(("/etc", "/usr"))] == [
        "/etc/udev/rules.d/70-gpu.rules:2: mode 0600",
        "/etc/udev/rules.d/70-gpu.rules:4: mode 0600",
        "/etc/modprobe.d/my gpu.conf:2: NVreg_DeviceFileMode=0600",
    ]
    assert "70-gpu.rules" in cause["fix"]
    assert "'/etc/modprobe.d/my gpu.conf'" in cause["fix"]


def test_a_containers_numbers_are_not_passed_without_the_nodes(node, validate):
    inner = node.healthy().container()
    inner.mknod("/dev/nvidia-uvm", 510, 0)
    node.write("/proc/devices", "garbage")
    assert validate(node, "--only", "driver.container-devices", "--container-root", inner.root).status == 3


@twins("driver.device-missing", clues=["/dev/nvidia0 is a directory"])
def test_a_directory_or_a_jails_mount_points(node, broken):
    inner = node.healthy().container()
    for name in inner.device_numbers():
        inner.write(f"/dev/{name}")
    if broken:
        inner.remove("/dev/nvidia0")
        inner.mkdir("/dev/nvidia0")
    return ["--container-root", inner.root]


@twins("driver.device-missing", clues=["nvidia-uvm"])
def test_a_container_has_its_share_under_any_number(node, broken):
    inner, image = node.healthy().container(), node.container("image")
    image.remove("/dev/nvidia*")
    inner.remove("/dev/nvidia1", "/dev/nvidia-modeset", *(["/dev/nvidia-uvm"] if broken else []))
    inner.mknod("/dev/nvidia0", 195, 1)
    return ["--container-root", inner.root, "--container-root", image.root]


@pytest.mark.parametrize("mode", [0o600, 0o660, 0o644])
def test_left_to_root_or_given_to_a_group(node, validate, mode):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    node.healthy().mknod("/dev/nvidiactl", 195, 255, mode)
    assert validate(node, "--only", "driver.device-files").codes == ["driver.device-permissions"]
    os.chown(node / "/dev/nvidiactl", 0, 44)
    outcome = validate(node, "--only", "driver.device-files")
    assert (outcome.warning_codes if mode == 0o660 else outcome.codes) == ["driver.device-permissions"]


@pytest.mark.parametrize("where", ["node", "root"])
@twins("driver.device-permissions", clues=["/dev/nvidia0: mode 0400"], fix="chmod 666")
def test_permissions(node, broken, where):
    tree, dev, arguments = laid_out(node, where)
    tree.mknod(f"{dev}/nvidia0", 195, 0, 0o400 if broken else 0o666)
    return arguments

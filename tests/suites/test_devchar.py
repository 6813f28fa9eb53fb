import os

import pytest

from tests.support.node import CAPS_MAJOR, CONTAINERD_CONFIG, DRIVER_CONTAINER, UVM_MAJOR
from tests.support.toolkits import on_rke2
from tests.support.twins import twins

CODE = "devchar.links-missing"


def without_links(node, runc="1.1.4"):
    node.runc(runc)
    node.remove("/dev/char/*")
    return node


def links_in(folder):
    return {path.name: (os.readlink(path), path.lstat().st_ino) for path in folder.iterdir()}


@twins(CODE, clues=["/dev/char/195:0 is missing", r"runc 1\.1\.4"], fix="--fix")
def test_links_do_not_matter_under_cgroupfs(node, broken):
    without_links(node.healthy())
    if not broken:
        node.replace(CONTAINERD_CONFIG, "SystemdCgroup = true", "")


@twins(CODE, clues=[f"{UVM_MAJOR}:0 -> ../nvidia0"], warning=True)
def test_wrong_link(node, broken):
    node.healthy().link(f"/dev/char/{UVM_MAJOR}:0", "../nvidia0" if broken else "/dev/nvidia-uvm")


@twins(CODE, clues=["nvidia-cap12"], warning=True)
def test_only_the_caps_of_mig_instances_matter(node, broken):
    minor = 12 if broken else 2
    node.healthy().mknod(f"/dev/nvidia-caps/nvidia-cap{minor}", CAPS_MAJOR, minor)


@pytest.mark.parametrize(
    ("runc", "systemd", "fails"),
    [("1.1.2", 252, False), ("1.1.3", 252, True), ("1.1.6", 252, True), ("1.1.7", 240, False), ("1.2.0", 239, True)],
)
def test_affected_versions(node, validate, runc, systemd, fails):
    without_links(node.healthy(), runc).program("/usr/bin/systemctl", f"systemd {systemd}")
    outcome = validate(node, "--only", "devchar")
    assert (outcome.codes, outcome.warning_codes) == (([CODE], []) if fails else ([], [CODE]))


@pytest.mark.parametrize("damage", ["runc crashes", "runc is writable by all", "no runc", "no systemctl", "config"])
def test_missing_links_never_pass_on_a_guess(node, validate, damage):
    without_links(node.healthy(), "1.2.0" if damage == "no systemctl" else "1.1.4")
    if damage == "runc crashes":
        node.program("/usr/bin/runc", status="crash")
    elif damage == "runc is writable by all":
        (node / "/usr/bin/runc").chmod(0o777)
    elif damage == "config":
        node.append(CONTAINERD_CONFIG, "[broken")
    else:
        node.remove(f"/usr/bin/{damage.split()[1]}")
    outcome = validate(node, "--only", "devchar")
    assert (outcome.status, outcome.warning_codes) == (3, [CODE]), outcome
    assert validate(node, "--only", "devchar", "--fix").status == 0


def test_crun_needs_no_version(node, validate):
    without_links(node.healthy()).remove("/usr/bin/runc")
    node.program("/usr/bin/crun", status="crash")
    outcome = validate(node, "--only", "devchar")
    assert (outcome.status, outcome.warning_codes) == (0, [CODE]), outcome


def test_a_bundles_own_runc_counts(node, validate):
    on_rke2(without_links(node.healthy(), "1.2.0"))
    node.program("/var/lib/rancher/rke2/bin/runc", "runc version 1.1.4")
    assert validate(node, "--only", "devchar").codes == [CODE]


def test_without_device_files_nothing_is_proven(node, validate):
    node.healthy().remove("/dev/nvidia*")
    assert validate(node, "--only", "devchar").check("devchar.links")["status"] == "skipped"


def test_fix_makes_and_mends_links_once(node, validate):
    without_links(node.under_operator()).link("/dev/char/195:0", "195:0")
    node.link("/dev/char/1:3", "../null")
    assert validate(node, "--only", "devchar").codes == [CODE]
    assert validate(node, "--only", "devchar", "--fix").status == 0
    made = links_in(node / "/dev/char")
    assert {name: target for name, (target, _) in made.items()} == {"1:3": "../null"} | {
        f"{major}:{minor}": f"{DRIVER_CONTAINER}/dev/{name}" for name, (major, minor) in node.device_numbers().items()
    }
    assert validate(node, "--only", "devchar", "--fix").status == 0
    assert links_in(node / "/dev/char") == made


def test_fix_with_dev_char_mounted_apart(node, validate, tmp_path):
    without_links(node.healthy())
    (apart := tmp_path / "host-dev-char").mkdir()
    assert validate(node, "--only", "devchar", "--fix", "--mounts", f"/dev/char={apart}").status == 0
    assert os.readlink(apart / "195:255") == "/dev/nvidiactl"
    assert not links_in(node / "/dev/char")


def test_fix_does_nothing_without_the_module(node, validate):
    node.installed().devices()
    assert validate(node, "--only", "devchar", "--fix").status == 1
    assert not links_in(node / "/dev/char")


def test_load_modules_makes_no_links(node, validate):
    assert validate(without_links(node.healthy()), "--only", "devchar", "--load-modules").codes == [CODE]


def test_switched_off(node, validate, monkeypatch):
    monkeypatch.setenv("DISABLE_DEV_CHAR_SYMLINK_CREATION", "true")
    outcome = validate(without_links(node.healthy()), "--only", "devchar,toolkit", "--fix")
    assert (outcome.status, outcome.check("devchar.links")["status"]) == (0, "skipped")
    assert not links_in(node / "/dev/char")

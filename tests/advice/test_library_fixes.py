"""The commands in fixes for libraries and device files are carried out, and the node then passes."""

import glob
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import elf
from tests.support.node import BOOTED, MULTIARCH
from tests.support.platforms import debian, wsl2

OLD = "535.104.05"


def carry_out(node, fix):
    """Do what the fix's first sentence says, inside the simulated roots only."""

    def local(path):
        return path if path.startswith(f"{node.root.parent}/") else str(node / path)

    command = fix.rpartition(f"{OLD}: ")[2].split(". ")[0]
    for step in command.split(" && "):
        match shlex.split(step):
            case ["ldconfig"]:
                subprocess.run([elf.ldconfig(), "-r", node.root], check=True, capture_output=True)
            case ["ldconfig", "-r", root]:
                subprocess.run([elf.ldconfig(), "-r", local(root)], check=True, capture_output=True)
            case ["ldconfig", "-n", folder]:
                subprocess.run([elf.ldconfig(), "-n", local(folder)], check=True, capture_output=True)
            case ["ln", "-sf", *targets, folder]:
                for target in targets:
                    node.link(f"{folder}/{os.path.basename(target)}", target)
            case ["rm", "-d", *paths] | ["rm", *paths]:
                for path in paths:
                    for file in glob.glob(local(path)) or [local(path)]:
                        os.unlink(file)
            case ["ln", "-sfn", target, link]:
                os.unlink(local(link))
                os.symlink(target, local(link))
            case ["echo", line, ">>", file]:
                Path(local(file)).write_text(f"{line}\n")
            case ["mknod", "-m", mode, path, "c", major, minor]:
                node.mknod(path, int(major), int(minor), int(mode, 8))
            case ["chmod", mode, *paths]:
                for path in paths:
                    os.chmod(local(path), int(mode, 8))
            case _:
                pytest.fail(f"not a command: {step}")


def link_lost(tree):
    tree.remove(f"{MULTIARCH}/libcuda.so.1")


def off_the_path(tree):
    tree.remove(f"{MULTIARCH}/libcuda.*")
    tree.cuda(folder="/usr/local/nvidia/lib64")
    tree.ldconfig()


def not_in_the_cache(tree):
    off_the_path(tree)
    tree.write("/etc/ld.so.conf.d/gpu.conf", "/usr/local/nvidia/lib64\n")


def stub_in_the_system_directory(tree):
    tree.cuda_stub("/opt/cuda")
    tree.copy(tree / "/opt/cuda/libcuda.so", f"{MULTIARCH}/libcuda.so.1")


def short_name_is_a_stub(tree):
    tree.cuda_stub()
    tree.link(f"{MULTIARCH}/libcuda.so", "/usr/local/cuda/lib64/stubs/libcuda.so")


def short_name_leads_nowhere(tree):
    tree.link(f"{MULTIARCH}/libcuda.so", f"libcuda.so.{OLD}")


def short_name_is_an_old_copy(tree):
    tree.cuda(OLD, "/opt/old", size=1 << 20)
    tree.copy(tree / "/opt/old/libcuda.so", f"{MULTIARCH}/libcuda.so")


def empty_library_wins(tree):
    tree.write(f"{MULTIARCH}/libnvidia-ml.so.{OLD}")
    tree.link(f"{MULTIARCH}/libnvidia-ml.so.1", f"libnvidia-ml.so.{OLD}")


def closed_device(tree):
    tree.mknod("/dev/nvidia0", 195, 0, 0o400)


def missing_and_no_device(tree):
    tree.remove("/dev/nvidia1")
    tree.write("/dev/nvidiactl")


def stale_major(tree):
    tree.mknod("/dev/nvidia-uvm", 510, 0)


ANYWHERE = [
    link_lost,
    off_the_path,
    not_in_the_cache,
    stub_in_the_system_directory,
    short_name_is_a_stub,
    short_name_leads_nowhere,
    short_name_is_an_old_copy,
    empty_library_wins,
    closed_device,
]
CASES = [(damage, "container") for damage in ANYWHERE if damage is not stub_in_the_system_directory]
CASES += [(damage, "node") for damage in [*ANYWHERE, missing_and_no_device, stale_major]]


@pytest.mark.parametrize(("damage", "where"), CASES)
def test_the_fix_works(node, validate, damage, where):
    arguments = ["--only", "driver"]
    tree = node.healthy()
    if where == "container":
        tree = node.container("it's a jail; $HOME")
        arguments += ["--container-root", tree.root]
    damage(tree)
    before = validate(node, *arguments)
    [finding] = before.causes + before.warnings
    carry_out(node, finding["fix"])
    after = validate(node, *arguments)
    assert (after.status, after.warning_codes) == (0, []), after


def copied_over_the_link(node):
    node.nvml(OLD, MULTIARCH, init=18)


def copied_beside_the_right_file(node):
    node.nvml(OLD, init=18)


@pytest.mark.parametrize(
    "damage", [link_lost, stub_in_the_system_directory, copied_over_the_link, copied_beside_the_right_file]
)
def test_the_fix_restores_debians_links(node, validate, damage):
    debian(node)
    damage(node)
    [cause] = validate(node, "--only", "driver").causes
    carry_out(node, cause["fix"])
    after = validate(node, "--only", "driver")
    assert (after.status, after.warning_codes) == (0, []), after


def test_the_libraries_of_a_driver_that_awaits_its_reboot_are_not_removed(node, validate):
    debian(node)
    copied_over_the_link(node)
    node.module_files("/tmp/other", version=OLD)
    modules = f"/usr/lib/modules/{node.kernel}"
    node.mtime = BOOTED + 60
    node.copy(node / "/tmp/other/updates/dkms/nvidia.ko", f"{modules}/nvidia-tesla-535.ko")
    node.append(f"{modules}/modules.dep", "nvidia-tesla-535.ko:\n")
    node.write("/etc/modprobe.d/nvidia.conf", "install nvidia modprobe -i nvidia-tesla-535 $CMDLINE_OPTS\n")
    assert validate(node, "--only", "driver").codes == ["driver.version-mismatch"]


@pytest.mark.parametrize("configured", [True, False])
def test_wsls_driver_is_put_in_the_cache(node, validate, configured):
    wsl2(node)
    node.remove("/etc/ld.so.conf.d/nvidia.conf")
    node.ldconfig()
    if configured:
        node.write("/etc/ld.so.conf.d/ld.wsl.conf", "/usr/lib/wsl/lib\n")
    [warning] = validate(node, "--only", "driver.ld-cache").warnings
    carry_out(node, warning["fix"])
    assert validate(node, "--only", "driver.ld-cache").check("driver.ld-cache")["status"] == "passed"


def test_every_config_file_that_names_a_wrong_directory_is_in_the_fix(node, validate):
    node.healthy().nvml(OLD, "/opt/old", init=18)
    node.write("/etc/ld.so.conf.d/a b.conf", "/opt/old\n")
    node.write("/etc/ld.so.conf.d/c.conf", "/opt/old/\n")
    node.ldconfig()
    fix = validate(node, "--only", "driver.shadowing").causes[0]["fix"]
    assert fix == "Remove /opt/old from '/etc/ld.so.conf.d/a b.conf' and /etc/ld.so.conf.d/c.conf, then run ldconfig"

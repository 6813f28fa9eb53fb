"""The driver's libraries, on the node and in containers."""

import os

import pytest

from tests.support import elf
from tests.support.node import BOOTED, DRIVER_CONTAINER, MULTIARCH, OPERATOR_TOOLKIT, RTX5090, Node
from tests.support.twins import twins

OLD, NEW = "535.104.05", "550.127.05"


def given(inner, *more):
    return ["--container-root", inner.root, *more]


def upgrade_libraries(node, version=NEW):
    node.remove(f"{node.libs}/*.{node.version}")
    node.userspace(version)
    node.nvml(version, init=18)
    node.cuda(version, init=803)
    node.ldconfig()


@twins("driver.library-missing", clues=["libcuda"], fix="apt-get install")
def test_libcuda_is_not_installed(node, broken):
    node.healthy()
    node.remove(f"{MULTIARCH}/{'libcuda.*' if broken else 'libEGL*'}")
    node.ldconfig()


@twins("driver.library-missing", clues=["ptxjit"])
def test_the_jit_compiler_is_not_installed(node, broken):
    node.healthy()
    node.remove(f"{MULTIARCH}/libnvidia-{'ptxjit' if broken else 'cfg'}*")
    node.ldconfig()


@twins("driver.library-missing", clues=["libcuda"], fix="NVIDIA_DRIVER_CAPABILITIES")
def test_container_without_the_compute_capability(node, broken):
    inner = node.healthy().container()
    inner.remove(f"{MULTIARCH}/{'libcuda' if broken else 'libEGL'}*")
    inner.ldconfig()
    return given(inner)


@twins("driver.root-without-driver", warning=True)
def test_an_unpacked_image_only_warns(node, broken):
    inner = node.healthy().container()
    if broken:
        inner.remove(f"{MULTIARCH}/lib*nvidia*", f"{MULTIARCH}/libcuda*", "/dev/nvidia*", "/usr/bin/nvidia*")
    return given(inner)


@pytest.mark.parametrize("damage", ["empty", "truncated", "directory", "not an ELF"])
@twins("driver.library-damaged", clues=["libnvidia-ml"])
def test_damaged_library(node, broken, damage, validate):
    node.healthy()
    path = f"{MULTIARCH}/libnvidia-ml.so.{node.version if broken else OLD}"
    node.write(
        path,
        {"empty": "", "not an ELF": "<html>"}.get(
            damage, (node / f"{MULTIARCH}/libnvidia-ml.so.1").read_bytes()[:3000]
        ),
    )
    if damage == "directory":
        node.remove(path)
        node.mkdir(path)
    if broken:
        assert damage in validate(node, "--only", "driver.libraries-whole").causes[0]["summary"]


@twins("driver.program-damaged", clues=["nvidia-persistenced", "directory"])
def test_program_arrived_as_a_directory(node, broken):
    inner = node.healthy().container()
    inner.remove("/usr/bin/nvidia-persistenced")
    if broken:
        inner.mkdir("/usr/bin/nvidia-persistenced")
    return given(inner)


@twins("driver.smi-missing", warning=True)
def test_no_nvidia_smi(node, broken):
    node.healthy().remove("/usr/bin/nvidia-smi" if broken else "/usr/bin/nvidia-persistenced")


@twins("driver.empty-library-wins", clues=[OLD, "empty", r"550\.90\.12"])
def test_jail_links_to_another_nodes_driver(node, broken):
    jail = node.healthy().container()
    jail.write(f"{MULTIARCH}/libnvidia-ml.so.{OLD}")
    if broken:
        jail.link(f"{MULTIARCH}/libnvidia-ml.so.1", f"libnvidia-ml.so.{OLD}")
    return given(jail)


@twins("driver.shared-jail", clues=[OLD], warning=True)
def test_jail_warns_on_the_lucky_node(node, broken):
    jail = node.healthy().container()
    jail.write(
        f"{MULTIARCH}/libnvidia-ml.so.{OLD}", "" if broken else (jail / f"{MULTIARCH}/libnvidia-ml.so.1").read_bytes()
    )
    return given(jail)


@pytest.mark.parametrize("name", ["libEGL_nvidia.so.0", "libcuda.so.1"])
@twins("driver.soname-link-missing", fix="ldconfig -r")
def test_soname_link_lost(node, broken, name):
    inner = node.healthy().container()
    inner.remove(f"{MULTIARCH}/{name if broken else 'libcuda.so'}")
    return given(inner)


@twins("driver.libraries-off-path", clues=["/usr/lib64", "libcuda"], fix="ld.so.conf.d")
def test_libraries_in_lib64(node, broken):
    return given(node.healthy().container(libdir="/usr/lib64", centos7=not broken))


@twins("driver.libraries-off-path", clues=["/usr/local/nvidia/lib64"])
def test_library_path_was_not_passed_on(node, broken):
    inner = node.healthy().container(libdir="/usr/local/nvidia/lib64")
    return given(inner, "--library-path", "/opt/lib" if broken else "/opt/lib:/usr/local/nvidia/lib64/")


@twins("driver.stale-ld-cache", clues=["ld.so.cache"], fix="^ldconfig$")
def test_the_nodes_cache_lacks_the_driver(node, broken):
    node.healthy().remove(f"{MULTIARCH}/libcuda*", f"{MULTIARCH}/libnvidia-ml*")
    node.ldconfig()
    node.userspace()
    if not broken:
        node.ldconfig()


@pytest.mark.parametrize(("home", "used"), [("/opt/nvidia/toolkit", True), ("/mnt/x", True), (OPERATOR_TOOLKIT, False)])
def test_a_stale_cache_fails_only_under_a_toolkit_in_use(node, validate, home, used):
    node.healthy().remove(f"{MULTIARCH}/libcuda*")
    node.without_toolkit()
    node.userspace()
    for name in ("nvidia-container-cli", "nvidia-container-runtime"):
        node.program(f"{home}/{name}")
    node.containerd(f"{home}/nvidia-container-runtime" if used else "/usr/bin/runc")
    outcome = validate(node, "--only", "driver.ld-cache")
    assert (outcome.codes if used else outcome.warning_codes) == ["driver.stale-ld-cache"], outcome


@pytest.mark.parametrize(("mounted", "live"), [(True, True), (True, False), (False, False)])
def test_files_that_a_driver_container_left_do_not_hide_the_hosts_mismatch(node, validate, mounted, live):
    node.healthy().set(driver_root=DRIVER_CONTAINER).system(DRIVER_CONTAINER)
    node.userspace()
    upgrade_libraries(node.set(driver_root=""))
    if mounted:
        node.mount(DRIVER_CONTAINER, "overlay")
    if live:
        node.process(2100, "nvidia-driver")
    assert validate(node, "--only", "driver.version-mismatch").status == (0 if live else 1)


@twins("driver.stale-ld-cache", clues=["ld.so.conf"])
def test_ldconfig_has_not_run_in_the_container(node, broken):
    inner = node.healthy().container(libdir="/usr/local/nvidia/lib64")
    inner.write("/etc/ld.so.conf.d/nvidia.conf", "# mounted later\r\n/usr/local/nvidia/lib64\r\n")
    if not broken:
        inner.ldconfig()
    return given(inner)


@twins("driver.stub-wins", clues=["stubs"], fix="Remove /usr/local/cuda/lib64/stubs from LD_LIBRARY_PATH")
def test_stub_on_the_library_path(node, broken):
    inner = node.healthy().container()
    inner.cuda_stub()
    return given(inner, "--library-path", "/usr/local/cuda/lib64" + "/stubs" * broken)


@twins("driver.stub-wins", fix=r"^rm .*/libcuda\.so\.1")
def test_stub_copied_into_the_system_folder(node, broken):
    node.healthy().cuda_stub("/opt/cuda")
    if broken:
        node.copy(node / "/opt/cuda/libcuda.so", f"{MULTIARCH}/libcuda.so.1")


@pytest.mark.parametrize("fault", ["older", "geforce"])
@twins("driver.compat-wins", clues=["compat"])
def test_compat_library(node, broken, fault):
    node.healthy(version="570.124.06", **({"model": RTX5090} if broken and fault == "geforce" else {}))
    inner = node.container()
    inner.cuda(OLD if broken and fault == "older" else "580.65.06", "/usr/local/cuda/compat")
    inner.write("/etc/ld.so.conf.d/00-compat.conf", "/usr/local/cuda/compat\n")
    inner.ldconfig()
    return given(inner)


@twins("driver.library-shadowed", clues=["/opt/old", OLD], fix="ld.so.conf.d")
def test_an_old_copy_is_found_first(node, broken):
    node.healthy().nvml(OLD, "/opt/old", init=18)
    node.write(f"/etc/ld.so.conf.d/{'a' if broken else 'z'}.conf", "/opt/old\n")
    node.ldconfig()


@twins("driver.version-mismatch", clues=[NEW, r"550\.90\.12", "pending"], fix="reboot")
def test_upgraded_but_not_rebooted(node, broken):
    node.healthy().set(mtime=BOOTED + 60)
    if broken:
        node.module_files(version=NEW)
        upgrade_libraries(node)


@twins("driver.old-module-at-boot", clues=[NEW, "initramfs"], fix="update-initramfs")
def test_old_module_in_the_initramfs(node, broken):
    node.healthy()
    if broken:
        node.module_files(version=NEW)
        upgrade_libraries(node)


@twins("driver.module-not-upgraded", clues=[NEW, "on disk"], fix="dkms")
def test_only_the_libraries_were_upgraded(node, broken):
    node.healthy().set(mtime=BOOTED + 60)
    if broken:
        upgrade_libraries(node)


@twins("driver.stale-links", clues=[OLD, "link"], fix=f"rm .*{OLD} && ldconfig")
def test_stale_links(node, broken):
    node.healthy().nvml(OLD, init=18)
    if not broken:
        node.nvml()


@twins("driver.mixed-versions", clues=["libcuda", NEW])
def test_half_an_upgrade(node, broken):
    node.healthy().remove(f"{MULTIARCH}/libcuda.*")
    node.cuda(NEW, init=803) if broken else node.cuda()


@twins("driver.container-mismatch", clues=[OLD, r"550\.90\.12"])
def test_driver_baked_into_the_image(node, broken):
    return given(node.healthy().container(version=OLD if broken else node.version))


@twins("driver.stale-process", clues=["4242", OLD])
def test_process_maps_a_replaced_library(node, broken):
    inner = node.healthy().container()
    node.process(4242, "python", host=False)
    node.link("/proc/4242/root", inner.root)
    node.write("/proc/4242/mountinfo")
    mapped = f"libcuda.so.{OLD} (deleted)" if broken else f"libcuda.so.{node.version}"
    node.write(
        "/proc/4242/maps", f"7f00-7f10 r-xp 00000000 08:01 42   {MULTIARCH}/{mapped}\n7f10-7f20 rw-p 0 00:00 0\n"
    )
    return ["--pid", 4242]


@twins("glibc.libc-shadowed", clues=[r"libc\.so\.6", "/driver-root/lib64", r"2\.17"], fix="LD_LIBRARY_PATH")
def test_the_hosts_libc_on_the_library_path(node, broken):
    inner = node.healthy().container()
    host = Node(inner / "/driver-root", centos7=True)
    host.system()
    host.userspace()
    if not broken:
        host.remove(*(f"/usr/lib64/{name}" for name in elf.GLIBC_SONAMES))
    return given(inner, "--library-path", "/driver-root/lib64")


@twins("glibc.libc-shadowed", warning=True)
def test_the_same_libc_from_another_folder_only_warns(node, broken):
    inner = node.healthy().container()
    inner.system("/host")
    return given(inner, "--library-path", f"{'/host' if broken else ''}{MULTIARCH}")


@twins("glibc.toolkit-too-new", clues=[r"GLIBC_2\.27", r"2\.17", "libnvidia-container"], fix="toolkit.version")
def test_toolkit_needs_a_newer_glibc(node, broken):
    node.set(centos7=True).under_operator(needs_glibc_2_27=broken)


@twins("glibc.toolkit-unloadable", clues=[r"libnvidia-container\.so\.1"])
def test_toolkit_library_is_gone(node, broken):
    node.healthy()
    if broken:
        node.remove(f"{MULTIARCH}/libnvidia-container.so*")


@twins("glibc.driver-unloadable", clues=[r"GLIBC_2\.27", r"2\.17"])
def test_image_is_too_old_for_the_driver(node, broken):
    inner = node.healthy().container(centos7=broken)
    path = f"{inner.libs}/libnvidia-ptxjitcompiler.so.{node.version}"
    inner.library(path, "libnvidia-ptxjitcompiler.so.1", elf.NEEDS_GLIBC_2_27, portable=False)
    return given(inner)


@twins("glibc.absent", clues=["musl"])
def test_alpine(node, broken):
    inner = node.healthy().container()
    inner.write("/lib/ld-musl-x86_64.so.1", "musl")
    if broken:
        inner.remove(f"/usr{elf.LOADER}", f"{MULTIARCH}/ld-*", f"{MULTIARCH}/libc.so.6")
    return given(inner)


@twins("glibc.absent", clues=["loader is missing or damaged"])
def test_the_containers_loader_is_empty(node, broken):
    inner = node.healthy().container()
    if broken:
        inner.write(f"/usr{elf.LOADER}")
    return given(inner)


def test_a_foreign_libc_does_not_pass_once_the_own_is_gone(node, validate):
    inner = node.healthy().container()
    inner.system("/host")
    inner.remove(f"{MULTIARCH}/libc.so.6")
    assert validate(node, "--only", "glibc", *given(inner, "--library-path", f"/host{MULTIARCH}")).status == 3


def test_a_directory_with_a_libc_is_not_advised_for_the_path(node, validate):
    inner = node.healthy().container(libdir="/usr/local/nvidia/lib64")
    inner.copy(inner / f"{MULTIARCH}/libc.so.6", "/usr/local/nvidia/lib64/libc.so.6")
    fix = validate(node, "--only", "driver.loader-path", *given(inner)).causes[0]["fix"]
    assert "ld.so.conf" not in fix
    assert "libc" in fix


def test_two_faults_in_one_root_are_two_causes(node, validate):
    inner = node.healthy().container()
    inner.remove("/usr/bin/nvidia-smi", f"{MULTIARCH}/libcuda.so.1")
    inner.mkdir("/usr/bin/nvidia-smi")
    outcome = validate(node, "--only", "driver", *given(inner))
    assert sorted(outcome.codes) == ["driver.program-damaged", "driver.soname-link-missing"]


def test_a_container_that_inherits_the_nodes_fault_is_no_second_cause(node, validate):
    inner = node.healthy().container(version=NEW)
    node.set(mtime=BOOTED + 60).module_files(version=NEW)
    upgrade_libraries(node)
    assert validate(node, *given(inner)).codes == ["driver.version-mismatch"]


def test_our_own_container_is_judged_by_the_library_path_that_was_set_aside(node, validate, monkeypatch):
    node.healthy().system("/host")
    Node(node / "/old", centos7=True).system()
    monkeypatch.setenv("GPUVALIDATE_SAVED_LD_LIBRARY_PATH", "/old/lib64")
    outcome = validate(node, "--scope", "container", "--only", "glibc")
    assert [(cause["code"], cause["subject"]) for cause in outcome.causes] == [("glibc.libc-shadowed", "container")]
    monkeypatch.delenv("GPUVALIDATE_SAVED_LD_LIBRARY_PATH")
    monkeypatch.setenv("GPUVALIDATE_SAVED_LD_PRELOAD", "/old/lib64/libc.so.6")
    assert validate(node, "--scope", "container", "--only", "glibc").codes == ["glibc.libc-shadowed"]


def test_a_process_that_does_not_exist_is_a_usage_error(node, validate):
    outcome = validate(node.healthy(), "--pid", os.getpid() + 100_000)
    assert outcome.status == 2
    assert "no process" in outcome.log


def test_a_jail_that_is_not_mounted_never_passes(node, validate, tmp_path):
    (tmp_path / "jail").mkdir()
    outcome = validate(node.healthy(), "--container-root", tmp_path / "jail")
    assert (outcome.status, "is that root mounted?" in outcome.text) == (3, True), outcome


@twins("driver.program-damaged", clues=["nvidia-smi", "not an ELF file"])
def test_nvidia_smi_is_garbage_rather_than_a_script(node, broken):
    node.healthy().write("/usr/bin/nvidia-smi", "garbage" if broken else "#!/bin/sh\nexec /opt/smi\n", 0o755)

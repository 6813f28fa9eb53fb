"""The five founding incidents, with NVIDIA's own libraries and the real glibc 2.17.

Each test first shows the real program failing as it did in the field, then that we name that cause alone.
With no GPU behind it, a sound nvidia-smi gets as far as exit status 9.
"""

import pytest

from tests.support import parts
from tests.support.chroot import chroot
from tests.support.node import DRIVER_CONTAINER, MULTIARCH, OPERATOR_TOOLKIT, P4, Node

NO_DRIVER, NO_LIBRARY = 9, 12
SMI = "/usr/bin/nvidia-smi"


def with_real_driver(node, **settings):
    """A healthy node, and beside it a root that holds NVIDIA's libraries of the same version."""
    node.healthy(version=parts.nvidia_version(535))
    inner = Node(node.root.with_name("container"), version=node.version, **settings)
    inner.system()
    inner.real_userspace(535)
    inner.devices()
    inner.ldconfig()
    return inner


def smi(inner, **variables):
    # Without its device files, so that the real library cannot reach a real GPU of this machine.
    inner.remove("/dev/nvidia*")
    status = chroot(inner, SMI, **variables).returncode
    inner.remove("/dev/nvidia*")
    inner.devices()
    return status


def test_the_sound_container_works_and_passes(node, validate):
    inner = with_real_driver(node)
    assert smi(inner) == NO_DRIVER
    outcome = validate(node, "--container-root", inner.root)
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome


def test_1_a_program_arrives_as_a_directory(node, validate):
    inner = with_real_driver(node)
    inner.remove(SMI)
    inner.mkdir(SMI)
    assert smi(inner) == 126
    assert validate(node, "--container-root", inner.root).codes == ["driver.program-damaged"]


def test_1_the_soname_link_is_lost(node, validate):
    inner = with_real_driver(node)
    inner.remove(f"{MULTIARCH}/libnvidia-ml.so.1")
    assert smi(inner) == NO_LIBRARY
    assert validate(node, "--container-root", inner.root).codes == ["driver.soname-link-missing"]


def test_1_the_libraries_land_in_lib64_and_the_fix_works(node, validate):
    inner = with_real_driver(node, libdir="/usr/lib64")
    # nvidia-smi also tries /usr/lib64 by itself, so it hides this fault. A CUDA program does not.
    inner.program("/usr/bin/workload", needed=["libcuda.so.1"])
    assert smi(inner) == NO_DRIVER
    assert "libcuda.so.1: cannot open shared object file" in chroot(inner, "/usr/bin/workload").stderr
    outcome = validate(node, "--container-root", inner.root)
    assert outcome.codes == ["driver.libraries-off-path"]
    assert outcome.causes[0]["fix"].startswith(
        f"echo /usr/lib64 >> {inner.root}/etc/ld.so.conf.d/nvidia.conf && ldconfig"
    )

    inner.write("/etc/ld.so.conf.d/nvidia.conf", "/usr/lib64\n")
    inner.ldconfig()
    assert chroot(inner, "/usr/bin/workload").returncode == 0
    assert validate(node, "--container-root", inner.root).status == 0


def test_2_two_drivers_share_a_jail(node, validate):
    jail = with_real_driver(node)
    jail.write(f"{MULTIARCH}/libnvidia-ml.so.550.90.12")
    lucky = validate(node, "--container-root", jail.root)
    assert (smi(jail), lucky.status, lucky.warning_codes) == (NO_DRIVER, 0, ["driver.shared-jail"])

    jail.link(f"{MULTIARCH}/libnvidia-ml.so.1", "libnvidia-ml.so.550.90.12")
    assert smi(jail) == NO_LIBRARY
    assert validate(node, "--container-root", jail.root).codes == ["driver.empty-library-wins"]


def centos7(node, **toolkit):
    node.set(centos7=True, kernel="3.10.0-1160.el7.x86_64").under_operator(**toolkit)
    node.without_containerd()
    node.docker(f"{OPERATOR_TOOLKIT}/nvidia-container-runtime", "19.03.6")
    return node


@pytest.mark.parametrize("too_new", [True, False])
def test_3_the_toolkit_needs_a_newer_glibc(node, validate, too_new):
    centos7(node, needs_glibc_2_27=too_new)
    real = chroot(node, f"{OPERATOR_TOOLKIT}/nvidia-container-cli.real", LD_LIBRARY_PATH=OPERATOR_TOOLKIT)
    assert ("GLIBC_2.27' not found" in real.stderr) == too_new
    assert validate(node).codes == (["glibc.toolkit-too-new"] if too_new else [])


def test_3_nothing_starts_after_the_reboot(node, validate):
    centos7(node, version="1.4.0", fallback=False)
    before = validate(node)
    assert before.status == 0
    assert any("deadlock" in code for code in before.warning_codes)

    node.remove("/run/nvidia/*", "/proc/driver", "/sys/module/*", "/dev/char/*", "/sys/devices/*/*/driver")
    node.mkdir(DRIVER_CONTAINER)
    node.machine()
    after = validate(node, "--wait", "1m")
    assert ["deadlock" in code for code in after.codes] == [True]
    assert "waiting" not in after.log


def test_4_the_hosts_libc_replaces_the_containers(node, validate):
    inner = with_real_driver(node.set(model=P4))
    host = Node(inner / "/driver-root", centos7=True)
    host.system()
    host.real_userspace(535)
    assert smi(inner, LD_LIBRARY_PATH="/driver-root/lib64") not in (0, NO_DRIVER, NO_LIBRARY)
    outcome = validate(node, "--container-root", inner.root, "--library-path", "/driver-root/lib64")
    assert outcome.codes == ["glibc.libc-shadowed"]
    assert smi(inner, LD_PRELOAD="/driver-root/lib64/libnvidia-ml.so.1") == NO_DRIVER


def test_5_loaded_modules_are_never_loaded_again(node, validate):
    node.set(kernel="5.15.122-flatcar")
    node.under_operator(modules=f"{DRIVER_CONTAINER}/opt/nvidia/{node.version}/lib/modules/{node.kernel}")
    node.os_release("flatcar", "3510.2.6", "coreos")
    for root in ("", DRIVER_CONTAINER):
        node.program(f"{root}/usr/sbin/modprobe", "FATAL: Module nvidia not found", status=1)
    node.runc("1.1.4")
    node.remove("/dev/char/*")
    assert [code.partition(".")[0] for code in validate(node).codes] == ["devchar"]
    assert validate(node, "--skip", "devchar").status == 0

    mended = validate(node, "--fix", "--load-modules", "--log-level", "debug")
    assert mended.status == 0, mended
    assert "modprobe " not in "".join(line for line in mended.log.splitlines() if " run " in line)

"""NVIDIA's real libraries, as Debian lays them out, and the real device files."""

import pytest

from tests.vm.faults import (
    BACK,
    CURRENT,
    DEAD_CARDS,
    LIB,
    MODULES,
    NVIDIA_KO,
    OLD,
    WHOLE,
    Fault,
    aside,
    bring_about,
    each,
    replace_in,
)

pytestmark = pytest.mark.e2e

# ldconfig removes Debian's links while they lead nowhere.
RELINK = f"ldconfig -n {CURRENT}; update-alternatives --quiet --auto nvidia; ldconfig"
CONFIG = "/etc/ld.so.conf.d/00-test.conf"
OLD_VERSION = f"$(ls {OLD} | sed -n s/^libcuda.so.4/4/p)"
VERSION = "$(cat /sys/module/nvidia/version)"
OLD_MODULE = replace_in(f"{MODULES}/updates/dkms/*", f"version={VERSION}", f"version={OLD_VERSION}")
JAIL = ("--container-root", "/jail")
MAKE_JAIL = (
    f"mkdir -p /jail/etc /jail{LIB}; cp -P --parents /lib /lib64 /usr/lib64/ld-* {LIB}/{{ld-linux*,libc.so.6}} /jail"
)
FILL_JAIL = f"{MAKE_JAIL}; cp -l {CURRENT}/*.so.535* /jail{LIB}"
FIRST_SENTENCE = r"(.*?)\. [A-Z].*"


def old_instead(library="lib*"):
    """A command that puts driver 470's libraries in the place of 535's."""
    return f"{aside(f'{CURRENT}/{library}.so.535*')}; cp -P {OLD}/{library}.so.* {CURRENT}; ldconfig"


NEW_AGAIN = f"rm {CURRENT}/*.so.470*; {BACK}; {RELINK}"

LIBRARIES = [
    Fault(
        "470 is copied into the system's directory",
        "driver.library-shadowed",
        f"cp {OLD}/lib*.so.470* {LIB}; ldconfig",
        "of driver 470.* is found before that of 535",
        WHOLE,
        undo=RELINK,
    ),
    Fault(
        "the links lead to 470",
        "driver.stale-links",
        f"cp -P {OLD}/lib* {CURRENT}; ldconfig",
        "stale link to driver 470",
        WHOLE,
    ),
    Fault(
        "470 is installed, and its module awaits a reboot",
        "driver.version-mismatch",
        f"{old_instead()}; {OLD_MODULE}",
        "Driver 470.* is installed, but module 535.* is still loaded.*a reboot is pending",
        undo=NEW_AGAIN,
    ),
    Fault(
        "470 was installed before the boot",
        "driver.old-module-at-boot",
        f"{old_instead()}; {OLD_MODULE}; touch -d yesterday {NVIDIA_KO} {MODULES}/modules.dep",
        "Old module 535.* was loaded at boot",
        undo=NEW_AGAIN,
    ),
    Fault("470 without its module", "driver.module-not-upgraded", old_instead(), "still 535", undo=NEW_AGAIN),
    Fault(
        "only NVML is asked",
        "driver.nvml-error",
        old_instead(),
        "differ in version.* 18 ",
        undo=NEW_AGAIN,
        arguments=("-k", "nvml"),
    ),
    Fault(
        "only libcuda is 470's",
        "driver.mixed-versions",
        old_instead("libcuda"),
        "libcuda.so.1 is of driver 470",
        undo=NEW_AGAIN,
        beside=(DEAD_CARDS,),
    ),
    Fault(
        "an older cuda-compat",
        "driver.compat-wins",
        f"mkdir -p /opt/cuda/compat; cp {OLD}/libcuda.so.470* /opt/cuda/compat\n"
        f"echo /opt/cuda/compat > {CONFIG}; ldconfig",
        "older than the driver",
        f"Remove /opt/cuda/compat from {CONFIG}, then run (.*)",
        by_hand=f"sed -i '\\,/opt/cuda/compat,d' {CONFIG}",
        undo=f"rm -r {CONFIG} /opt/cuda",
        beside=(DEAD_CARDS,),
    ),
    Fault(
        "a stub in place of Debian's link",
        "driver.stub-wins",
        f"rm {LIB}/libcuda.so.1; ld -shared -b binary /etc/hostname -o {LIB}/libcuda.so.1",
        "link-time stub",
        WHOLE,
        undo=RELINK,
        beside=(DEAD_CARDS,),
    ),
    Fault(
        "Debian's links are lost",
        "driver.soname-link-missing",
        f"rm {LIB}/libnvidia-ml.so.1 {CURRENT}/libcuda.so.1; ldconfig",
        f"{LIB}/libnvidia-ml.so.1 is missing",
        WHOLE,
        undo=RELINK,
    ),
    Fault(
        "moved off the loader's path",
        "driver.libraries-off-path",
        f"mkdir /usr/local/nvidia; mv {CURRENT} /usr/local/nvidia/lib64; ldconfig",
        "does not search /usr/local/nvidia/lib64",
        WHOLE,
        undo=f"mv /usr/local/nvidia/lib64 {CURRENT}; rm -d /usr/local/nvidia /etc/ld.so.conf.d/nvidia.conf; {RELINK}",
    ),
    Fault(
        "no ld.so.cache",
        "driver.stale-ld-cache",
        "rm /etc/ld.so.cache",
        "ld.so.cache is stale",
        WHOLE,
        beside=(DEAD_CARDS,),
        warning=True,
    ),
    Fault(
        "libcuda.so is 470's",
        "driver.unversioned-library",
        f"ln -sf {OLD}/libcuda.so.1 {LIB}/libcuda.so; ldconfig",
        "libcuda.so on the node is of driver 470",
        WHOLE,
        undo=RELINK,
        beside=(DEAD_CARDS,),
        warning=True,
    ),
    Fault("no library", "driver.not-installed", aside(f"{CURRENT}/*"), "not installed", undo=BACK),
    Fault(
        "no JIT compiler",
        "driver.library-missing",
        aside(f"{CURRENT}/libnvidia-ptx*"),
        "lacks libnvidia-ptxjitcompiler",
        undo=BACK,
        beside=(DEAD_CARDS,),
    ),
    Fault(
        "NVML is cut short",
        "driver.library-damaged",
        f"file=$(echo {CURRENT}/libnvidia-ml.so.535*); {aside('$file')}; head -c 100K /aside$file > $file",
        "libnvidia-ml.so.1 on the node is",
        undo=BACK,
    ),
    Fault(
        "NVML is gone, and only NVML is asked",
        "driver.nvml-unloadable",
        aside(f"{CURRENT}/libnvidia-ml*"),
        "cannot be loaded",
        undo=BACK,
        arguments=("-k", "nvml"),
    ),
    Fault(
        "NVML's code is overwritten",
        "driver.nvml-crash",
        f"file=$(echo {CURRENT}/libnvidia-ml.so.535*); {aside('$file')}; cp /aside$file $file\n"
        "dd if=/dev/zero of=$file bs=128K seek=1 count=8 conv=notrunc",
        "NVML crashes",
        undo=BACK,
        arguments=("-k", "nvml"),  # or the dead cards would explain it
    ),
    Fault(
        "nvidia-smi is a directory",
        "driver.program-damaged",
        f"{aside('/usr/bin/nvidia-smi')}; mkdir /usr/bin/nvidia-smi",
        "is a directory",
        undo=f"rmdir /usr/bin/nvidia-smi; {BACK}",
        beside=(DEAD_CARDS,),
    ),
    Fault(
        "no nvidia-smi",
        "driver.smi-missing",
        aside("/usr/bin/nvidia-smi"),
        "not installed",
        undo=BACK,
        beside=(DEAD_CARDS,),
        warning=True,
    ),
]
ROOTS = [
    Fault(
        "a root without a driver",
        "driver.root-without-driver",
        MAKE_JAIL,
        "No driver libraries in /jail",
        undo="rm -r /jail",
        arguments=JAIL,
        beside=(DEAD_CARDS,),
        warning=True,
    ),
    Fault(
        "a root with 470",
        "driver.container-mismatch",
        f"{MAKE_JAIL}; cp -P {OLD}/lib* /jail{LIB}",
        "in /jail is of driver 470",
        undo="rm -r /jail",
        arguments=JAIL,
        beside=(DEAD_CARDS,),
    ),
    Fault(
        "a root that a node with 470 shares",
        "driver.shared-jail",
        f"{FILL_JAIL}; ldconfig -r /jail; touch /jail{LIB}/libnvidia-ml.so.{OLD_VERSION}",
        "Empty files of driver 470",
        undo="rm -r /jail",
        arguments=JAIL,
        beside=(DEAD_CARDS,),
        warning=True,
    ),
    Fault(
        "a root in which a node with 470 ran ldconfig",
        "driver.empty-library-wins",
        f"{FILL_JAIL}; cp {OLD}/libnvidia-ml.so.470* /jail{LIB}; rm /jail{LIB}/libnvidia-ml.so.535*\n"
        f"ldconfig -r /jail; truncate -s 0 /jail{LIB}/*.so.470*; cp {CURRENT}/libnvidia-ml.so.535* /jail{LIB}",
        "leads to an empty file of driver 470",
        r".*Once no node runs [\d.]+: (.*)",
        undo="rm -r /jail",
        arguments=JAIL,
        beside=(DEAD_CARDS,),
    ),
]
DEVICE_FILES = [
    Fault(
        "missing, and nothing makes them",
        "driver.device-missing",
        "rm /dev/nvidiactl /dev/nvidia1 /dev/nvidia-uvm; chmod u-s /usr/bin/nvidia-modprobe",
        "/dev/nvidia1 is missing",
        FIRST_SENTENCE,
        undo="chmod u+s /usr/bin/nvidia-modprobe",
        beside=(DEAD_CARDS,),
    ),
    Fault(
        "a directory",
        "driver.device-missing",
        "rm /dev/nvidia0; mkdir /dev/nvidia0",
        "/dev/nvidia0 is a directory",
        FIRST_SENTENCE,
        beside=(DEAD_CARDS,),
    ),
    Fault(
        "a stale major",
        "driver.device-numbers",
        "rm /dev/nvidia-uvm; mknod -m 666 /dev/nvidia-uvm c 510 0",
        "/dev/nvidia-uvm is 510:0",
        FIRST_SENTENCE,
        beside=(DEAD_CARDS,),
    ),
    Fault(
        "only for root",
        "driver.device-permissions",
        "chmod 600 /dev/nvidiactl /dev/nvidia0",
        "mode 0600",
        WHOLE,
        beside=(DEAD_CARDS,),
    ),
]
FAULTS = [*LIBRARIES, *ROOTS, *DEVICE_FILES]


@each(FAULTS)
def test_it_is_named_and_its_fix_works(machine, fault):
    bring_about(machine, fault)
    # NVML starts again, and finds that the cards do not.
    assert machine.attempt("nvidia-smi").text == "No devices were found\n"

"""GPUs, kernel modules, libraries, device files and NVML.

The driver is looked for on the loader's path, in the GPU Operator's driver container, and where WSL2, Jetson, GKE,
Container-Optimized OS, Bottlerocket, Talos, Flatcar and NixOS keep it. --driver-root names another place. Of several
drivers, the one that fits the loaded module is judged.

A driver container that was removed can leave files in /run/nvidia/driver. So where the host has a driver too, that
directory counts only in two cases:
- The driver pod has written its ready file.
- It is a mount point, and either a driver container runs or the host has no device files of its own.

The library checks judge the node, or the container that gpuvalidate runs in, and each --container-root and --pid. They
work out from the files what the dynamic loader would do, so nothing in those roots is run.

The node's state today comes before the kernel log, which also holds the lines of earlier failures. A line counts only
if the last attempt to load the module, or to start that GPU, wrote it, and the module's file has not changed since.
Where such a line is all that is known, the cause quotes it and says so.
"""

from gpuvalidate import Validator
from gpuvalidate.node.kernel.loaded import GPUS_DIRECTORY, VERSION_FILE
from gpuvalidate.node.kernel.modprobe import load_missing_modules
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER, VALIDATIONS

pytest_plugins = ["gpuvalidate.suites.driver.fixtures"]

validator = Validator(
    suite="gpuvalidate.suites.driver",
    watches=(
        "/sys/module",
        "/sys/module/nvidia/initstate",
        "/sys/bus/pci/drivers/nvidia",
        GPUS_DIRECTORY,
        "/dev",
        "/etc/ld.so.cache",
        VALIDATIONS,
        f"{DRIVER_CONTAINER}/dev",
        f"{DRIVER_CONTAINER}/etc/ld.so.cache",
        VERSION_FILE,
    ),
    repair=load_missing_modules,
    repair_under=["load-modules"],
)

"""GPUs, kernel modules, libraries, device files and NVML."""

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
)

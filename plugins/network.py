"""RDMA adapters and their ports, the way from a GPU to them, and IMEX."""

from gpuvalidate import Validator
from gpuvalidate.node.network.adapters import ADAPTERS
from gpuvalidate.node.network.device_files import DEVICE_DIRECTORY

pytest_plugins = ["gpuvalidate.suites.network.fixtures"]
validator = Validator(
    suite="gpuvalidate.suites.network",
    watches=(ADAPTERS, f"{ADAPTERS}/*/ports/*/state", DEVICE_DIRECTORY),
)

"""CUDA starts, and a kernel computes the right answer on every GPU.

It needs no CUDA toolkit. It does not start CUDA on a vGPU host, or where NVML hangs or fails.
"""

from gpuvalidate import Validator

validator = Validator(
    suite="gpuvalidate.suites.cuda", watches=("/run/nvidia-fabricmanager", "/dev/nvidia-caps"), gpu_use="cuda"
)
pytest_plugins = ["gpuvalidate.suites.driver.nvml_fixtures", "gpuvalidate.suites.cuda.fixtures"]

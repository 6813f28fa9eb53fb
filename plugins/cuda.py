"""CUDA starts, and a kernel computes the right answer on every GPU."""

from gpuvalidate import Validator

validator = Validator(suite="gpuvalidate.suites.cuda", watches=("/run/nvidia-fabricmanager", "/dev/nvidia-caps"))
pytest_plugins = ["gpuvalidate.suites.driver.nvml_fixtures", "gpuvalidate.suites.cuda.fixtures"]

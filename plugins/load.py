"""Under load, each GPU's memory, links and arithmetic give right results, and none is slow. Needs --load-test."""

from gpuvalidate import Validator

validator = Validator(suite="gpuvalidate.suites.load", enabled_by="load-test", gpu_use="load")
pytest_plugins = [
    "gpuvalidate.suites.driver.nvml_fixtures",
    "gpuvalidate.suites.cuda.fixtures",
    "gpuvalidate.suites.load.fixtures",
]

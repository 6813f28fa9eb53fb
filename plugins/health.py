"""Each GPU is on the bus, its memory and links are sound, and it is set up for work."""

from gpuvalidate import Validator

validator = Validator(suite="gpuvalidate.suites.health")
pytest_plugins = ["gpuvalidate.suites.driver.nvml_fixtures"]

"""Each GPU is on the bus, its memory and links are sound, and it is set up for work.

A check passes only for the GPUs that answered its query. It is skipped if no GPU supports the query, or MIG hides it.
If the query is refused or fails, the checks of ECC errors, spare memory, recovery and compute mode are undecided, and
the others are listed as not checked. So is a check whose query a replayed file lacks. If a GPU does not answer at all,
the validator is blocked by that cause.

Signs of wear only warn. They are read from NVML, sysfs and the kernel log. A rate since boot is the count divided by
the uptime. A rate between runs needs --state-dir.
"""

from gpuvalidate import Validator

validator = Validator(suite="gpuvalidate.suites.health")
pytest_plugins = ["gpuvalidate.suites.driver.nvml_fixtures"]

"""The driver's sources that DKMS knows, and its logs of building them."""

import re

from msgspec import Struct

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root

DKMS = "/var/lib/dkms"
LONGEST_LOG = 32 << 20
NOT_THE_DRIVER = re.compile(r"nvidia[-_](fs|peer|bl)")
LOG_HEADER = re.compile(r"DKMS make\.log for (nvidia\S{0,40})[-/](\d{2,4}\.[\d.]+) for kernel (\S{1,80})")
MAKE_GAVE_UP = re.compile(r"^make(?:\[\d+\])?: \*\*\* .*|^# exit code: [1-9].*", re.MULTILINE)
# The first of these says why. Kbuild also echoes a command that holds "ERROR:", but indents it.
BUILD_ERROR = re.compile(
    r"^(?:\S[^\n]{0,200}: (?:fatal )?error: |(?:ERROR|FATAL): |\S[^\n]{0,80}: (?:command )?not found$).*", re.MULTILINE
)


class DkmsBuild(Struct, frozen=True):
    log: str  # the path of make.log
    version: str
    kernel: str
    error: str | None  # the line that says why it failed; None if it did not fail


def dkms_packages(root: Root) -> list[str]:
    """Return the driver sources that DKMS knows, such as nvidia/550.120."""
    paths = root.glob(f"{DKMS}/nvidia*/[0-9]*")
    return [path.removeprefix(f"{DKMS}/") for path in paths if not NOT_THE_DRIVER.search(path)]


@if_known(otherwise=[])
@fact
def dkms_builds(root: Root) -> list[DkmsBuild]:
    """Return the builds whose directory DKMS has left behind, as it does after a failure."""
    logs = [f"{DKMS}/{package}/build/make.log" for package in dkms_packages(root)]
    builds = [parse_make_log(log, root.text(log, LONGEST_LOG) or "") for log in logs]
    return [build for build in builds if build]


def parse_make_log(path: str, text: str) -> DkmsBuild | None:
    """Return one of `dkms_builds`, or None if this is not the log of a build of the driver."""
    header = LOG_HEADER.search(text[:1000])
    if not header or NOT_THE_DRIVER.match(header[1]):
        return None
    error = None
    if gave_up := MAKE_GAVE_UP.search(text):
        line = BUILD_ERROR.search(text) or gave_up
        error = re.sub(rf"{DKMS}/\S+?/build/", "", line[0]).strip()[:200]
    return DkmsBuild(log=path, version=header[2], kernel=header[3], error=error)

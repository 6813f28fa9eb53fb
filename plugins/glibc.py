"""Each toolkit program and driver library can be loaded by the libc that it will meet.

It judges the node or our own container, and each --container-root and --pid. It works out from the files what the
dynamic loader would do, so nothing in those roots is run. A root with no glibc loader in the usual place, such as
NixOS, is not judged.
"""

from gpuvalidate import Root, Settings, Validator
from gpuvalidate.arguments import fixture
from gpuvalidate.node.driver.containers import DriverView, other_containers
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.loaded import loaded_module

validator = Validator(suite="gpuvalidate.suites.glibc")


@fixture(reads=["library-path", "container-root", "pid"])
def views(node: Root, settings: Settings, driver: Driver) -> list[DriverView]:
    """Every root whose libraries are judged: the driver's own first, then each --container-root and --pid."""
    version = driver.version
    if module := loaded_module(node):
        version = module.version
    first = DriverView(driver, version, "node")
    if settings.scope == "container":
        first = DriverView(driver, version, "own container")
    others = [DriverView(libraries, version, "other container") for libraries in other_containers(node, settings)]
    return [first, *others]

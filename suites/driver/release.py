"""The running driver is the expected release."""

from gpuvalidate import (
    LIBRARIES,
    MODULE,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Root,
    Settings,
    Unreadable,
    check,
)
from gpuvalidate.advice.packages import branch_of
from gpuvalidate.arguments import IfRecorded, Lazy
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.system.machine import version_key

from .module_fixes import change_driver, generations_on

UNEXPECTED_DRIVER = Code(
    "driver.unexpected-version",
    "The running driver is not the version or branch that --expect-driver names. --wait outlasts an upgrade.",
    action="reconfigure",
    kind="other-version",
)


@check(needs=MODULE, expectations=["expect-driver"])
def expected_driver(
    node: Root,
    settings: Settings,
    module: Lazy[IfRecorded[LoadedModule]],
    driver: Lazy[IfRecorded[Driver]],
    nvml_answer: Lazy[IfRecorded[Nvml]],
) -> Findings:
    """The running driver is the version or branch that --expect-driver names."""
    expected = settings.expect_driver
    if not expected:
        raise NotApplicable("--expect-driver was not given")
    loaded, libraries = module(), driver()
    version, source = _running_version(loaded, libraries, nvml_answer)
    yield Examined()
    if version_key(version)[: len(version_key(expected))] == version_key(expected):
        return
    needs = MODULE
    if libraries and libraries.version != version:
        needs |= LIBRARIES  # it is the same fault as libraries that were upgraded ahead of the module
    fix = f"Run this container on a node with driver {expected}"
    if settings.scope == "node":
        fix = _install(node, expected, loaded, libraries)
    yield Fault(
        f"Expected driver {expected}, but {version} is running",
        evidence=[source],
        fix=f"If {version} is the right driver, correct --expect-driver. Otherwise: {fix}",
        code=UNEXPECTED_DRIVER,
        needs=needs,
        heals=True,
    )


def _running_version(module: LoadedModule | None, driver: Driver | None, nvml: Lazy[Nvml | None]) -> tuple[str, str]:
    """Return the running driver's version, and the evidence for it."""
    if module:
        return module.version, module.source
    if driver and driver.version:
        return driver.version, f"the libraries are of driver {driver.version}"
    if not driver and (answer := nvml()) and answer.driver_version:
        return answer.driver_version, f"nvidia-smi: Driver Version {answer.driver_version}"
    raise Unreadable("neither a module nor a library's name tells the driver's version here")


def _install(node: Root, expected: str, module: LoadedModule | None, driver: Driver | None) -> str:
    """Return the fix that installs this driver, keeping the module's flavour unless a GPU needs the other."""
    branch = branch_of(expected)
    use_open = bool(module and module.open)
    if not all(generation.works_with(branch, use_open) for generation in generations_on(node)):
        use_open = not use_open
    return change_driver(node, bool(driver and driver.root.is_nested), branch, use_open)

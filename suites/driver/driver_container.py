"""A driver container has loaded the driver and said so."""

from gpuvalidate import (
    MODULE,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Root,
    Settings,
    check,
)
from gpuvalidate.advice.module_reload import who_holds
from gpuvalidate.advice.return_codes import EVERYTHING
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.holders import ANY_DEVICE
from gpuvalidate.node.kernel.loaded import VERSION_FILE, loaded_module
from gpuvalidate.node.kernel.module_files import installed_kernels, module_path
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER, DRIVER_CONTAINER_READY, VALIDATIONS
from gpuvalidate.node.kubernetes.operator_traces import expects_driver_container
from gpuvalidate.node.system.machine import kernel_release

NOT_READY = Code(
    "driver.container-not-ready",
    "The driver comes from a driver container, which has not finished starting. It builds and loads the modules at"
    " each boot, which takes some minutes; after that, its log says what stopped it.",
    action="wait",
    kind="no-driver",
    rule="The GPU Operator leaves files behind when it is removed. So while its directory holds nothing, a"
    " driver container is expected only if the host has no nvidia module on disk, and /var/log/pods shows"
    " the operator's driver pod or validator pod. If /var/log/pods is empty or unreadable, one is expected"
    " in two cases:\n"
    "- The operator has run since boot.\n"
    "- The operator's toolkit is installed, and the node has a kubelet or an engine config that names that"
    " toolkit.",
)
WAIT_FOR_IT = (
    "Give it time with --wait 15m. If it stays so, read the log of this node's pod:"
    " kubectl get pods -A -l app.kubernetes.io/component=nvidia-driver -o wide"
)
NO_READY_FILE = f"{DRIVER_CONTAINER_READY} is missing"


def driver_container(node: Root, settings: Settings, driver: Driver | None) -> str | None:
    """Return the root of the container that holds the driver, or is expected to."""
    if driver:
        if driver.root.is_nested and driver.loader.system:
            return driver.root.name
        return None
    if settings.driver_root not in (None, DRIVER_CONTAINER) or not expects_driver_container(node):
        return None
    if any(module_path(node, release) for release in {kernel_release(node), *installed_kernels(node)}):
        return None  # the host has the module, so its libraries are what is missing
    return DRIVER_CONTAINER


@if_recorded(otherwise=False)
def comes_from_a_container(node: Root, settings: Settings, driver: Driver | None) -> bool:
    return bool(driver_container(node, settings, driver))


@check(scope="node", required=False, skip_heals=True)
def container_ready(node: Root, settings: Settings, installed_driver: Driver | None) -> Findings:
    """The driver container, where there is one, has mounted its root, loaded the module and become ready."""
    root = driver_container(node, settings, installed_driver)
    if not root:
        raise NotApplicable("the driver does not come from a container")
    yield Examined()
    if not installed_driver or not loaded_module(node):
        yield _not_started(node, root, installed_driver)
    elif _validator_waits(node):
        yield Fault(
            f"The driver container at {root} is not ready",
            evidence=[NO_READY_FILE],
            fix=WAIT_FOR_IT,
            code=NOT_READY,
            needs=EVERYTHING,
            heals=True,
        )


def _validator_waits(node: Root) -> bool:
    """Tell whether the operator's validator waits for the ready file. Only a container that it manages writes one."""
    if node.stat(DRIVER_CONTAINER_READY):
        return False
    return bool(node.stat(VALIDATIONS)) and not node.names(VALIDATIONS, "*-ready")


def _not_started(node: Root, root: str, driver: Driver | None) -> Fault:
    """Return the fault of a driver container that has not yet mounted its root or loaded the module."""
    summary = f"The driver container at {root} is not ready"
    fix = WAIT_FOR_IT
    evidence = []
    if not driver and node.names(root):
        evidence.append(f"{root} holds no driver")
    elif not driver:
        evidence.append(f"{root} is empty")
    if not loaded_module(node):
        summary += ", so no nvidia module is loaded"
        evidence.append(f"{VERSION_FILE} is missing: the nvidia module is not loaded")
    elif holders := who_holds(node, ANY_DEVICE):
        evidence.append(f"the previous module is still loaded, and held by {holders}")
        fix = f"The container cannot replace the module until you stop {holders}. {WAIT_FOR_IT}"
    if not node.stat(DRIVER_CONTAINER_READY):
        evidence.append(NO_READY_FILE)
    return Fault(summary, evidence=evidence, fix=fix, code=NOT_READY, needs=MODULE, breaks=EVERYTHING, heals=True)

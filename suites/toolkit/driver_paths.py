"""The toolkit finds the driver, and the ldconfig that it runs for each container."""

from gpuvalidate import LIBRARIES, MODULE, RUNTIME, Code, Examined, Fault, Findings, Root, check
from gpuvalidate.advice.packages import RESTART_DRIVER_POD, install_command
from gpuvalidate.advice.toolkit_fixes import install_toolkit, set_options
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.programs import which
from gpuvalidate.node.driver.layout import Driver, find_driver
from gpuvalidate.node.driver.libraries import CORE
from gpuvalidate.node.engines.cdi import GPU_KIND
from gpuvalidate.node.engines.injection import Injection
from gpuvalidate.node.engines.toolkit import wrapper_script
from gpuvalidate.node.engines.toolkit_config import ToolkitConfig
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER
from gpuvalidate.node.system.machine import known_distribution, version_key

from .low_level import restore
from .shared import config_in_use, crash, damage, recorded_which

WRONG_ROOT = Code(
    "toolkit.wrong-driver-root",
    "The toolkit looks for the driver under `root` in its config, and the driver is elsewhere. This follows a move"
    " between a host driver and a driver container.",
    action="reconfigure",
)
LDCONFIG = Code(
    "toolkit.ldconfig",
    "The toolkit runs an ldconfig of the host for each new container, and cannot run this one.",
    action="reconfigure",
)
HOST_LDCONFIG_ONLY_SINCE = (1, 17, 3)
DEFAULT_LDCONFIG = "/sbin/ldconfig"
LDCONFIG_PACKAGES = {"debian": "libc-bin", "ubuntu": "libc-bin", "rhel": "glibc", "suse": "glibc", "arch": "glibc"}


@check(needs=MODULE | LIBRARIES, breaks=RUNTIME)
def driver_paths(node: Root, injection: Injection, driver: Driver) -> Findings:
    """The toolkit's root holds the driver, and its ldconfig can run."""
    if not injection.using("legacy", "jit-cdi") and injection.specs and injection.relies_on(GPU_KIND):
        yield Examined(DEFAULT_LDCONFIG)  # a CDI spec has its own paths, but its hook runs this ldconfig
        yield from _damaged_ldconfig(node, DEFAULT_LDCONFIG)
        return
    config = config_in_use(injection, "legacy", "jit-cdi")
    yield Examined(config.path)
    if not _holds_driver(node, config.root or "/", driver):
        yield _wrong_root(node, injection, config, driver)
    elif not injection.using("legacy"):
        yield from _damaged_ldconfig(node, DEFAULT_LDCONFIG)
    elif flaw := _ldconfig_setting_flaw(node, config, injection.version):
        yield _wrong_ldconfig(node, config, driver, flaw)
    elif config.ldconfig.startswith("@") or not config.ldconfig:
        yield from _damaged_ldconfig(node, config.ldconfig[1:] or DEFAULT_LDCONFIG)


def _holds_driver(node: Root, root: str, driver: Driver) -> bool:
    """Whether the driver in use, or one of its version, lies under this root of the toolkit's config."""
    if node.beneath(root).name == driver.root.name:
        return True
    if root != "/" and any((driver.path(soname) or "").startswith(f"{root.rstrip('/')}/") for soname in CORE):
        return True
    other = find_driver(node, root, driver.version)
    return bool(other and other.version == driver.version)


def _wrong_root(node: Root, injection: Injection, config: ToolkitConfig, driver: Driver) -> Fault:
    """Return the fault of a config whose root does not hold the driver."""
    actual = driver.root.name or "/"
    evidence = [f"{config.path}: root is not set"]
    if config.root:
        evidence = [f'{config.path}: root = "{config.root}"']
    if library := driver.path(CORE[0]):
        evidence.append(f"the driver in use: {library}")
    if injection.from_operator:
        fix = install_toolkit(node, from_operator=True)
    else:
        ldconfig = f"nvidia-container-cli.ldconfig=@{driver.root.name}{DEFAULT_LDCONFIG}"
        fix = set_options(config.path, f"nvidia-container-cli.root={actual}", ldconfig)
    summary = f"The toolkit looks for the driver under root {config.root or '/'}, but it is under {actual}"
    return Fault(summary, evidence=evidence, fix=fix, code=WRONG_ROOT)


def _real_ldconfig(node: Root, path: str) -> str | None:
    """The program that the toolkit runs for this path. Ubuntu's ldconfig is a script, with ldconfig.real beside it."""
    return recorded_which(node, f"{path}.real") or which(node, path)


_recorded_ldconfig = if_recorded(otherwise=None)(_real_ldconfig)


@if_recorded(otherwise=False)
def _lacks_ldconfig(node: Root, path: str) -> bool:
    return not _real_ldconfig(node, path)


def _ldconfig_setting_flaw(node: Root, config: ToolkitConfig, version: str | None) -> str | None:
    """Return why the toolkit cannot run the ldconfig that its config names. A leading @ means the host's."""
    path = config.ldconfig
    on_host = path.startswith("@")
    if on_host and not _real_ldconfig(node, path[1:]):
        return f"{path[1:]} does not exist"
    allowed = on_host or config.ldconfig_from_container
    if path and not allowed and version_key(version or "") >= HOST_LDCONFIG_ONLY_SINCE:
        return f"without @, {path} is the container's own, which toolkit {version} refuses"
    return None


def _wrong_ldconfig(node: Root, config: ToolkitConfig, driver: Driver, flaw: str) -> Fault:
    """Return the fault for that setting, with a fix that names a working ldconfig."""
    usual = driver.root.name + DEFAULT_LDCONFIG
    if _lacks_ldconfig(node, usual):
        fix = _restore_ldconfig(node, usual)
    else:
        fix = set_options(config.path, f"nvidia-container-cli.ldconfig=@{_recorded_ldconfig(node, usual) or usual}")
    return Fault(
        f"The toolkit cannot run its ldconfig: {flaw}",
        evidence=[f'{config.path}: ldconfig = "{config.ldconfig}"'],
        fix=fix,
        code=LDCONFIG,
    )


def _damaged_ldconfig(node: Root, path: str) -> Findings:
    """Yield a fault if the ldconfig at this path is empty or damaged, or crashes."""
    program = _recorded_ldconfig(node, path)
    if program and (why := _why_it_cannot_run(node, program)):
        yield Fault(
            f"The toolkit cannot run its ldconfig: {why}",
            evidence=[why, "the toolkit runs it for each new GPU container"],
            fix=_restore_ldconfig(node, program),
            code=LDCONFIG,
        )


def _why_it_cannot_run(node: Root, ldconfig: str) -> str | None:
    if why := damage(node, ldconfig):
        return f"{ldconfig} is {why}"
    if _may_be_a_script(node, ldconfig):  # a script may ignore --version, and change the node
        return None
    return crash(node, ldconfig, "--version")


@if_known(otherwise=True)
def _may_be_a_script(node: Root, program: str) -> bool:
    return bool(wrapper_script(node, program))


def _restore_ldconfig(node: Root, path: str) -> str:
    """Return the fix that brings this ldconfig back."""
    if path.startswith(f"{DRIVER_CONTAINER}/"):
        return RESTART_DRIVER_POD
    package = LDCONFIG_PACKAGES.get(known_distribution(node).family)
    if package and path.startswith(("/sbin/", "/usr/sbin/")):
        return install_command(node, [package], reinstall=True) or restore(node, None, path)
    return restore(node, None, path)

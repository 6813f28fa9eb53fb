"""Two causes of "Failed to initialize NVML: Unknown Error" in containers. The third is the devchar validator's."""

import contextlib
import re

from gpuvalidate import Code, Examined, Fault, Findings, NotApplicable, Root, Unreadable, check
from gpuvalidate.advice.toolkit_fixes import set_options
from gpuvalidate.node.access.programs import banner
from gpuvalidate.node.engines.engine import Engine
from gpuvalidate.node.engines.injection import Injection
from gpuvalidate.node.kubernetes.kubelet_config import KubeletConfig, kubelet_config, plugin_options
from gpuvalidate.node.system.machine import platform

from .shared import config_in_use, fault_or_warning

NO_CGROUPS = Code(
    "toolkit.no-cgroups",
    "no-cgroups = true is for rootless engines. Under a root daemon the hook then mounts the GPUs but grants no"
    " access to them, so each unprivileged container gets 'Failed to initialize NVML: Unknown Error' from its start.",
    action="reconfigure",
    rule="It fails, except on WSL2, on a node that is itself a container such as LXC, or if the device plugin runs"
    " with PASS_DEVICE_SPECS=true.",
)
CPU_MANAGER = Code(
    "toolkit.static-cpu-manager",
    "The kubelet's static CPU manager updates the cgroups of running containers. With the systemd cgroup driver, or"
    " runc before 1.0.0, that drops the device access which the legacy hook granted: 'Failed to initialize NVML:"
    " Unknown Error' after some seconds.",
    action="reconfigure",
    rule="It fails if the device plugin runs without PASS_DEVICE_SPECS=true, and warns if no device plugin is seen.",
)
RUNC_BEFORE_1_0 = re.compile(r"runc version v?(0\.|1\.0\.0[-~]rc)")


@check()
def no_cgroups(node: Root, injection: Injection) -> Findings:
    """The hook grants a root daemon's containers access to their GPUs."""
    config = config_in_use(injection, "legacy")
    daemons = [engine for engine in injection.using("legacy") if engine.restart]
    if not daemons:
        raise NotApplicable("no root daemon uses the legacy hook")
    yield Examined(config.path)
    if not config.no_cgroups or _access_needs_no_hook(node):
        return
    yield Fault(
        "no-cgroups = true leaves containers without access to their GPUs (NVML: Unknown Error)",
        evidence=[f"{config.path}: no-cgroups = true", f"{daemons[0].title} is a daemon that runs as root"],
        fix=f"{set_options(config.path, 'nvidia-container-cli.no-cgroups=false')}; then recreate GPU containers",
        code=NO_CGROUPS,
    )


def _access_needs_no_hook(node: Root) -> bool:
    """Whether no-cgroups is right here. WSL2 has no such device files, and a node under LXC needs the setting."""
    if platform(node) == "wsl" or node.stat("/run/systemd/container"):
        return True
    with contextlib.suppress(Unreadable):
        plugin = plugin_options(node)
        return bool(plugin and plugin.passes_devices)
    return False


@check(required=False)
def cpu_manager(node: Root, injection: Injection) -> Findings:
    """Containers keep their GPUs when the kubelet moves them between CPUs."""
    kubelet = _kubelet_with_static_policy(node, injection)
    engine, plugin = injection.using("legacy")[0], plugin_options(node)
    reason = None
    if not (plugin and plugin.passes_devices):
        reason = _why_updates_drop_devices(node, engine)
    yield Examined(engine.title)
    if not reason:
        return
    verb, plugin_state = "can take", "no device plugin is seen to run with PASS_DEVICE_SPECS=true"
    if plugin:
        verb, plugin_state = "takes", f"the device plugin, process {plugin.pid}, runs without PASS_DEVICE_SPECS=true"
    fault = Fault(
        f"The static CPU manager {verb} the GPUs from running pods (NVML: Unknown Error)",
        evidence=[
            kubelet.cite("cpuManagerPolicy"),
            f"{engine.title} grants GPUs through the toolkit's legacy hook, and {reason}",
            plugin_state,
        ],
        fix="Give the device plugin PASS_DEVICE_SPECS=true (Helm: compatWithCPUManager=true), then recreate GPU pods",
        code=CPU_MANAGER,
    )
    yield fault_or_warning(fault, fails=plugin is not None)


def _kubelet_with_static_policy(node: Root, injection: Injection) -> KubeletConfig:
    """The kubelet's settings, where it uses the static CPU manager and an engine uses the legacy hook."""
    config_in_use(injection, "legacy")
    kubelet = kubelet_config(node)
    if kubelet and kubelet.unreadable and not kubelet.get("cpuManagerPolicy"):
        raise Unreadable(kubelet.unreadable[0])
    if not kubelet or kubelet.get("cpuManagerPolicy") != "static":
        raise NotApplicable("no kubelet uses the static CPU manager")
    return kubelet


def _why_updates_drop_devices(node: Root, engine: Engine) -> str | None:
    """Why a cgroup update rewrites a container's device rules. Under cgroupfs, runc 1.0.0 and later leave them."""
    if engine.systemd_cgroup:
        return "uses the systemd cgroup driver"
    runc = engine.locate(node, "runc")
    if engine.rejected or not runc:
        raise Unreadable(f"cannot tell which cgroup driver and runc {engine.title} uses")
    if RUNC_BEFORE_1_0.match(banner(node, runc)):
        return f"{runc} is older than 1.0.0"
    return None

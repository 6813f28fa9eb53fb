"""The toolkit's config fits the node."""

import shlex

from gpuvalidate import RUNTIME, Caution, Code, Examined, Fault, Findings, NotApplicable, Root, Unreadable, check
from gpuvalidate.advice.toolkit_fixes import install_toolkit, set_options
from gpuvalidate.node.engines.engine import cgroup_v2
from gpuvalidate.node.engines.injection import Injection
from gpuvalidate.node.engines.toolkit_config import ACCEPT_MOUNTS, ACCEPT_VARIABLE, MODES, ToolkitConfig
from gpuvalidate.node.kubernetes.kubelet_config import plugin_options
from gpuvalidate.node.system.machine import platform, version_key

from .shared import config_in_use, fault_or_warning

CGROUP_V2_SINCE = (1, 8)
FIRST_UNKNOWN_RELEASE = "1.21"  # it may have more modes than we know
CSV_FOLDER = "/etc/nvidia-container-runtime/host-files-for-container.d"
BPF_JIT_HARDEN = "/proc/sys/net/core/bpf_jit_harden"

INVALID = Code(
    "toolkit.config-invalid",
    "The toolkit's config.toml does not parse, or sets a mode that cannot work here. It is read anew for each"
    " container, so the next one fails.",
    action="reconfigure",
    rule="A config that does not parse fails if an engine calls the toolkit, and warns otherwise. Mode csv fails away"
    f" from Jetson, unless the node has CSV files. An unknown mode fails before toolkit {FIRST_UNKNOWN_RELEASE}, and"
    " warns if the toolkit may be newer, since that may have more modes.",
)
TOO_OLD = Code(
    "toolkit.too-old-for-cgroup-v2",
    "libnvidia-container before 1.8.0 knows only cgroup v1: 'cgroup subsystem devices not found'.",
    action="reconfigure",
)
BPF_HARDENING = Code(
    "toolkit.bpf-jit-harden",
    "Under cgroup v2 the legacy hook reads back a container's device filter to extend it. With"
    " net.core.bpf_jit_harden = 2 the kernel may withhold it: 'failed to add device rules'.",
    action="reconfigure",
    rule="It only warns.",
)
REQUESTS_IGNORED = Code(
    "toolkit.requests-ignored",
    "The device plugin names a pod's GPUs in a way that the toolkit's config does not accept, so pods start without"
    " them.",
    action="reconfigure",
)


@check(breaks=RUNTIME)
def config_valid(node: Root, injection: Injection) -> Findings:
    """The toolkit can read its config, and has the mode that it names."""
    config = injection.config
    if not config:
        raise NotApplicable("the NVIDIA Container Toolkit is not installed")
    yield Examined(config.path)
    if config.error:
        fix = f"Fix {shlex.quote(config.path)} (no drain)"
        fault = Fault("The toolkit cannot read its config", evidence=[config.error], fix=fix, code=INVALID)
        yield fault_or_warning(fault, fails=bool(injection.using()))
    elif injection.using(config.mode) and not _mode_works(node, config.mode):
        yield _wrong_mode(config, injection.version)


def _mode_works(node: Root, mode: str) -> bool:
    """Whether the toolkit has this mode, and the node has what the mode needs."""
    if mode == "csv":
        return platform(node) == "tegra" or bool(node.names(CSV_FOLDER))
    return mode in MODES


def _wrong_mode(config: ToolkitConfig, version: str | None) -> Fault:
    """Return the finding for a mode that cannot work. It only warns for a toolkit that may be newer than we know."""
    fault = Fault(
        f"The toolkit's mode, {config.mode!r}, cannot work on this node",
        evidence=[f'{config.path}: mode = "{config.mode}"', f"the modes are {', '.join(MODES)}; csv is for Jetson"],
        fix=set_options(config.path, "nvidia-container-runtime.mode=auto"),
        code=INVALID,
    )
    modes_are_known = version is not None and version_key(version) < version_key(FIRST_UNKNOWN_RELEASE)
    return fault_or_warning(fault, fails=config.mode == "csv" or modes_are_known)


def _config_of_hook_under_cgroup_v2(node: Root, injection: Injection) -> ToolkitConfig:
    """The toolkit's config, for a check that applies where the legacy hook edits a cgroup v2 device filter."""
    config = config_in_use(injection, "legacy")
    if config.no_cgroups or not cgroup_v2(node):
        raise NotApplicable("the legacy hook edits no cgroup v2 device filter")
    return config


@check(breaks=RUNTIME)
def cgroup_version(node: Root, injection: Injection) -> Findings:
    """The toolkit knows the node's cgroup version."""
    config = _config_of_hook_under_cgroup_v2(node, injection)
    version = injection.version
    if not version:
        raise Unreadable("cannot tell the toolkit's version, and before 1.8.0 it does not know cgroup v2")
    yield Examined(config.path)
    if version_key(version) >= CGROUP_V2_SINCE:
        return
    fix = install_toolkit(node)
    if injection.from_operator:
        fix = "Set a current toolkit.version in the GPU Operator"
    yield Fault(
        f"Toolkit {version} is too old for cgroup v2, which this node uses",
        evidence=[f"libnvidia-container is {version}; it takes 1.8.0", "/sys/fs/cgroup is the unified hierarchy"],
        fix=fix,
        code=TOO_OLD,
    )


@check(required=False)
def bpf_hardening(node: Root, injection: Injection) -> Findings:
    """The kernel lets the legacy hook extend a container's device filter."""
    _config_of_hook_under_cgroup_v2(node, injection)
    level = node.value(BPF_JIT_HARDEN)
    if level is None:
        raise NotApplicable(f"there is no {BPF_JIT_HARDEN}")
    yield Examined(BPF_JIT_HARDEN)
    if level == "2":
        yield Caution(
            "net.core.bpf_jit_harden = 2 can keep the toolkit's hook from adding device rules",
            evidence=[f"{BPF_JIT_HARDEN}: 2", "the toolkit is in legacy mode, under cgroup v2"],
            fix="sysctl -w net.core.bpf_jit_harden=1, and change the line that sets it at boot (no drain):"
            " grep -rs bpf_jit_harden /etc/sysctl.conf /etc/sysctl.d /usr/lib/sysctl.d. Or inject through CDI",
            code=BPF_HARDENING,
        )


@check(required=False)
def device_requests(node: Root, injection: Injection) -> Findings:
    """The toolkit accepts the device plugin's way of naming a pod's GPUs."""
    config = config_in_use(injection)
    plugin = plugin_options(node)
    if not plugin or not plugin.strategies:
        raise NotApplicable("no device plugin shows how it names a pod's GPUs")
    yield Examined(config.path)
    refused = {}  # the config key that refuses each strategy
    if not config.accepts_variable:
        refused["envvar"] = ACCEPT_VARIABLE
    if not config.accepts_mounts:
        refused["volume-mounts"] = ACCEPT_MOUNTS
    if not all(strategy in refused for strategy in plugin.strategies):
        return
    key = refused[plugin.strategies[0]]
    change = set_options(config.path, f"{key}=true")
    if injection.from_operator:  # it writes the config again at each start
        change = f"Set {key.upper().replace('-', '_')}=true in the GPU Operator's toolkit.env"
    yield Fault(
        "Pods get no GPU: the toolkit ignores the device plugin's requests",
        evidence=[
            f"process {plugin.pid}: DEVICE_LIST_STRATEGY is {','.join(plugin.strategies)}",
            f"{config.path}: {key} is false",
        ],
        fix=f"{change}, or change the plugin's strategy; then recreate GPU pods",
        code=REQUESTS_IGNORED,
    )

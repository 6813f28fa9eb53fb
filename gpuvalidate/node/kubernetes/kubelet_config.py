"""What the kubelet and NVIDIA's device plugin were told, as far as it bears on the container engine."""

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.formats import parse_json, parse_yaml
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.engine import setting
from gpuvalidate.node.kubernetes.kubelet import HOME
from gpuvalidate.node.system.processes import (
    command_line,
    daemons,
    flag_values,
    last_flag_value,
    process_variable,
    processes,
)
from gpuvalidate.varying import Varying

EMBEDDERS = ("k3s-server", "k3s-agent", "k3s", "kubelite")
TRUE = ("1", "t", "true")
FLAGS = {
    "containerRuntimeEndpoint": "--container-runtime-endpoint",
    "cgroupDriver": "--cgroup-driver",
    "cpuManagerPolicy": "--cpu-manager-policy",
}


class KubeletConfig(Struct, frozen=True):
    """The kubelet's settings, each with the file or flag that set it.

    A value that is not set, or could not be read, is empty.
    """

    values: dict[str, str]
    sources: dict[str, str]
    unreadable: list[str] = []  # why a config file could not be read

    def get(self, key: str) -> str:
        return self.values.get(key, "")

    def cite(self, key: str) -> str:
        """Return a line of evidence: where the key is set, and to what."""
        return f"{self.sources[key]}: {key} is {self.values[key]}"

    def set(self, key: str, value: Any, source: str) -> None:
        """Override the value of a key, unless the new one is empty."""
        if value:
            self.values[key] = value
            self.sources[key] = source


class PluginOptions(Struct, frozen=True):
    pid: Varying[int]
    strategies: list[str]  # how it tells the runtime which GPUs a container gets
    passes_devices: bool  # it lists the device files, so that the engine itself grants them


@fact
def kubelet_config(root: Root) -> KubeletConfig | None:
    """Return the kubelet's settings from its state, files and flags, or None if this is no Kubernetes node."""
    running = daemons(root, "kubelet")
    arguments = []
    if running:
        arguments = command_line(root, running[0].pid)
    installed = bool(running or daemons(root, *EMBEDDERS))
    config = KubeletConfig({}, {})
    with contextlib.suppress(Unreadable):
        state = f"{last_flag_value(arguments, '--root-dir') or HOME}/cpu_manager_state"
        if text := root.text(state):
            config.set("cpuManagerPolicy", setting(parse_json(text, state), "policyName", ""), state)
    try:
        for path, content in _config_files(root, arguments):
            installed = True
            for key in FLAGS:
                config.set(key, setting(content, key, ""), path)
    except Unreadable as error:
        config.unreadable.append(str(error))
    for key, flag in FLAGS.items():
        config.set(key, last_flag_value(arguments, flag), f"kubelet {flag}")
    if installed or config.values:
        return config
    return None


def _config_files(root: Root, arguments: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield the path and content of the main config, and then of each drop-in."""
    paths = [last_flag_value(arguments, "--config") or f"{HOME}/config.yaml"]
    for directory in flag_values(arguments, "--config-dir"):
        paths += root.glob(f"{directory}/*.conf")
    for path in paths:
        if text := root.text(path):
            yield path, parse_yaml(text, path, as_text=True)


@fact
def plugin_options(root: Root) -> PluginOptions | None:
    """Return the device plugin's options. None if it does not run, or takes them from a file that we cannot see."""
    for process in processes(root, "nvidia-device-plugin"):
        if options := _options_of(root, process.pid):
            return options
    return None


def _options_of(root: Root, pid: int) -> PluginOptions | None:
    """Return this plugin process's options, or None if they are in a file that we cannot see."""
    arguments = command_line(root, pid)
    strategy = ",".join(flag_values(arguments, "--device-list-strategy"))
    strategy = strategy or process_variable(root, pid, "DEVICE_LIST_STRATEGY") or ""
    passes_devices = "cdi" in strategy or _passes_device_specs(root, pid, arguments)
    from_file = flag_values(arguments, "--config-file") or process_variable(root, pid, "CONFIG_FILE")
    if from_file and not passes_devices:
        return None
    if strategy:
        return PluginOptions(pid, strategy.split(","), passes_devices)
    if from_file:
        return PluginOptions(pid, [], passes_devices)
    return PluginOptions(pid, ["envvar"], passes_devices)


def _passes_device_specs(root: Root, pid: int, arguments: list[str]) -> bool:
    for word in reversed(arguments):
        if word.startswith("--pass-device-specs"):
            return (word.partition("=")[2] or "true").lower() in TRUE
    return (process_variable(root, pid, "PASS_DEVICE_SPECS") or "").lower() in TRUE

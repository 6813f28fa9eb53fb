"""What to type to change a container engine's config, so that the change survives its next start."""

import shlex

from gpuvalidate.advice.pods import recreate_pod
from gpuvalidate.advice.toolkit_fixes import TOOLKIT_POD
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines import docker
from gpuvalidate.node.engines.bundles import BUNDLES, K0S_DROP_INS, MICROK8S_TEMPLATE, PLAIN, RANCHER
from gpuvalidate.node.engines.containerd import RUNC_V2
from gpuvalidate.node.engines.containerd_config import CRI_V2, CRI_V3
from gpuvalidate.node.engines.engine import Engine
from gpuvalidate.node.engines.toolkit import RUNTIME_PROGRAM, Toolkit
from gpuvalidate.node.system.machine import known_distribution, version_key

K0S_DROP_IN = f"{K0S_DROP_INS}/nvidia.toml"
# These write the engine's config at each boot, from settings of their own.
GENERATED_FROM = {
    "bottlerocket": "the node's Bottlerocket settings, on an NVIDIA variant",
    "talos": "the Talos machine configuration, with the nvidia-container-toolkit extension",
    "nixos": "the NixOS configuration",
}


def restart(engine: Engine) -> str:
    """The end of a fix: how to restart the engine. Empty where there is no daemon."""
    if not engine.restart:
        return ""
    stops_containers = engine.pid and (engine.name == "Docker" or engine.flavour in ("microk8s", "k0s"))
    if stops_containers:
        return f"; then drain the node and run: {engine.restart}"
    return f"; then run: {engine.restart}"


def edit_and_restart(node: Root, engine: Engine, change: str, file: str = "") -> str:
    """A whole fix from a change to one of the engine's files, by default its main config.

    Where that file is generated, the fix also says where to make the change so that it lasts.
    """
    if source := GENERATED_FROM.get(known_distribution(node).id):
        return f"{change}. This system generates that file, so make the change in {source}"
    return f"{change}{_where_it_lasts(node, engine, file or engine.config)}{restart(engine)}"


def _where_it_lasts(node: Root, engine: Engine, file: str) -> str:
    """Return a sentence on where to make the change if a bundle rewrites this file, or ""."""
    is_drop_in = file != engine.config and not file.startswith("/run/")
    if engine.flavour not in BUNDLES or is_drop_in:
        return ""
    warning = f". {engine.flavour} rewrites that file at each start, so make the change in"
    if engine.flavour == "microk8s":
        return f"{warning} {MICROK8S_TEMPLATE}"
    if engine.flavour == "k0s":
        return f"{warning} a file of version = {_k0s_version(engine)} in {K0S_DROP_INS}"
    template = _rancher_template(engine)
    if node.known_to_exist(template):
        return f"{warning} {shlex.quote(template)}"
    return f"{warning} a full copy of it, which keeps the CNI and registries: {shlex.quote(template)}"


def _uses_version_3(engine: Engine) -> bool:
    """Whether this containerd's config is of version 3 or later."""
    if engine.config_version and engine.version:
        return engine.config_version >= 3
    return version_key(engine.version) >= (2,)


def _rancher_template(engine: Engine) -> str:
    """Return the path of the template from which k3s or RKE2 writes the config."""
    if _uses_version_3(engine):
        return f"{engine.config.removesuffix('.toml')}-v3.toml.tmpl"
    return f"{engine.config}.tmpl"


def _k0s_version(engine: Engine) -> int:
    """The config version of the drop-ins that this k0s takes."""
    if version_key(engine.version) >= (2,) or engine.config_version >= 3:
        return 3
    return 2


def register_runtime(node: Root, engine: Engine, toolkit: Toolkit | None) -> str:
    """A whole fix that gives the engine an nvidia runtime. Without a toolkit, that of the usual packages."""
    program = f"/usr/bin/{RUNTIME_PROGRAM}"
    if toolkit:
        program = f"{toolkit.home}/{RUNTIME_PROGRAM}"
    from_operator = bool(toolkit and toolkit.from_operator)
    if source := GENERATED_FROM.get(known_distribution(node).id):
        return f"Define the nvidia runtime in {source}"
    if engine.flavour in RANCHER:
        return _let_rancher_find_it(node, engine, program, from_operator)
    if engine.flavour == "k0s":
        return _write_k0s_drop_in(engine, program)
    if from_operator:
        return _let_operator_configure(node, engine)
    if engine.flavour == "microk8s":
        return _add_to_microk8s_template(engine, program)
    if engine.name == "Podman":
        return f"Fix the runtime in {shlex.quote(engine.config)}, or remove it and use --device nvidia.com/gpu=all"
    return configure_command(engine, program) + restart(engine)


def configure_command(engine: Engine, program: str = "") -> str:
    """The nvidia-ctk command that adds the runtime to this engine's own config."""
    words = ["nvidia-ctk", "runtime", "configure", f"--runtime={engine.name.lower().replace('-', '')}"]
    if engine.name != "CRI-O" and engine.config not in (PLAIN.config, docker.CONFIG):
        words.append(f"--config={engine.config}")
    if program and not program.startswith("/usr/bin/"):
        words.append(f"--nvidia-runtime-path={program}")
    return shlex.join(words)


def _let_rancher_find_it(node: Root, engine: Engine, program: str, from_operator: bool) -> str:
    """Return the fix for k3s and RKE2.

    k3s and RKE2 add the runtime themselves. A template that defines only the runtime would lose the CNI.
    """
    name, template = engine.flavour, _rancher_template(engine)
    fix = f"{name} adds the runtime at each start, if it finds {shlex.quote(program)} on its service's PATH"
    if from_operator:
        fix += f". In the GPU Operator's toolkit.env, set only CONTAINERD_SOCKET={BUNDLES[name].socket}"
    base = '{{ template "base" . }}'
    if node.known_to_exist(template):
        fix += f". {shlex.quote(template)} replaces the config of {name}: move it away, or start it with {base}"
    elif not from_operator:
        fix += f". It needs no template, so do not create {shlex.quote(template)}"
    return fix + restart(engine)


def _runtime_lines(engine: Engine, plugin: str, program: str) -> list[str]:
    """The TOML of an nvidia runtime, with the cgroup driver of the engine's default runtime."""
    name = f'plugins."{plugin}".containerd.runtimes.nvidia'
    escaped = program.replace("\\", "\\\\").replace('"', '\\"')
    return [
        f"[{name}]",
        f'runtime_type = "{RUNC_V2}"',
        f"[{name}.options]",
        f'BinaryName = "{escaped}"',
        f"SystemdCgroup = {str(engine.systemd_cgroup).lower()}",
    ]


def _write_k0s_drop_in(engine: Engine, program: str) -> str:
    """Return the command that writes the drop-in by hand.

    nvidia-ctk writes version = 2 into a new file, which k0s 1.36 refuses.
    """
    version = _k0s_version(engine)
    plugin = {2: CRI_V2, 3: CRI_V3}[version]
    lines = shlex.join([f"version = {version}", *_runtime_lines(engine, plugin, program)])
    return f"mkdir -p {K0S_DROP_INS} && printf '%s\\n' {lines} > {K0S_DROP_IN}{restart(engine)}"


def _add_to_microk8s_template(engine: Engine, program: str) -> str:
    """Return the command that edits the template by hand.

    nvidia-ctk would copy the template's unexpanded variables into a drop-in.
    """
    if "nvidia" in engine.runtimes:
        return f"Set BinaryName of the runtime nvidia to {shlex.quote(program)} in {MICROK8S_TEMPLATE}{restart(engine)}"
    plugin = CRI_V3 if _uses_version_3(engine) else CRI_V2
    lines = shlex.join(["", *_runtime_lines(engine, plugin, program)])
    append = f"printf '%s\\n' {lines} >> {MICROK8S_TEMPLATE}"
    return f"grep -qF runtimes.nvidia] {MICROK8S_TEMPLATE} || {append}{restart(engine)}"


def _let_operator_configure(node: Root, engine: Engine) -> str:
    """Return the fix that has the GPU Operator's toolkit pod add the runtime."""
    pod = recreate_pod(TOOLKIT_POD)
    if engine.flavour != "microk8s":
        return f"Have the GPU Operator configure {engine.name} again, which it does only as its pod starts: {pod}"
    layout = BUNDLES[engine.flavour]
    return (
        f"Set CONTAINERD_CONFIG={MICROK8S_TEMPLATE}, CONTAINERD_SOCKET={layout.socket} and"
        f" RUNTIME_CONFIG_SOURCE=file={layout.config} in the GPU Operator's toolkit.env, then: {pod}"
    )

"""Each engine accepts its config, and its runtimes agree on the cgroup driver."""

import shlex

from gpuvalidate import RUNTIME, Code, Examined, Fault, Findings, NotApplicable, Root, Unreadable, check
from gpuvalidate.advice.engine_fixes import edit_and_restart
from gpuvalidate.node.engines.engine import Engine, Runtime
from gpuvalidate.node.kubernetes.kubelet_config import kubelet_config

from .shared import fault_or_warning, require_readable

REJECTED = Code(
    "toolkit.engine-config-rejected",
    "The engine cannot start containers with its config as it is on disk.",
    action="reconfigure",
    rule="It fails if the engine that serves GPUs is down. While the daemon still runs on what it read earlier, it"
    " warns that it will not come back from a restart, and the toolkit is still judged. A disabled CRI plugin fails."
    " So does a default runtime that is not defined, unless the file changed after the engine started. Only settings"
    " that bear on GPUs are checked, so an engine may reject a file for another reason.",
)
CGROUP_DRIVER = Code(
    "toolkit.cgroup-driver-mismatch",
    "containerd sets SystemdCgroup for each runtime, and the nvidia runtime disagrees with runc or the kubelet. GPU"
    " pods then fail to start, or are killed and restarted, while other pods run.",
    action="reconfigure",
    rule="It fails if both runc and the kubelet disagree, and warns if only one is known to, since a recent kubelet"
    " follows the engine whatever its own file says. It is not raised if the kubelet agrees.",
)
DEFAULT_KEYS = {"Docker": "default-runtime", "containerd": "default_runtime_name", "CRI-O": "default_runtime"}


@check(breaks=RUNTIME)
def engine_config(node: Root, engines: list[Engine]) -> Findings:
    """Each engine would start with its config.

    Each config is read as its engine reads it:
    - Docker: --config-file or /etc/docker/daemon.json, and flags such as --add-runtime. It rejects a setting that both
      a flag and the file give, except runtimes. Before 23.0 it rejects a BOM. CDI is on from 28.2. From 29.2, --gpus
      tries CDI before the hook.
    - containerd 1.x: --config or /etc/containerd/config.toml, and its imports. An import replaces the CRI plugin's
      whole table, and `version` chooses the table's name. From 1.6.32 and 1.7.17 it rejects version 3. CDI needs 1.7
      and enable_cdi.
    - containerd 2.0 to 2.2: imports merge key by key, and the last `version` holds for all files. Unless that is 2,
      only the table io.containerd.cri.v1.runtime counts. CDI is on, and the runc.v1 shim is gone.
    - containerd 2.3: each file has its own `version`. 2.3.0 to 2.3.4 reject a drop-in of a newer version than the main
      file's.
    - k3s, RKE2, MicroK8s and k0s: their own containerd's file, also under --data-dir. A runtime in /etc/containerd has
      no effect. k0s 1.36 rejects a drop-in of version 2.
    - CRI-O: crio.conf, every file in crio.conf.d, and OCI hooks. A later file replaces a runtime of the same name.
    - Podman: the system's containers.conf and its drop-ins, and OCI hooks. CDI is on.
    """
    for engine in engines:
        if engine.unreadable:
            continue
        yield Examined(engine.title)
        if engine.rejected:
            yield _rejected(node, engine)
        elif engine.serves and engine.disabled:
            yield _cri_disabled(node, engine)
        elif engine.serves and engine.default not in engine.runtimes:
            yield _default_undefined(node, engine)
    require_readable(engines)


def _rejected(node: Root, engine: Engine) -> Fault:
    """Return the finding for a config that the engine rejects. It warns while the engine still runs on an older one."""
    reasons = engine.rejected.splitlines()
    file = engine.faulty_file
    fix = edit_and_restart(node, engine, engine.remedy or f"Fix {shlex.quote(file)}", file)
    summary = f"{engine.title} cannot start: it rejects its config"
    if engine.pid:
        summary = f"{engine.title} will not start again: it rejects its config"
        fix += ". Make the change before the engine restarts or the node reboots"
    ignored = [f"{unused.file} defines nvidia, but {unused.why}" for unused in engine.unused if unused.file == file]
    fault = Fault(summary, evidence=reasons + ignored, fix=fix, code=REJECTED)
    # A running engine cannot have read a runtime that is in a table of a later release.
    return fault_or_warning(fault, fails=engine.serves and (not engine.pid or bool(ignored)))


def _cri_disabled(node: Root, engine: Engine) -> Fault:
    file = engine.faulty_file
    return Fault(
        f"{engine.title} takes no pods: its CRI plugin is disabled",
        evidence=[engine.disabled],
        fix=edit_and_restart(node, engine, f"Remove cri from disabled_plugins in {shlex.quote(file)}", file),
        code=REJECTED,
    )


def _default_undefined(node: Root, engine: Engine) -> Fault:
    """Return the finding for a default runtime that is not defined. It warns if the file changed after the start."""
    key = DEFAULT_KEYS.get(engine.name, "runtime")
    change = f"Define the runtime {engine.default} in {shlex.quote(engine.config)}, or change {key}"
    fault = Fault(
        f"The default runtime of {engine.title}, {engine.default}, is not defined",
        evidence=[
            f"{', '.join(engine.files) or engine.config}: {key} is {engine.default}",
            f"runtimes that are defined: {', '.join(engine.runtimes)}",
            *(f"{unused.file} defines nvidia, but {unused.why}" for unused in engine.unused),
        ],
        fix=edit_and_restart(node, engine, change),
        code=REJECTED,
    )
    return fault_or_warning(fault, fails=not engine.changed_files(node))


@check(required=False)
def cgroup_driver(node: Root, engines: list[Engine]) -> Findings:
    """containerd's nvidia runtime uses the same cgroup driver as the rest of the node."""
    judged = [engine for engine in engines if engine.name == "containerd" and engine.serves and engine.nvidia_runtimes]
    for engine in judged:
        yield Examined(engine.title)
        nvidia = engine.nvidia_runtimes[0]
        if differing := _other_cgroup_drivers(node, engine, nvidia):
            yield _cgroup_mismatch(node, engine, nvidia, differing)
    require_readable(engines)
    if not judged:
        raise NotApplicable("no containerd has an nvidia runtime")
    kubelet = kubelet_config(node)
    if kubelet and kubelet.unreadable and not kubelet.get("cgroupDriver"):
        raise Unreadable(kubelet.unreadable[0])


def _other_cgroup_drivers(node: Root, engine: Engine, nvidia: Runtime) -> list[str]:
    """The settings of runc and the kubelet that disagree with the nvidia runtime. Empty if the kubelet agrees."""
    differing = []
    runc = engine.runtimes.get("runc")
    # containerd 2 always has a runc with SystemdCgroup off. That says nothing where nvidia is the default.
    runc_counts = runc and not runc.is_nvidia and (runc.systemd_cgroup or runc.name == engine.default)
    if runc and runc_counts and runc.systemd_cgroup != nvidia.systemd_cgroup:
        differing.append(f"runtime runc has SystemdCgroup = {_toml(runc.systemd_cgroup)}")
    kubelet = kubelet_config(node)
    if not kubelet or not kubelet.get("cgroupDriver"):
        return differing
    if (kubelet.get("cgroupDriver") == "systemd") == nvidia.systemd_cgroup:
        return []
    return [*differing, kubelet.cite("cgroupDriver")]


def _cgroup_mismatch(node: Root, engine: Engine, nvidia: Runtime, differing: list[str]) -> Fault:
    """Return the finding for an nvidia runtime with another cgroup driver. `differing` is the evidence."""
    has, wanted = _toml(nvidia.systemd_cgroup), _toml(not nvidia.systemd_cgroup)
    change = f"Set SystemdCgroup = {wanted} in that runtime's options in {shlex.quote(nvidia.source)}"
    fault = Fault(
        f"The runtime {nvidia.name} uses another cgroup driver than the rest of the node",
        evidence=[f"{nvidia.source}: runtime {nvidia.name} has SystemdCgroup = {has}", *differing],
        fix=f"{edit_and_restart(node, engine, change, nvidia.source)}; recreate GPU pods",
        code=CGROUP_DRIVER,
    )
    # A recent kubelet follows the engine, whatever its own file says: it takes both to be sure.
    return fault_or_warning(fault, fails=len(differing) == 2)


def _toml(value: bool) -> str:
    """Return a bool as TOML writes it."""
    return str(value).lower()

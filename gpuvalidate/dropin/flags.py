"""nvidia-validator's flags and variables, and the Settings that its runs start from."""

import argparse
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate import options
from gpuvalidate.api import values
from gpuvalidate.api.option import field_of
from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import UsageError
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER, VALIDATIONS
from gpuvalidate.options import table
from gpuvalidate.version import __version__

# Where the operator mounts parts of the node.
HOST_MOUNT = "/host"
DEV_CHAR_MOUNT = "/host-dev-char"
TERMINATION_LOG = "/dev/termination-log"
IN_POD = "workload"  # our own component, which the workload pods run


class Flags(Struct, frozen=True):
    component: str = ""
    node_name: str = ""
    namespace: str = ""
    with_wait: bool = False
    with_workload: bool = True
    sleep_interval_seconds: int = 5
    output_dir: str = VALIDATIONS
    cleanup_all: bool = False
    metrics_port: int = 0
    metrics_address: str = ""
    default_gpu_workload_config: str = ""
    disable_dev_char_symlink_creation: bool = False
    host_root: str = "/"
    driver_install_dir: str = DRIVER_CONTAINER
    driver_install_dir_ctr_path: str = DRIVER_CONTAINER
    driver_validation_skip_gpu_init: bool = False
    mig_strategy: str = ""
    kubeconfig: str = ""


class Flag(NamedTuple):
    parse: Callable[[Any], Any]
    help: str
    short: str = ""
    variable: str = ""  # default: the flag's name in capitals


def _switch(value: str) -> bool:
    """Parse a boolean as Go does, which also takes t and f."""
    return values.flag({"t": "true", "f": "false"}.get(value.strip().lower(), value))


def _sourced_path(value: str) -> str:
    """Parse a path that is safe without quotes, since the operator's pods source driver-ready as shell."""
    values.node_path(value)
    return values.matching(r"[\w@%+=:,./-]+", f"{DRIVER_CONTAINER}, with no space or shell character")(value)


FLAGS = {
    "component": Flag(values.name, "what to validate", "c"),
    "node-name": Flag(values.text, "this node's name in the cluster", "n"),
    "namespace": Flag(values.text, "the operator's namespace", "ns", "OPERATOR_NAMESPACE"),
    "with-wait": Flag(_switch, "wait until the component is ready", "w"),
    "with-workload": Flag(_switch, "run a workload pod (default: true)", "l"),
    "sleep-interval-seconds": Flag(values.count, "the longest time between two checks (default: 5)", "s"),
    "output-dir": Flag(values.path, f"the directory of status files (default: {VALIDATIONS})", "o"),
    "cleanup-all": Flag(_switch, "first remove every status file", "r"),
    "metrics-port": Flag(values.count, "the port of the metrics component", "p"),
    "metrics-address": Flag(values.text, "its address (default: all)"),
    "default-gpu-workload-config": Flag(values.text, "for a node with no such label (default: vm-passthrough)", "g"),
    "disable-dev-char-symlink-creation": Flag(_switch, "make no /dev/char links"),
    "host-root": Flag(_sourced_path, f"what is mounted at {HOST_MOUNT}, as the node sees it (default: /)"),
    "driver-install-dir": Flag(_sourced_path, f"a driver container's root on the node (default: {DRIVER_CONTAINER})"),
    "driver-install-dir-ctr-path": Flag(values.path, "where that is mounted in this container"),
    "driver-validation-skip-gpu-init": Flag(_switch, "leave the GPUs alone: only run nvidia-smi --version"),
    "mig-strategy": Flag(values.text, "accepted and not used", "m"),
    "kubeconfig": Flag(values.text, "how to reach the API outside a pod"),
}


def variable_of(name: str) -> str:
    """Return the variable that stands for this flag."""
    return FLAGS[name].variable or name.upper().replace("-", "_")


def parse_flags(arguments: list[str], environ: Mapping[str, str]) -> Flags:
    """Read each flag from the arguments or else from its variable. An empty value means the default."""
    parsed = vars(_parser().parse_args(arguments))
    given = {}
    for name, flag in FLAGS.items():
        field = field_of(name)
        source = f"--{name}"
        value = parsed[field]
        if value is None:
            source = variable_of(name)
            value = environ.get(source, "")
        if value.strip():
            try:
                given[field] = flag.parse(value)
            except UsageError as error:
                raise UsageError(f"{source}: {error}") from None
    return Flags(**given)


def _parser() -> argparse.ArgumentParser:
    parser = options.Parser("nvidia-validator", "gpuvalidate in the place of the GPU Operator's validator.")
    parser.add_argument("--version", "-v", action="version", version=f"nvidia-validator (gpuvalidate {__version__})")
    for name, flag in FLAGS.items():
        # Go takes one dash or two before any name. The help shows only the usual spelling.
        shown = [f"--{name}"]
        hidden = [f"-{name}"]
        if flag.short:
            shown.append(f"-{flag.short}")
            hidden.append(f"--{flag.short}")
        common: dict[str, Any] = {"dest": field_of(name)}
        if flag.parse is _switch:
            common |= {"nargs": "?", "const": "true"}
        parser.add_argument(*shown, metavar="X", help=f"{flag.help} [${variable_of(name)}]", **common)
        parser.add_argument(*hidden, help=argparse.SUPPRESS, **common)
    return parser


def settings_for(flags: Flags, environ: Mapping[str, str]) -> Settings:
    """Return the settings from GPUVALIDATE_* variables and a config file, with defaults for the operator's pods."""
    given = options.Sources(argparse.Namespace(), environ).read(table.RUN)
    settings = Settings(**(_defaults(flags) | given))
    return replace(
        settings,
        scope="node",
        replay=None,
        mounts=_mounts(flags, settings.host_root) | settings.mounts,
        fix=settings.fix and not flags.disable_dev_char_symlink_creation,
        wait=0,
        node_name=None,  # the operator's roles do not allow the device-plugin validator's API checks
        kubeconfig=flags.kubeconfig or settings.kubeconfig,
    )


def _defaults(flags: Flags) -> dict[str, Any]:
    """Return the fields of Settings whose default differs in the operator's pods."""
    # Without the host's mount, a privileged container still sees the node's kernel in its own /proc and /sys.
    defaults = {"host_root": "/", "fix": True, "load_modules": not flags.driver_validation_skip_gpu_init}
    if os.path.isdir(HOST_MOUNT) and flags.component not in ("toolkit", IN_POD):
        defaults["host_root"] = HOST_MOUNT
    if os.path.isfile(TERMINATION_LOG):
        defaults["termination_log"] = TERMINATION_LOG
    return defaults


def _mounts(flags: Flags, host: str) -> dict[str, str]:
    """Return the node's paths that the operator mounts separately, and where each is in this container."""
    mounts = {values.node_path(flags.driver_install_dir): flags.driver_install_dir_ctr_path}
    if host == HOST_MOUNT:
        mounts |= {"/dev/char": DEV_CHAR_MOUNT, VALIDATIONS: VALIDATIONS}
        # A HOST_ROOT other than / need not have the kernel's file systems beneath it.
        if not os.path.exists(f"{host}/proc/modules"):
            mounts["/proc"] = "/proc"
        if not os.path.exists(f"{host}/sys/bus"):
            mounts["/sys"] = "/sys"
    return {path: directory for path, directory in mounts.items() if os.path.isdir(directory)}

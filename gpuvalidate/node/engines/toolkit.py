"""The NVIDIA Container Toolkit: where it is installed, and what stands behind its wrapper scripts."""

import contextlib
import posixpath
import re
from collections.abc import Sequence

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.programs import banner, which
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.gpu_operator import operator_runs, toolkit_pod_runs
from gpuvalidate.node.kubernetes.kubelet_config import kubelet_config
from gpuvalidate.node.kubernetes.operator_paths import TOOLKIT_HOMES
from gpuvalidate.text import decode

RUNTIME_PROGRAM, HOOK, CLI = "nvidia-container-runtime", "nvidia-container-runtime-hook", "nvidia-container-cli"
CTK, CDI_HOOK, OLD_HOOK = "nvidia-ctk", "nvidia-cdi-hook", "nvidia-container-toolkit"
PROGRAMS = (CTK, RUNTIME_PROGRAM, f"{RUNTIME_PROGRAM}.cdi", f"{RUNTIME_PROGRAM}.legacy", HOOK, OLD_HOOK, CDI_HOOK, CLI)

PACKAGE_HOMES = ("/usr/bin", "/usr/local/bin", "/opt/bin", "/run/current-system/sw/bin")
PACKAGE_CONFIG = "/etc/nvidia-container-runtime/config.toml"
CONFIG_BELOW_XDG = "nvidia-container-runtime/config.toml"


class Wrapper(Struct, frozen=True):
    """What a shell script does before it hands over to the real program."""

    target: str | None
    library_path: str
    config: str | None
    falls_back: bool  # to runc, while the nvidia module is not loaded


class Program(Struct, frozen=True):
    name: str
    entry: str  # what an engine runs
    path: str  # the real file, behind any wrapper
    library_path: str = ""


class Toolkit(Struct, frozen=True):
    home: str
    programs: list[Program]
    config: str  # the file that these programs read; it need not exist
    from_operator: bool

    def program(self, *names: str) -> Program | None:
        """The first of these programs that it has."""
        return next((program for name in names for program in self.programs if program.name == name), None)


@fact
def wrapper_script(root: Root, path: str) -> Wrapper | None:
    """What the script at this path does. None for a program that is no script."""
    with root.open(path) as file:
        if file is None or file.read(2) != b"#!":
            return None
        text = re.sub(r"(?m)^\s*#.*", "", "#!" + decode(file.read(1 << 16) or b""))
    folders = [folder for folder in _assigned(text, "LD_LIBRARY_PATH").split(":") if folder.startswith("/")]
    looks_for_module = re.search(r"/proc/modules|lsmod|/sys/module/nvidia|/proc/driver/nvidia", text)
    return Wrapper(
        target=_wrapped_program(text, path),
        library_path=":".join(folder.partition("$")[0] for folder in folders),
        config=_chosen_config(text),
        falls_back=bool(looks_for_module) and "exec" in text,
    )


def _assigned(script: str, name: str) -> str:
    """The last value that the script gives this variable or flag, or ""."""
    return "".join(re.findall(rf"""\s{name}[= ]["']?([^\s"';]+)""", script)[-1:])


def _wrapped_program(script: str, path: str) -> str | None:
    """Return the real program that the script at `path` runs, if it names one."""
    if named := re.search(r"""(?<![^\s"'])(/[^\s"']{1,500}(?:\.real|-wrapped))(?![^\s"'])""", script):
        return named[1]
    if ".real" in script:
        return f"{path}.real"
    return None


def _chosen_config(script: str) -> str | None:
    """Return the config file that the script points the toolkit to, if any."""
    config = _assigned(script, "NVIDIA_CTK_CONFIG_FILE_PATH") or _assigned(script, "--?config")
    xdg_home = _assigned(script, "XDG_CONFIG_HOME")
    if xdg_home and not config:
        config = f"{xdg_home}/{CONFIG_BELOW_XDG}"
    if config.startswith("/") and "$" not in config:
        return config
    return None


def find_toolkit(node: Root, in_use: Sequence[str] = ()) -> Toolkit | None:
    """The toolkit that holds a program in `in_use`, or else the one that an engine would be given."""
    for path in in_use:
        if posixpath.basename(path) in PROGRAMS and (called := _toolkit_in(node, posixpath.dirname(path))):
            return called
    operators = _first_toolkit(node, TOOLKIT_HOMES)
    if operators and (not operators.from_operator or toolkit_pod_runs(node)):
        return operators
    # The GPU Operator leaves its files behind. They count only where it may start its toolkit pod again.
    if packaged := _first_toolkit(node, PACKAGE_HOMES):
        return packaged
    if operators and (operator_runs(node) or kubelet_config(node)):
        return operators
    return None


def _first_toolkit(node: Root, homes: Sequence[str]) -> Toolkit | None:
    for home in homes:
        if toolkit := _toolkit_in(node, home):
            return toolkit
    return None


def _toolkit_in(node: Root, home: str) -> Toolkit | None:
    """Return the toolkit whose programs are in this directory, if there are any."""
    programs: dict[str, Program] = {}  # by real path: some names are links to others
    configs = []
    for name in PROGRAMS:
        entry = which(node, f"{home}/{name}")
        if not entry:
            continue
        wrapper = wrapper_script(node, entry) or _compiled_wrapper(node, entry) or Wrapper(entry, "", None, False)
        if wrapper.config:
            configs.append(wrapper.config)
        if wrapper.target and (real := node.stat(wrapper.target)) and real.kind == "file":
            programs.setdefault(real.path, Program(name, entry, wrapper.target, wrapper.library_path))
    if not programs:
        return None
    from_operator = any(_in_operators_layout(node, program) for program in programs.values())
    return Toolkit(home, list(programs.values()), [*configs, PACKAGE_CONFIG][0], from_operator)


def _in_operators_layout(node: Root, program: Program) -> bool:
    """Whether it is NAME.real behind a shell script."""
    return program.path.endswith(".real") and wrapper_script(node, program.entry) is not None


def _compiled_wrapper(node: Root, entry: str) -> Wrapper | None:
    """Talos links each name to one program, which sets the config's path and runs NAME.real."""
    if entry.startswith("/usr/local/bin/") and node.known_to_exist(f"{entry}.real"):
        return Wrapper(f"{entry}.real", library_path="", config=f"/usr/local/etc/{CONFIG_BELOW_XDG}", falls_back=False)
    return None


def toolkit_version(node: Root, toolkit: Toolkit) -> str | None:
    """The toolkit's version, from its library's file name or else from a program. None where neither tells."""
    folders = ["/usr/lib/*-linux-gnu", "/usr/lib64", "/usr/lib"]
    if toolkit.from_operator:
        folders = [toolkit.home]
    with contextlib.suppress(Unreadable):
        for link in (path for folder in folders for path in node.glob(f"{folder}/libnvidia-container.so.1")):
            entry = node.stat(link)
            if entry and (named := re.search(r"\.so\.(\d+\.\d+\.\d+)", entry.path)):
                return named[1]
        if program := toolkit.program(CTK, RUNTIME_PROGRAM, CLI):
            return program_version(node, program)
    return None


def program_version(node: Root, program: Program) -> str | None:
    """The version that the program prints. Raises Unreadable where it does not run."""
    if said := re.search(r"\d+\.\d+\.\d+", banner(node, program.path, "--version", program.library_path)):
        return said[0]
    return None

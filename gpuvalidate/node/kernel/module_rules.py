"""What decides whether a module on disk can load and start a GPU: signing, blacklists and firmware."""

import posixpath
import re

from msgspec import Struct

from gpuvalidate.node.facts import NotRecorded, Unreadable, fact
from gpuvalidate.node.hints import known_or
from gpuvalidate.node.root import Root

SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
LOCKDOWN = "/sys/kernel/security/lockdown"
SIG_ENFORCE = "/sys/module/module/parameters/sig_enforce"
FIRMWARE_PATH = "/sys/module/firmware_class/parameters/path"
CMDLINE = "/proc/cmdline"
# Of two files with one name, the one under the earlier prefix counts.
CONFIG_PREFIXES = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
DRIVER_MODULE = re.compile(r"nvidia([-_](uvm|modeset|drm|peermem))?")
MODPROBE_RULE = re.compile(r"blacklist \S+|install \S+ (\S*/)?(false|true)|alias \S+ (off|null)")


class Blacklisting(Struct, frozen=True):
    path: str
    line: str
    absolute: bool  # otherwise it only stops loading at boot, and modprobe by name still works
    module: str = ""  # written with `-`; empty in old captures
    number: int | None = None  # of the line in its file

    @property
    def source(self) -> str:
        return f"{self.path}: {self.line}"


@fact
def signatures_demanded(root: Root) -> list[str]:
    """Return the evidence that this kernel takes only signed modules. Empty if it takes any, or does not tell."""
    evidence = []
    lockdown = re.search(rb"\[(\w+)\]", _first_bytes(root, LOCKDOWN))
    if lockdown and lockdown[1] != b"none":
        evidence.append(f"{LOCKDOWN}: {lockdown[1].decode()}")
    if _first_bytes(root, SIG_ENFORCE).startswith(b"Y"):
        evidence.append(f"{SIG_ENFORCE}: Y")
    # Not every kernel locks itself down under Secure Boot.
    if _first_bytes(root, SECURE_BOOT)[4:5] == b"\1" and (evidence or not lockdown):
        evidence.insert(0, f"{posixpath.dirname(SECURE_BOOT)}: Secure Boot is on")
    return evidence


@fact
def module_rules(root: Root) -> list[Blacklisting]:
    """Return every kernel argument and modprobe.d line that keeps one of the driver's modules from loading."""
    rules = parse_cmdline_rules(root.text(CMDLINE) or "")
    for path in config_files(root, "modprobe.d", "*.conf"):
        rules += parse_modprobe_rules(path, root.text(path) or "")
    return rules


def parse_cmdline_rules(text: str) -> list[Blacklisting]:
    """Return the `module_rules` in a kernel command line."""
    rules = []
    for word in text.replace('"', "").split():
        key, _, names = word.partition("=")
        if key in ("module_blacklist", "modprobe.blacklist"):
            for name in filter(DRIVER_MODULE.fullmatch, names.split(",")):
                rules.append(Blacklisting(CMDLINE, word, key == "module_blacklist", name.replace("_", "-")))
    return rules


def parse_modprobe_rules(path: str, text: str) -> list[Blacklisting]:
    """Return the `module_rules` in one modprobe.d file."""
    rules = []
    for number, written in enumerate(text.split("\n"), 1):
        line = " ".join(written.partition("#")[0].split())
        if MODPROBE_RULE.fullmatch(line):
            command, name = line.split()[:2]
            if DRIVER_MODULE.fullmatch(name):
                rules.append(Blacklisting(path, line, command != "blacklist", name.replace("_", "-"), number))
    return rules


@fact
def blacklisting(root: Root, name: str, modprobe: bool = True) -> Blacklisting | None:
    """Return the strongest rule against a module. Without `modprobe`, only one that binds a driver container too."""
    return _strongest(module_rules(root), name, modprobe)


def strongest_rule(root: Root, name: str, modprobe: bool = True) -> Blacklisting | None:
    """Return `blacklisting`, from whichever of the two facts a replayed file holds."""
    try:
        return _strongest(module_rules(root), name, modprobe)
    except NotRecorded:
        pass
    # A capture knows a fact by its arguments as they were written, with or without the default.
    try:
        return blacklisting(root, name, modprobe)
    except NotRecorded:
        return blacklisting(root, name)


def rules_to_lift(root: Root, strongest: Blacklisting) -> list[Blacklisting]:
    """Return every rule against the modules that CUDA needs, and the rules for the display in the same files."""
    rules = known_or(None, module_rules, root) or [strongest]
    if strongest.module == "nvidia-uvm":
        return [rule for rule in rules if rule.module == strongest.module]
    paths = {rule.path for rule in rules if rule.module in (strongest.module, "nvidia-uvm")}
    return [rule for rule in rules if rule.path in paths]


def config_files(root: Root, directory: str, pattern: str) -> list[str]:
    """Return the files in effect in a directory such as modprobe.d, which exists under several prefixes."""
    by_name: dict[str, str] = {}
    for prefix in CONFIG_PREFIXES:
        for name in root.names(f"{prefix}/{directory}", pattern):
            by_name.setdefault(name, f"{prefix}/{directory}/{name}")
    # A link to /dev/null masks the files of its name.
    return [path for path in by_name.values() if (entry := root.stat(path)) and entry.kind == "file"]


def has_gsp_firmware(node: Root, version: str, file: str = "gsp*.bin") -> bool:
    """Tell whether the kernel would find the firmware, compressed or not."""
    directories = [f"{top}/firmware{sub}" for top in ("/lib", "/usr/lib") for sub in ("", "/updates", "/[1-9].*")]
    if extra := node.value(FIRMWARE_PATH):
        directories.insert(0, extra)
    paths = (path for directory in directories for path in node.glob(f"{directory}/nvidia/{version}/{file}*"))
    return any(entry and entry.size for entry in map(node.stat, paths))


def _strongest(rules: list[Blacklisting], name: str, modprobe: bool) -> Blacklisting | None:
    rules = [rule for rule in rules if rule.module == name]
    if not modprobe:
        rules = [rule for rule in rules if rule.path == CMDLINE and rule.absolute]
    return max(rules, key=lambda rule: rule.absolute, default=None)


def _first_bytes(root: Root, path: str) -> bytes:
    try:
        return root.read(path, 4096) or b""
    except Unreadable:
        return b""

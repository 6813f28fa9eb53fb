"""What decides whether a module on disk can load and start a GPU: signing, blacklists and firmware."""

import posixpath
import re
from typing import NamedTuple

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root

SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
LOCKDOWN = "/sys/kernel/security/lockdown"
SIG_ENFORCE = "/sys/module/module/parameters/sig_enforce"
FIRMWARE_PATH = "/sys/module/firmware_class/parameters/path"
MODULES_DISABLED = "/proc/sys/kernel/modules_disabled"
CMDLINE = "/proc/cmdline"
# Of two files with one name, the one under the earlier prefix counts.
CONFIG_PREFIXES = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
DRIVER_MODULE = re.compile(r"nvidia([-_](uvm|modeset|drm|peermem))?")
MODPROBE_RULE = re.compile(r"blacklist \S+|install \S+ (\S*/)?(false|true)|alias \S+ (off|null)")


class ModprobeLine(NamedTuple):
    """A line of a modprobe.d file, without its comment and with single spaces."""

    path: str
    number: int
    text: str

    @property
    def command(self) -> str:
        return self.text.split()[0]

    @property
    def module(self) -> str:
        """The module that it is about, written with `-`."""
        return self.text.split()[1].replace("_", "-")


class Blacklisting(Struct, frozen=True):
    path: str
    line: str
    absolute: bool  # otherwise it only stops loading at boot, and modprobe by name still works
    module: str  # written with `-`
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


@if_recorded(otherwise=False)
def loading_is_off(root: Root) -> bool:
    """Tell whether the kernel has been told to load no more modules. Only a reboot undoes that."""
    return root.value(MODULES_DISABLED) == "1"


@fact
def module_rules(root: Root) -> list[Blacklisting]:
    """Return every kernel argument and modprobe.d line that keeps one of the driver's modules from loading."""
    return _rules(root, DRIVER_MODULE)


@fact
def rules_against_dependency(root: Root, name: str) -> list[Blacklisting]:
    """Return the rules that keep this module from loading for another one. A blacklist line or an alias does not."""
    rules = _rules(root, re.compile(re.escape(name.replace("_", "-"))))
    return [rule for rule in rules if rule.absolute and not rule.line.startswith("alias ")]


def _rules(root: Root, modules: re.Pattern[str]) -> list[Blacklisting]:
    """Return the rules against the modules whose names match."""
    rules = parse_cmdline_rules(root.text(CMDLINE) or "", modules)
    installed_otherwise = set()  # modprobe obeys only a module's first install line
    for line in modprobe_lines(root):
        is_install = line.command == "install"
        if not modules.fullmatch(line.module) or (is_install and line.module in installed_otherwise):
            continue
        if MODPROBE_RULE.fullmatch(line.text):
            rules.append(Blacklisting(line.path, line.text, line.command != "blacklist", line.module, line.number))
        elif is_install:
            installed_otherwise.add(line.module)
    return rules


def parse_cmdline_rules(text: str, modules: re.Pattern[str] = DRIVER_MODULE) -> list[Blacklisting]:
    """Return the `module_rules` in a kernel command line."""
    rules = []
    for word in text.replace('"', "").split():
        key, _, names = word.partition("=")
        if key in ("module_blacklist", "modprobe.blacklist"):
            for name in filter(modules.fullmatch, names.replace("_", "-").split(",")):
                rules.append(Blacklisting(CMDLINE, word, key == "module_blacklist", name))
    return rules


def modprobe_lines(root: Root) -> list[ModprobeLine]:
    """Return the lines in the order in which modprobe reads them. They may hold secrets, so use them in a reader."""
    lines = []
    for path in sorted(config_files(root, "modprobe.d", "*.conf"), key=posixpath.basename):
        for number, written in enumerate((root.text(path) or "").split("\n"), 1):
            words = written.partition("#")[0].split()
            if len(words) > 1:
                lines.append(ModprobeLine(path, number, " ".join(words)))
    return lines


@fact
def renamed_to(root: Root, name: str) -> str | None:
    """Return the module that `modprobe NAME` loads instead, as Debian's nvidia-current. None if no line says so."""
    for line in modprobe_lines(root):
        if line.module == name and line.command in ("alias", "install"):
            targets = re.findall(r"(?<= )nvidia[\w-]*", line.text)[1:]
            if targets:
                return str(targets[-1]).replace("_", "-")
    return None


@if_known(otherwise=None)
@fact
def places_of_option(root: Root, parameter: str, value: str) -> list[str]:
    """Return where the nvidia module is given this value: "FILE:LINE" of a modprobe.d file, or /proc/cmdline."""
    setting = re.compile(rf"[ .]{re.escape(parameter)}={re.escape(value)}(?:\s|$)")
    options = [line for line in modprobe_lines(root) if line.command == "options"]
    places = [f"{line.path}:{line.number}" for line in options if setting.search(line.text.replace('"', ""))]
    if setting.search((root.text(CMDLINE) or "").replace('"', "")):
        places.append(CMDLINE)
    return places


def strongest_rule(root: Root, name: str, modprobe: bool = True) -> Blacklisting | None:
    """Return the strongest rule against a module. Without `modprobe`, only one that binds a driver container too."""
    return _strongest(module_rules(root), name, modprobe)


def rules_to_lift(root: Root, strongest: Blacklisting) -> list[Blacklisting]:
    """Return every rule against the modules that CUDA needs, and the rules for the display in the same files."""
    if not DRIVER_MODULE.fullmatch(strongest.module):
        return [strongest]
    rules = module_rules(root)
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

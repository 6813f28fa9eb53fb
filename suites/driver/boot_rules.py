"""How to undo what keeps the driver from a GPU at each boot: blacklists, prime-select and udev rules."""

import shlex

from gpuvalidate import Root
from gpuvalidate.advice.packages import initramfs_command
from gpuvalidate.node.kernel.module_rules import CMDLINE, Blacklisting, rules_to_lift
from gpuvalidate.node.kernel.udev import UdevRule, udev_rules_against_gpus

PRIME_PROFILE = "/etc/prime-discrete"
PRIME_FILE = "/blacklist-nvidia.conf"
REBOOT = "drain the node and reboot it"


def blacklist_evidence(node: Root, strongest: Blacklisting) -> list[str]:
    """Return every offending line, and prime-select's setting if that wrote them."""
    rules = rules_to_lift(node, strongest)
    evidence = list(dict.fromkeys(rule.source for rule in rules))
    if _written_by_prime(node, rules):
        evidence.append(f"{PRIME_PROFILE}: off, so prime-select has switched the NVIDIA GPU off")
    return evidence


def lift_blacklist(node: Root, strongest: Blacklisting, then: str = "") -> str:
    """Return the fix that removes every rule at once. `then` is a command to end with, unless a reboot is needed."""
    rules = rules_to_lift(node, strongest)
    by_prime = _written_by_prime(node, rules)
    arguments = dict.fromkeys(rule.line for rule in rules if rule.path == CMDLINE)
    in_files = [rule for rule in rules if rule.path != CMDLINE and rule not in by_prime]
    steps = []
    if by_prime:
        steps.append("Run: prime-select nvidia. It wrote the blacklist, and would write it again if you removed it")
    if in_files:
        steps.append(_remove_lines(node, in_files))
    if arguments:
        steps.append(
            f"Take {_modules_in(rules)} out of {' and '.join(arguments)} in the boot loader's kernel arguments"
        )
    if by_prime or arguments:
        steps.append(f"Then {REBOOT}")
    elif then:
        steps.append(f"Then: {then}")
    return ". ".join(steps)


def _modules_in(rules: list[Blacklisting]) -> str:
    """Return the names of the modules that the kernel arguments blacklist."""
    names = dict.fromkeys(rule.module for rule in rules if rule.path == CMDLINE)
    return " and ".join(names)


def _written_by_prime(node: Root, rules: list[Blacklisting]) -> list[Blacklisting]:
    """Return the rules that Ubuntu's prime-select wrote when it was set to the integrated GPU."""
    in_its_file = [rule for rule in rules if rule.path.endswith(PRIME_FILE)]
    if in_its_file and node.known_value(PRIME_PROFILE) == "off":
        return in_its_file
    return []


def _remove_lines(node: Root, rules: list[Blacklisting]) -> str:
    """Return the step that names these modprobe.d lines and, where their numbers are known, comments them out."""
    places = []
    for path in dict.fromkeys(rule.path for rule in rules):
        lines = ", ".join(f"'{rule.line}'" for rule in rules if rule.path == path)
        places.append(f"{lines} from {shlex.quote(path)}")
    words = f"Remove the line{'s' * (len(rules) > 1)} {' and '.join(places)}"
    numbered = [(rule.path, rule.number) for rule in rules if rule.number and node.known_to_exist(rule.path)]
    if len(numbered) == len(rules):
        return f"{words}: {with_initramfs(node, _comment_out(numbered))}"
    if rebuild := initramfs_command(node):
        return f"{words}, and run: {rebuild}"
    return words


def _comment_out(lines: list[tuple[str, int]]) -> str:
    """Return a command that comments out these lines, each a path and a number. Running it twice does no harm."""
    commands = []
    for path in dict.fromkeys(path for path, _ in lines):
        script = ";".join(f"{number}s/^/#/" for file, number in lines if file == path)
        commands.append(shlex.join(["sed", "-i", "--follow-symlinks", script, path]))
    return " && ".join(commands)


def with_initramfs(node: Root, command: str) -> str:
    """Add the command that rebuilds the initramfs, which has its own copy of the rules, where one is known."""
    if rebuild := initramfs_command(node):
        return f"{command} && {rebuild}"
    return command


def removal_rules(node: Root) -> list[UdevRule]:
    """Return the udev rules that remove a GPU from the bus."""
    return [rule for rule in udev_rules_against_gpus(node) if rule.removes]


def override_rules(node: Root) -> list[UdevRule]:
    """Return the udev rules that reserve a GPU for another driver."""
    return [rule for rule in udev_rules_against_gpus(node) if not rule.removes]


def undo_udev_rules(node: Root, rules: list[UdevRule]) -> str:
    """Return the fix that turns these rules off."""
    command = with_initramfs(node, _comment_out([(rule.path, rule.number) for rule in rules]))
    return f"Turn off the udev rule, which does this at each boot: {command}. Then {REBOOT}"

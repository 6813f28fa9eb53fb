"""udev rules that take NVIDIA's GPUs from the driver at each boot."""

import re

from msgspec import Struct

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.module_rules import config_files

FOR_NVIDIA = re.compile(r'\{vendor\}\s*==\s*"0x10de"', re.IGNORECASE)
# NVIDIA's own power rules remove only a card's audio and USB functions.
FOR_ANOTHER_CLASS = re.compile(r'\{class\}\s*==\s*"0x(?!03)')
REMOVES = re.compile(r'ATTR\{remove\}\s*=\s*"1"')
OVERRIDES = re.compile(r'ATTR\{driver_override\}\s*=\s*"(?!nvidia")[\w()-]{1,40}"')


class UdevRule(Struct, frozen=True):
    path: str
    number: int  # of its line
    assignment: str  # the rest of the line is left out, since it may run a command with secrets
    removes: bool  # it removes the GPU from the bus; otherwise it reserves it for another driver

    @property
    def source(self) -> str:
        return f"{self.path}:{self.number}: {self.assignment}"


@if_known(otherwise=[])
@fact
def udev_rules_against_gpus(root: Root) -> list[UdevRule]:
    """Return the rules that remove an NVIDIA GPU from the bus or reserve it for another driver."""
    rules = []
    for path in config_files(root, "udev/rules.d", "*.rules"):
        for number, line in enumerate((root.text(path) or "").split("\n"), 1):
            if line.lstrip().startswith("#") or not FOR_NVIDIA.search(line) or FOR_ANOTHER_CLASS.search(line):
                continue
            if found := REMOVES.search(line) or OVERRIDES.search(line):
                rules.append(UdevRule(path, number, assignment=found[0], removes=found.re is REMOVES))
    return rules

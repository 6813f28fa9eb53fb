"""Break the test machine, judge what gpuvalidate says, and carry out its fix."""

import re
from typing import NamedTuple

import pytest

DEAD_CARDS = "driver.gpu-init-failed"  # all that is wrong when nothing else is
UNSEEN = "driver.gpu-unseen"  # what is said of them without the kernel log
DRIVER = ("--only", "driver,devchar")
FIRST, SECOND = "0000:00:02.0", "0000:00:03.0"
PCI = "/sys/bus/pci/devices"
MODULES = "/lib/modules/$(uname -r)"
NVIDIA_KO, DRM_KO = f"{MODULES}/updates/dkms/nvidia-current.ko", f"{MODULES}/kernel/drivers/gpu/drm/drm.ko"
LIB = "/usr/lib/x86_64-linux-gnu"
CURRENT = f"{LIB}/nvidia/current"
OLD = "/opt/product/nvidia-470"

UNLOAD = "modprobe -r nvidia drm_kms_helper; rm -rf /dev/nvidia* /dev/char/195:*"
LOAD = "modprobe nvidia-uvm; nvidia-modprobe -u -c 0; nvidia-modprobe -c 0 -c 1 -c 255"
WHOLE = "(.*)"  # a fix that is nothing but a command


def aside(*paths):
    """A command that moves files away, until `back`."""
    return "; ".join(
        f'for file in {path}; do mkdir -p "/aside${{file%/*}}"; mv $file /aside$file; done' for path in paths
    )


BACK = "(cd /aside; find . ! -type d -exec mv -fT {} /{} ';'); rm -r /aside"


def cards(parameters=""):
    """A command that gives the cards other parameters of deadcard.c, and tries the nvidia module on them."""
    return f"{UNLOAD}; rmmod deadcard; modprobe deadcard {parameters}; modprobe nvidia || true"


def replace_in(path, old, new):
    """A command that changes a text in modules' files. The files as they were come back with BACK."""
    swap = f"import sys; sys.stdout.buffer.write(sys.stdin.buffer.read().replace(b'{old}', b'{new}'))"
    return f'{aside(path)}; for file in /aside{path}; do python3 -Sc "{swap}" < $file > ${{file#/aside}}; done'


# Each of these failures is over, and must never be named as the cause of a later one.
WORK_ON_IT = f"""
    {UNLOAD}; modprobe nvidia NVreg_EnableMSI=yes || true
    modprobe -r drm; {aside(DRM_KO)}; modprobe nvidia || true; {BACK}
    {cards("irq=0")}
    {cards("bar1=0")}
    {cards("chip=0xfff")}
    {cards()}
    {aside("/lib/firmware/nvidia")}; nvidia-smi || true; mv /aside/lib/firmware/nvidia /lib/firmware; rm -r /aside
    {LOAD}
"""


class Fault(NamedTuple):
    """One thing to break. Either the printed fix repairs it, or `undo` does."""

    name: str
    code: str
    damage: str
    clue: str  # a regex for the finding's summary and evidence
    commands: str = ""  # a regex for the printed fix, each of whose groups is run as it stands
    by_hand: str = ""  # what the fix asks for in words, before those commands
    undo: str = ""
    arguments: tuple = ()
    beside: tuple = ()  # the other causes
    warning: bool = False


def each(faults):
    return pytest.mark.parametrize("fault", faults, ids=lambda fault: fault.name)


def bring_about(machine, fault):
    """The fault is named, and after its printed fix only the dead cards are left."""
    machine.run(fault.damage)
    outcome = machine.validate(*DRIVER, *fault.arguments)
    finding = named(outcome, fault)
    if fault.commands:
        machine.run(fault.by_hand)
        carry_out(machine, finding["fix"], fault.commands)
        assert_only_dead_cards(machine.validate(*DRIVER, *fault.arguments))
    machine.run(f"{fault.undo}\n{LOAD}")


def named(outcome, fault):
    """Return the fault's finding, which must be the only one that is new."""
    causes, warnings = [fault.code, *fault.beside], []
    if fault.warning:
        causes, warnings = list(fault.beside), [fault.code]
    assert (sorted(outcome.codes), outcome.warning_codes) == (sorted(causes), warnings), str(outcome)
    finding = outcome.finding(fault.code)
    assert re.search(fault.clue, "\n".join([finding["summary"], *finding["evidence"]]), re.DOTALL), str(outcome)
    return finding


def carry_out(machine, fix, commands):
    found = re.fullmatch(commands, fix)
    assert found, fix
    for command in found.groups():
        machine.run(command)


def assert_only_dead_cards(outcome):
    assert (outcome.codes, outcome.warning_codes) == ([DEAD_CARDS], []), str(outcome)
    assert not re.search("firmware|vbios|IRQ|BAR", "\n".join(outcome.causes[0]["evidence"])), str(outcome)

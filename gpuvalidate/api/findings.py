"""What a check can say."""

from collections.abc import Iterator, Sequence
from enum import Flag, auto
from typing import Any, Literal

from msgspec import Struct

from gpuvalidate.inventory import Inventory


class Capability(Flag):
    """What a check needs and a fault breaks. A symptom folds under a cause that breaks what it needs."""

    NOTHING = 0
    MODULE = auto()  # the kernel module is loaded and drives the GPUs
    LIBRARIES = auto()  # the driver's libraries load and fit the module
    DEVICES = auto()  # the device files exist and can be opened
    GPU = auto()  # the GPU itself answers and takes work
    RUNTIME = auto()  # the container engine can start a container with a GPU
    RIGHT_DATA = auto()  # the GPU keeps and moves data unchanged; only the load test's own faults use it
    PACKAGE = auto()  # an application's package loads and fits the GPUs; only the app validator uses it


MODULE, LIBRARIES, DEVICES = Capability.MODULE, Capability.LIBRARIES, Capability.DEVICES
GPU, RUNTIME = Capability.GPU, Capability.RUNTIME

Action = Literal[
    "reconfigure", "restart-service", "recreate-container", "reset-gpu", "reboot", "inspect-hardware", "wait", "none"
]
"""What a finding's fix comes down to, for automation that does not read prose."""

Kind = Literal[
    "",
    "no-gpu",  # the node has none: every other fault folds under it, and Slurm takes the node for a CPU node
    "no-driver",  # none is there yet: the drop-in waits for one, and does not repeat this
    "other-version",  # the node works, with another version than was asked for: it taints only if --taint-on names it
    "gpu-count",  # the number of GPUs is wrong: its check knows the right one, so a pass with fewer GPUs heals it
    "left-by-job",  # a job left it on a GPU: Slurm's epilog gives it time to go, and the health check looks again
    "hardware",  # worn hardware can cause it, though it may name no device: the history counts how often it returns
    "setting",  # somebody chose it: that it returns after a reset says nothing of the hardware
    "unexplained",  # it only quotes a log: a finding that accounts for those lines ends it, and --strict leaves it be
    "application",  # it lies in an application, or in how its container was started: it never closes a node
]
"""What sort of trouble a finding is, where the gate, the history, Slurm or the drop-in treats that sort specially."""

WHOLE = "node"
"""The subject that contains all others."""

SOME_GPU = "gpu ?"
"""The subject of a symptom that any one GPU can cause, such as a hung nvmlInit. It folds under any GPU's cause."""

THIS_NODE = "<this node>"
"""In a fix, it stands for the node's name. People paste kubectl's commands on another machine than the node."""


def gpu_subject(address: str) -> str:
    """The subject for the GPU at this PCI address, written as sysfs writes it."""
    return f"gpu {address}"


class Code(Struct, frozen=True):
    """A stable name for one kind of finding. Declare it at the top of a suite or plugin module."""

    name: str
    meaning: str
    action: Action | None = None
    rule: str = ""  # when it is raised and when not, with its thresholds and their reasons
    kind: Kind = ""


class Fault(Struct, frozen=True):
    """Something that stops GPU work now, or can at any moment."""

    summary: str
    evidence: Sequence[str]
    fix: str
    code: Code | None = None  # default: the check's id, explained by its docstring
    subject: str = WHOLE
    needs: Capability | None = None  # default: the check's
    breaks: Capability | None = None  # default: the check's
    heals: bool = False  # worth waiting for under --wait
    action: Action | None = None  # default: the code's


class Caution(Fault, frozen=True):
    """A warning: it will stop GPU work after a reboot, or only slows it."""


class Note(Struct, frozen=True):
    """What a check saw: a few words for its validator's line, and plain values for the report's inventory."""

    text: str = ""
    inventory: dict[str, Any] = {}


class Examined(Struct, frozen=True):
    """One thing that a check has judged: a GPU's subject, an engine, a file. A pass holds only for these."""

    subject: str = WHOLE


class Measurement(Struct, frozen=True):
    """A number that a check measured, for the report. One that is not finite is left out."""

    name: str  # what was measured
    value: float  # in its unit
    unit: str = ""  # such as GB/s
    subject: str = WHOLE  # what it was measured on


Findings = Iterator[Fault | Note | Examined | Measurement | Inventory]


class NotApplicable(Exception):
    """Raised by a fixture or check that does not apply here. The check is skipped, with this reason."""


class PassedThrough(NotApplicable):
    """The GPUs are for virtual machines. Such a node needs no driver, so this skip heals any fault but a GPU's own."""


class NotTried(NotApplicable):
    """What the check judges may still be there. This skip heals nothing, even under `skip_heals`."""


class Missing(Exception):
    """Raised by a fixture whose fact is absent because of a fault. That fault is reported once."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.summary)
        self.fault = fault

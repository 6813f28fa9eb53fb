"""Tell whether an NVIDIA GPU node can run work.

The names in `__all__` are the whole of the stable Python API: what a validator is written with.
"""

from gpuvalidate.api.checks import Validator, check
from gpuvalidate.api.findings import (
    DEVICES,
    GPU,
    LIBRARIES,
    MODULE,
    RUNTIME,
    SOME_GPU,
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    Measurement,
    Missing,
    NotApplicable,
    Note,
    NotTried,
    PassedThrough,
    gpu_subject,
)
from gpuvalidate.api.settings import Settings
from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.probes.nvml import Gpu
from gpuvalidate.version import __version__ as __version__

__all__ = [
    "DEVICES",
    "GPU",
    "LIBRARIES",
    "MODULE",
    "RUNTIME",
    "SOME_GPU",
    "Caution",
    "Code",
    "Examined",
    "Fault",
    "Findings",
    "Gpu",
    "Measurement",
    "Missing",
    "NotApplicable",
    "NotTried",
    "Note",
    "PassedThrough",
    "Root",
    "Settings",
    "Unreadable",
    "Validator",
    "check",
    "fact",
    "gpu_subject",
]

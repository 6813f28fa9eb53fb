"""The options of `slurm`. Each field declares one: see api/option.py."""

from msgspec import Struct


class SlurmSettings(Struct, frozen=True, kw_only=True):
    pass

"""Which options each command takes."""

from msgspec import Struct

from gpuvalidate.api.option import Option, Table, declared
from gpuvalidate.api.settings import Settings
from gpuvalidate.options.commands import CaptureSettings, DiffSettings, GatingSettings, WatchSettings
from gpuvalidate.options.fleet import FleetSettings
from gpuvalidate.options.marks import StatusSettings, UngateSettings
from gpuvalidate.options.slurm import SlurmSettings

# The commands that take all options of a Struct. An option names any further command itself.
TAKEN_BY: dict[type[Struct], tuple[str, ...]] = {
    CaptureSettings: ("capture",),
    DiffSettings: ("diff",),
    WatchSettings: ("watch",),
    SlurmSettings: ("slurm",),
    StatusSettings: ("status",),
    UngateSettings: ("ungate",),
    FleetSettings: ("cluster",),
    GatingSettings: ("watch", "cluster"),
    Settings: ("validate", "capture", "watch", "slurm"),
}
RUN = declared(Settings)
ALL = [option for settings in TAKEN_BY for option in declared(settings).values()]
ALL_NAMES = frozenset(option.name for option in ALL)  # one config may serve every command


def of(command: str, settings: type[Struct] | None = None) -> Table:
    """Return a command's options, or only those that are fields of this Struct. The plain command is "validate"."""
    return {
        option.name: option
        for struct, commands in TAKEN_BY.items()
        if settings in (None, struct)
        for option in declared(struct).values()
        if command in commands or _also_takes(command, option)
    }


def _also_takes(command: str, option: Option) -> bool:
    return command in option.also or (option.to_nodes and command == "cluster")

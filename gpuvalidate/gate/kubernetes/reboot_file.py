"""The request for a reboot as a file on the node, for engines that read no condition, such as kured.

It holds the id of the boot that should end. So it asks for no second reboot, even if nobody is left to remove it.
"""

from pathlib import Path

from gpuvalidate.gate.kubernetes.record import Record
from gpuvalidate.writers.files import write_atomically

FILE_NAME = "reboot-required"


def keep_reboot_file(state_dir: str, record: Record, requesting: bool) -> None:
    """Write or remove the file. Raises OSError."""
    path = Path(state_dir, FILE_NAME)
    if requesting and record.repair == "reboot" and record.boot and not record.rebooted:
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        write_atomically(str(path), f"{record.boot}\n")
    elif path.exists():
        path.unlink()

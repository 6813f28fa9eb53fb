"""Read the history that another run keeps on the node, as the Jobs of `cluster` do with the watcher's.

The keeper replaces the file in one step, so a reader needs no lock. It writes nothing that could disturb the keeper.
"""

import os
from pathlib import Path

from gpuvalidate.api.settings import Settings
from gpuvalidate.durations import DAY
from gpuvalidate.history.stored import FILE_NAME

# A history that nobody adds to would report one lost link, or one GPU that was taken out, for ever.
ABANDONED_AFTER = DAY


def must_borrow(settings: Settings) -> bool:
    """Whether this run is in a container that has no history at --state-dir, and cannot begin one there."""
    if not settings.state_dir or settings.host_root == "/":
        return False
    file = Path(settings.state_dir, FILE_NAME)
    nearest = next(filter(os.path.lexists, [file, *file.parents]))
    return nearest != file and not os.access(nearest, os.W_OK)

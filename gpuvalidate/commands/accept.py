"""gpuvalidate accept: take the node's hardware as it is now."""

import os
import sys

from gpuvalidate import options, signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import UsageError
from gpuvalidate.history import store, xids
from gpuvalidate.history.accepted import JUST_ACCEPTED
from gpuvalidate.history.past import UNTIL_ACCEPTED
from gpuvalidate.history.recurrence import KEY_PREFIX
from gpuvalidate.history.stored import FILE_NAME, RememberedValue, Stored, TooNew
from gpuvalidate.options import table
from gpuvalidate.text import printable
from gpuvalidate.writers.files import write_stream

DESCRIPTION = (
    "Accept a deliberate change, such as a GPU or a cable that was taken out. The history forgets the node's GPUs,"
    " ports and counters, and the next run learns them again. It takes the ports that are then down, and the links"
    " that are then slow, for the node's design. Faults that came back stay remembered."
)


def main(arguments: list[str]) -> int:
    parser = options.Parser("gpuvalidate accept", DESCRIPTION)
    parser.add_options(table.of("accept"))
    directory = options.Sources(parser.parse_args(arguments)).settings(Settings, "accept").state_dir
    if not directory:
        raise UsageError("accept needs the --state-dir that the runs use")
    with signals.bounded("changing the history"):
        if not os.path.lexists(os.path.join(directory, FILE_NAME)):
            raise UsageError(f"{directory} holds no history")
        try:
            store.change(directory, _forget_the_hardware, notify=_say)
        except (OSError, TooNew) as error:
            raise UsageError(f"cannot change the history in {directory}: {store.reason(error)}") from None
    _say("Accepted. The next run takes this node's GPUs and ports as they are")
    return 0


def _forget_the_hardware(stored: Stored) -> None:
    faults = [key for key in stored.entries if key.startswith(KEY_PREFIX) or key == xids.KEY]
    stored.entries = {key: stored.entries[key] for key in faults}
    stored.entries[JUST_ACCEPTED] = RememberedValue(True, written=stored.clock, expires=stored.clock + UNTIL_ACCEPTED)


def _say(line: str) -> None:
    write_stream(sys.stdout, printable(line) + "\n")

"""Notice cheaply that a node has changed."""

import time
from collections.abc import Iterable

from gpuvalidate import signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.node.access.child import Child, NoAnswer
from gpuvalidate.run.plan import fresh_root

POLL_SECONDS = 0.2
POLLS_PER_ROOT = 10  # a Root remembers where links lead, which saves most of the work but goes stale


def read_fingerprints(settings: Settings, paths: Iterable[str]) -> dict[str, str]:
    """Return for each path on the node a short text that changes when it does."""
    root = fresh_root(settings)
    return {path: root.fingerprint(path) for path in paths}


def await_change(settings: Settings, fingerprints: dict[str, str], seconds: float) -> bool:
    """Wait up to this long for a fingerprint to change, and return whether one did. A signal ends the wait."""
    deadline = time.monotonic() + seconds

    def watch() -> bool:
        while True:
            root = fresh_root(settings)
            for _ in range(POLLS_PER_ROOT):
                if any(root.fingerprint(path) != before for path, before in fingerprints.items()):
                    return True
                if time.monotonic() >= deadline:
                    return False
                time.sleep(POLL_SECONDS)

    # In a child, because a read on a dead mount never returns.
    child = Child(watch, seconds + 1, name="gpuval-watch")
    try:
        while not child.settled(POLL_SECONDS):
            if signals.received():
                return False
        return child.result(bool)
    except NoAnswer:
        time.sleep(max(0.0, min(1.0, deadline - time.monotonic())))
        return False
    finally:
        child.kill()

"""Log lines, on stderr, as text or JSON."""

import json
import logging
import sys
import time

from gpuvalidate.redaction import without_secrets
from gpuvalidate.text import printable


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03}Z"
        entry = {"time": stamp, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            entry["trace"] = without_secrets(self.formatException(record.exc_info))
        if self.as_json:
            return json.dumps(entry)
        lines = [f"{stamp} {entry['level']:<7} {entry['message']}", *entry.get("trace", "").splitlines()]
        return "\n".join(map(printable, lines))


def configure(level: str, form: str = "text") -> None:
    """Send gpuvalidate's logs of this level and above to stderr, as "text" or "json"."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=form == "json"))
    logger = logging.getLogger("gpuvalidate")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(level.upper())
    logging.raiseExceptions = False  # a closed stderr must not end a run

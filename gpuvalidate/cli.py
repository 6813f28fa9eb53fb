"""The gpuvalidate command."""

import argparse
import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from gpuvalidate import signals, writers
from gpuvalidate.commands.shared.report_files import ReportFiles
from gpuvalidate.errors import UsageError, unknown
from gpuvalidate.options import table
from gpuvalidate.options.parser import Parser
from gpuvalidate.text import printable, shortened
from gpuvalidate.version import __version__

log = logging.getLogger(__name__)

COMMANDS = {
    "demo": "see reports of simulated nodes, on any machine",
    "list": "show the validators and their checks",
    "explain": "say what a finding code or an error message means",
    "capture": "record a node's facts in a file, for --replay",
    "diff": "compare two reports or captures",
    "cluster": "validate the GPU nodes of a Kubernetes cluster",
    "status": "show what the Node objects say of each GPU node",
    "merge": "sum up the JSON reports of many nodes",
    "watch": "keep validating, and serve metrics",
    "accept": "tell the history that a GPU or cable was removed on purpose",
    "slurm": "be Slurm's prolog, epilog or health check",
    "ungate": "remove our taints, label and conditions from Kubernetes nodes",
}
EPILOG = """commands:
{}

Each option is also a config key and a variable: --log-level, log-level, GPUVALIDATE_LOG_LEVEL.
Exit status: 0 passed, 1 a cause was found, 2 wrong usage or config, 3 undecided."""


def script() -> NoReturn:
    """The entry point of the installed command."""
    # A standard stream that was closed must not have its number given to one of our pipes.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    gc.set_threshold(100_000)  # importing pytest makes many objects and little garbage
    leave(main(sys.argv[1:]))


def leave(status: int) -> NoReturn:
    """Exit without the interpreter's slow teardown, which would also turn a closed pipe into status 120."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(status)


def main(arguments: list[str]) -> int:
    """Run the command that the arguments name, and return its exit status."""
    with signals.deferred():
        return guarded(lambda: _dispatch(arguments))


def guarded(command: Callable[[], int]) -> int:
    """Run a command and return its exit status, with a line on stderr in place of any traceback."""
    try:
        return command()
    except SystemExit as stop:  # --help and --version
        return int(stop.code or 0)
    except UsageError as error:
        message, status = str(error), 2
    except BrokenPipeError:
        return 3
    except Exception as error:
        log.debug("failed", exc_info=True)
        message, status = f"internal error: {type(error).__name__}: {error} (--log-level debug shows where)", 3
    with contextlib.suppress(OSError):
        print(f"gpuvalidate: {printable(shortened(message, 2000))}", file=sys.stderr)
    return status


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        return _validate(arguments)
    if arguments[0] == "help":
        return _dispatch([*arguments[1:2], "--help"])
    if arguments[0] not in COMMANDS:
        raise unknown("command", arguments[0], COMMANDS)
    return int(importlib.import_module(f"gpuvalidate.commands.{arguments[0]}").main(arguments[1:]))


def _validate(arguments: list[str]) -> int:
    parser = Parser(
        "gpuvalidate",
        "Tell whether this NVIDIA GPU node or container can run work and, if not, what is broken.",
        usage="%(prog)s [OPTIONS]\n       %(prog)s COMMAND [--help]",
        epilog=EPILOG.format("\n".join(f"  {name:<9} {summary}" for name, summary in COMMANDS.items())),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gpuvalidate {__version__}")
    parser.add_options(table.RUN)
    with ReportFiles() as run:
        settings = run.prepare(run.start(parser.parse_args, arguments))
        # Imported late: --help and a usage error need not wait for these.
        from gpuvalidate.run.supervisor import Supervisor
        from gpuvalidate.writers.progress import Progress

        with Progress(settings) as progress:
            report = Supervisor(settings, only_once=True).validate(progress.waiting)
    with signals.bounded("writing the reports", report.exit_status or 3):
        return writers.publish(report, settings)

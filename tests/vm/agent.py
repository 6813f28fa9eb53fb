"""Runs inside the test machine. Each line on the serial port is a request, and each line back is its result.

A request is a bash script, or a list of gpuvalidate's arguments.
"""

import functools
import gc
import importlib
import json
import os
import tempfile


@functools.cache
def preloaded_command():
    """Import gpuvalidate only once. Under emulation that is more than half of a run."""
    from gpuvalidate import Settings, cli
    from gpuvalidate.run.engine.catalog import Catalog

    for name in ("pynvml", "gpuvalidate.run.supervisor", "gpuvalidate.run.engine.pytest_run"):
        importlib.import_module(name)
    Catalog(Settings())
    gc.freeze()
    return cli


def result_of(request):
    cli = None if isinstance(request, str) else preloaded_command()
    # Files and not pipes, which a program that is left in the background would keep open.
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        child = os.fork()
        if not child:
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            if cli:
                cli.leave(cli.main(request))
            os.execvp("bash", ["bash", "-ec", request])
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0)
        err.seek(0)
        return [status, out.read(), err.read()]


os.chdir("/root")
port = os.open("/dev/vport0p1", os.O_RDWR)
with open(port) as requests, open(port, "w", closefd=False) as replies:
    print(json.dumps("booted"), file=replies, flush=True)
    for line in requests:
        print(json.dumps(result_of(json.loads(line))), file=replies, flush=True)

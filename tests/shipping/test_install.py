"""Installed from a wheel or a git URL, it runs from any folder, as any user, on a read-only file system."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from gpuvalidate import __version__
from tests.support import parts
from tests.support.installing import TOP, copy_source, install, run
from tests.support.node import Node

pytestmark = pytest.mark.e2e
NOBODY = 65534


@pytest.fixture(scope="module")
def work():
    """A folder that any user can read, with a git repository of this tree in it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(folder := Path(name), 0o755)
        copy_source(folder / "source")
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."],
        ):
            run("git", *step, cwd=folder / "source")
        yield folder


@pytest.fixture(scope="module")
def wheel(work):
    run(sys.executable, "-m", "build", "--outdir", work / "dist", work / "source")
    return next((work / "dist").glob("*.whl"))


def test_the_wheel_has_one_top_level_name_and_every_file(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = run("git", "ls-files", "gpuvalidate", "plugins", "suites", cwd=TOP).split()
    assert names == {name if name.startswith("gpuvalidate/") else f"gpuvalidate/{name}" for name in tracked}


def test_the_wheel_has_the_version_of_the_source(wheel):
    assert wheel.name.startswith(f"gpuvalidate-{__version__}-")


def test_from_a_git_url(work):
    assert "simulated" in run(install(work / "from-git", f"git+file://{work}/source"), "demo", cwd="/").lower()


@pytest.mark.parametrize("workers", [0, 2])
def test_from_the_wheel_as_nobody_with_nothing_writable(work, wheel, workers):
    if os.geteuid():
        pytest.skip("changing the user and the mounts needs root")
    command = work / "from-wheel/bin/gpuvalidate"
    if not command.exists():
        install(work / "from-wheel", wheel)
    node = Node(work / f"node-{workers}").healthy()
    os.chmod(node / "/dev/kmsg", 0o600)
    read_only = 'for m in /dev/shm "$0"; do mount -o bind,ro $m $m; done; mount -o remount,bind,ro /; exec "$@"'
    as_nobody = [parts.program("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    jail = [parts.program("unshare"), "--mount", "sh", "-ec", read_only, tempfile.gettempdir(), *as_nobody]
    assert subprocess.run([*jail, "mktemp"], capture_output=True).returncode == 1

    report = json.loads(run(*jail, command, "--host-root", node.root, f"-n{workers}", "--json=-", cwd="/proc", env={}))
    assert report["verdict"] == "pass"
    assert any("needs root" in check["reason"] for check in report["checks"] if check["unchecked"])

"""Install this tree as a user would."""

import shutil
import subprocess
import sys
from pathlib import Path

TOP = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_source(folder):
    """Copy the files that git tracks. A build in the tree itself would leave files behind, and use stale ones."""
    for file in run("git", "ls-files", "-z", cwd=TOP).rstrip("\0").split("\0"):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(TOP / file, folder / file)
    return folder


def install(folder, requirement):
    """Install into a new virtual environment, and return its gpuvalidate."""
    # The system's Python, since one in a home folder is closed to other users.
    run("/usr/bin/python3", "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "-q", "-c", TOP / "constraints.txt", requirement)
    return folder / "bin/gpuvalidate"

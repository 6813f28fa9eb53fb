"""What examples/accept/kubernetes.sh decides, with scripts in place of its two programs."""

import os
import subprocess
from pathlib import Path

import pytest

RECIPE = Path(__file__).parents[2] / "examples/accept/kubernetes.sh"
PROGRAMS = {
    "kubectl": 'if [ "$1" = get ]; then cat marks; else echo "$1" >>calls; fi',
    "gpuvalidate": 'echo "$@" >>calls; cp after marks',
}


def accept(folder, before, after, *options):
    """Return the exit status and the words of the programs' calls. The run turns the marks `before` into `after`."""
    for name, script in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "marks").write_text(f"a Ready=True\na {before}\n")
    (folder / "after").write_text(f"a Ready=True\na {after}\n")
    (folder / "calls").touch()
    variables = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    done = subprocess.run([RECIPE, "8", "a", *options], cwd=folder, env=variables, capture_output=True, text=True)
    assert ("are accepted" in done.stderr) == (done.returncode == 0)
    return done.returncode, set((folder / "calls").read_text().split())


@pytest.mark.parametrize("lifted", [True, False])
@pytest.mark.parametrize(
    ("mark", "flag"),
    [
        ("gpuvalidate.io/failed", "--taint"),
        ("gpuvalidate.io/pending", "--taint"),
        ('{"flaws":[],"tainting":["health.xid"]}', "--taint"),
        ("GPUValidated=False", "--publish"),
        ("GPUServiceNeeded=True", "--publish"),
    ],
)
def test_a_mark_of_ours_must_be_lifted(tmp_path, mark, flag, lifted):
    status, words = accept(tmp_path, mark, "GPUValidated=True" if lifted else mark)
    assert words & {"--taint", "--publish"} == {flag}
    assert (status == 0, "uncordon" in words) == (lifted, lifted)


def test_a_cluster_without_the_gate_gets_no_marks(tmp_path):
    status, words = accept(tmp_path, "nvidia.com/gpu", "nvidia.com/gpu")
    assert (status, words & {"--taint", "--publish", "uncordon"}) == (0, {"uncordon"})


@pytest.mark.parametrize("option", ["--tolerate=1", "--dry-run"])
def test_no_option_accepts_a_node_without_proof(tmp_path, option):
    assert accept(tmp_path, "", "", option) == (2, set())

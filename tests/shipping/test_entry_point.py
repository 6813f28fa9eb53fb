"""The static entry point, in front of a script that shows what Python would be given."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import elf, parts

SOURCE = Path(__file__).parents[2] / "packaging/entry.c"
SHOW = "import json, os, sys; print(json.dumps([sys.argv, dict(os.environ), sys.flags.isolated]))"


@pytest.fixture
def bundle(tmp_path):
    root = tmp_path / "a bundle"
    for folder in ("bin", "libexec", "python/bin"):
        (root / folder).mkdir(parents=True)
    shutil.copy(elf.compiled(SOURCE.read_text(), "-static", portable=False), root / "bin/gpuvalidate")
    (root / "bin/nvidia-validator").symlink_to("gpuvalidate")
    (root / "python/bin/python3").symlink_to(Path(sys.executable).resolve())
    for name in ("gpuvalidate", "nvidia-validator"):
        (root / "libexec" / name).write_text(SHOW)
    return root


def start(*command, cwd=None, **env):
    return json.loads(subprocess.run(command, env=env, cwd=cwd, capture_output=True, check=True).stdout)


def test_arguments_reach_an_isolated_python_unchanged(bundle):
    argv, _, isolated = start(bundle / "bin/gpuvalidate", "-k", "a b", "", "é")
    assert argv == [f"{bundle}/libexec/gpuvalidate", "-k", "a b", "", "é"]
    assert isolated


@pytest.mark.parametrize(("link", "command"), [("nvidia-validator", "nvidia-validator"), ("check", "gpuvalidate")])
def test_the_name_picks_the_command_through_a_link_on_the_path(bundle, tmp_path, link, command):
    (tmp_path / link).symlink_to(bundle / "bin/gpuvalidate")
    assert start(link, PATH=str(tmp_path))[0] == [f"{bundle}/libexec/{command}"]


def test_a_relative_path_works(bundle):
    assert start("./gpuvalidate", cwd=bundle / "bin")[0] == [f"{bundle}/libexec/gpuvalidate"]


def test_loader_variables_and_pythons_are_set_aside(bundle):
    given = {"LD_PRELOAD": "/a.so", "LD_AUDIT": "", "PYTHONHOME": "/nowhere", "OLD_LD_X": "kept"}
    saved = {"GPUVALIDATE_SAVED_LD_PRELOAD": "stale", "GPUVALIDATE_SAVED_LD_LIBRARY_PATH": "/outer"}
    _, env, _ = start(bundle / "bin/gpuvalidate", **given, **saved)
    assert {name: value for name, value in env.items() if "LD_" in name} == {
        "GPUVALIDATE_SAVED_LD_PRELOAD": "/a.so",
        "GPUVALIDATE_SAVED_LD_AUDIT": "",
        "GPUVALIDATE_SAVED_LD_LIBRARY_PATH": "/outer",
        "OLD_LD_X": "kept",
    }
    assert "PYTHONHOME" not in env
    assert (env["GPUVALIDATE_SAVED_PYTHONHOME"], env["GPUVALIDATE_SAVED_"]) == ("/nowhere", "1")


def test_it_survives_a_library_path_that_kills_python(bundle):
    path = str(parts.old_glibc() / "lib64")
    assert subprocess.run([sys.executable, "-V"], env={"LD_LIBRARY_PATH": path}, capture_output=True).returncode
    assert start(bundle / "bin/gpuvalidate", LD_LIBRARY_PATH=path)[1]["GPUVALIDATE_SAVED_LD_LIBRARY_PATH"] == path


@pytest.mark.parametrize("python", [None, "#!/no/such/loader\n"])
def test_a_python_that_cannot_start_is_undecided(bundle, python):
    file = bundle / "python/bin/python3"
    file.unlink()
    if python:
        file.write_text(python)
        file.chmod(0o755)
    done = subprocess.run([bundle / "bin/gpuvalidate"], capture_output=True, text=True)
    assert done.returncode == 3
    assert f"cannot run {file}" in done.stderr
    assert ("no glibc loader" in done.stderr) == bool(python)

"""The model of Python's path, held to real interpreters; and a GPU's capability by its name."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuvalidate.node.access.facts import Facts, Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.apps.gpu_code import kernels_in
from gpuvalidate.node.apps.interpreters import environment_at
from gpuvalidate.node.kernel.capabilities import capability_of
from gpuvalidate.node.linking.symbols import symbols_of
from tests.support import elf, parts
from tests.support.apps import calling, kernels

PATH = (
    "import json, os, sys; print(json.dumps([os.path.realpath(each) for each in sys.path[1:] if os.path.isdir(each)]))"
)


def assert_agrees(python, variables):
    real = json.loads(subprocess.check_output([python, "-c", PATH], env=variables))
    ours = environment_at(Root("/", Facts()), str(python), variables)
    standard = [folder for folder in real if folder.endswith((ours.release, "lib-dynload"))]
    assert ours.folders == [folder for folder in dict.fromkeys(real) if folder not in standard]
    assert ours.folders


@pytest.mark.parametrize("system", [[], ["--system-site-packages"]])
@pytest.mark.parametrize("base", ["ours", "the system's"])
def test_a_venv_has_the_path_that_its_python_has(tmp_path, base, system):
    python = sys.executable if base == "ours" else "/usr/bin/python3"
    if subprocess.run([parts.program(python), "-m", "venv", "--without-pip", *system, tmp_path / "venv"]).returncode:
        pytest.skip(f"{python} has no venv")
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    for folder in (
        tmp_path / "first",
        tmp_path / "src",
        site / "inner",
        tmp_path / ".local" / site.relative_to(tmp_path / "venv"),
    ):
        folder.mkdir(parents=True)
    (site / "more.pth").write_text(f"# a comment\r\nimport os\r\n{tmp_path}/src\r\ninner\r\n/no/such\r\n")
    assert_agrees(tmp_path / "venv/bin/python", {"PYTHONPATH": f"{tmp_path}/first", "HOME": str(tmp_path)})


def test_so_has_the_systems_python(tmp_path):
    assert_agrees(parts.program("/usr/bin/python3"), {"HOME": str(tmp_path)})


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 1 << 15), st.binary(min_size=1, max_size=8)), min_size=1, max_size=20))
def test_any_damage_to_a_library_gives_an_answer_or_a_reason(tmp_path_factory, damages):
    data = bytearray(elf.library("libx.so", kernels(80, (80, 8, 4)) + calling("elsewhere")).read_bytes())
    for offset, garbage in damages:
        for start in (offset % 1500, -9 - offset % 1800):  # the tables lie at both ends
            data[start : start + len(garbage)] = garbage
    file = tmp_path_factory.getbasetemp() / "damaged.so"
    file.write_bytes(data)
    for read in (kernels_in, lambda root, path: 5381 in symbols_of(root, path).offered):
        try:
            read(Root("/", Facts()), str(file))
        except Unreadable as reason:
            assert str(reason).startswith(f"{file} is ")


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("Tesla V100-SXM2-16GB", (7, 0)),
        ("Tesla P100-PCIE-16GB", (6, 0)),
        ("Tesla P4", (6, 1)),
        ("Quadro RTX 5000", (7, 5)),
        ("NVIDIA RTX 5000 Ada Generation", (8, 9)),
        ("NVIDIA RTX A5000", (8, 6)),
        ("NVIDIA RTX A1000", (8, 6)),
        ("NVIDIA A10G", (8, 6)),
        ("NVIDIA A100 80GB PCIe", (8, 0)),
        ("NVIDIA L40S", (8, 9)),
        ("NVIDIA GH200 480GB", (9, 0)),
        ("NVIDIA GB200", (10, 0)),
        ("NVIDIA B300 SXM6 AC", (10, 3)),
        ("NVIDIA GeForce RTX 5090 D", (12, 0)),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0)),
        ("NVIDIA Graphics Device", None),
        ("NVIDIA GeForce ...", None),
        ("NVIDIA A10...", None),
    ],
)
def test_a_name_tells_the_capability(name, capability):
    assert capability_of(name) == capability

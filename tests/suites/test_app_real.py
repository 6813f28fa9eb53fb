"""The app validator on real wheels, held to cuobjdump, the real loader and a real `import torch`."""

import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.apps import trial_program
from gpuvalidate.node.apps.gpu_code import kernels_in
from tests.support import apps, elf, load_parts
from tests.support.app_parts import packages_of, part
from tests.support.apps import NCCL, Venv
from tests.support.captures import capture, replay
from tests.support.node import A100, V100

pytestmark = pytest.mark.e2e
NEW = "580.95.05"


@pytest.fixture
def torch():
    return part("torch-2.14")


@pytest.fixture
def copy_of_torch(torch):
    """Its files are hard links, so replace one and never write into it."""
    copy = torch.with_name(f"torch-copy-{os.getpid()}")
    shutil.copytree(torch, copy, symlinks=True, copy_function=os.link)
    yield copy
    shutil.rmtree(copy)


def run(venv, program, **variables):
    return subprocess.run([venv / "bin/python", "-B", "-c", program], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("model", "version", "codes"),
    [(A100, "550.90.12", ["app.driver-too-old"]), (V100, NEW, ["app.no-kernel"]), (A100, NEW, [])],
)
def test_pytorch_against_a_capture(node, tmp_path, torch, model, version, codes):
    outcome = replay(capture(node.healthy(model=model, version=version), tmp_path / "node.json.gz"), "--python", torch)
    assert (outcome.status, outcome.codes, outcome.warning_codes) == (len(codes), codes, []), outcome
    assert all("torch==2.14.1+cu126" in cause["fix"] for cause in outcome.causes)
    assert set(outcome.report["inventory"]["applications"][str(torch)]) == {"torch", "torchvision", "bitsandbytes"}


@pytest.mark.parametrize(
    "library",
    [
        "torch/lib/libtorch_cuda.so",
        "torchvision/_C_stable.so",
        "bitsandbytes/libbitsandbytes_cuda118.so",
        "nvidia/cudnn/lib/libcudnn_ops.so.9",
    ],
)
def test_the_gpu_code_is_what_cuobjdump_shows(torch, library):
    path = packages_of(torch) / library
    cuobjdump = next(packages_of(part("cuobjdump")).glob("nvidia/*/bin/cuobjdump"))
    listing = subprocess.check_output([cuobjdump, path], text=True)
    theirs = Counter()
    for kind, arch, major, minor in re.findall(
        r"Fatbin (elf|ptx) code:\n=+\narch = (\w+)\ncode version = .(\d+),(\d+)", listing
    ):
        theirs[arch if kind == "elf" else f"PTX {major}.{minor} for {arch}"] += 1
    ours = Counter()
    for kind in kernels_in(Root("/", Facts()), str(path)):
        ours.update(dict.fromkeys(map(str, kind.forms), kind.files))
    assert ours == theirs
    assert ours


def test_the_nccl_for_cuda_12_breaks_it_as_we_say(node, validate, copy_of_torch):
    site = packages_of(copy_of_torch)
    (site / NCCL).unlink()
    shutil.copy(load_parts.nccl(), site / NCCL)
    (site / "nvidia_nccl_cu12-2.21.5.dist-info").mkdir()
    (site / "nvidia_nccl_cu12-2.21.5.dist-info/RECORD").write_text(f"{NCCL},,{(site / NCCL).stat().st_size}\n")
    assert "undefined symbol: nccl" in run(copy_of_torch, "import torch").stderr
    outcome = validate(node.healthy(model=A100, version=NEW, gpus=1), "--python", copy_of_torch)
    assert outcome.codes == ["app.files-overwritten"], outcome
    assert outcome.causes[0]["explains"] == ["app.compute"]
    assert re.search("uninstall -y nvidia-nccl-cu12 .* nvidia-nccl-cu13==", outcome.causes[0]["fix"])


@pytest.mark.parametrize("hidden", ["libnvJitLink.so.13", "libcublasLt.so.13", "libgomp.so.1", "libstdc++.so.6"])
def test_a_library_on_the_path_breaks_it_only_where_the_real_import_breaks(node, validate, torch, tmp_path, hidden):
    shutil.copy(elf.library(hidden, "int nothing;"), tmp_path / hidden)
    real = run(torch, "import torch", LD_LIBRARY_PATH=str(tmp_path))
    outcome = validate(node.healthy(), "--only=app.libraries", "--python", torch, "--library-path", tmp_path)
    assert outcome.status == real.returncode == (hidden == "libstdc++.so.6"), (outcome, real.stderr)


@pytest.mark.parametrize("old", [True, False])
def test_cusparse_with_an_older_nvjitlink(node, validate, old):
    venv = part("cusparse-12.4")
    site, path = packages_of(venv), str(packages_of(part("nvjitlink-12.1") if old else venv) / "nvidia/nvjitlink/lib")
    real = run(
        venv, f"import ctypes; ctypes.CDLL('{site}/nvidia/cusparse/lib/libcusparse.so.12')", LD_LIBRARY_PATH=path
    )
    ours = Venv.real(node.root.with_name("venv")).torch()
    ours.tree.remove(ours.path("nvidia/cusparse"), ours.path("nvidia/nvjitlink"))
    ours.tree.link(ours.path("nvidia/cusparse"), str(site / "nvidia/cusparse"))
    outcome = validate(node.healthy(), "--only=app.libraries", "--python", ours.local, "--library-path", path)
    assert outcome.status == real.returncode == old, (outcome, real.stderr)
    assert bool(re.search("__nvJitLink[A-Za-z]+_12_4", outcome.text)) == ("_12_4" in real.stderr) == old


@pytest.mark.parametrize(("version", "codes"), [("535.104.05", []), ("545.29.06", ["app.ptx-too-new"])])
def test_the_real_compat_library_tells_its_branches(node, validate, version, codes):
    image = apps.image(node.healthy(model=A100, version=version))
    Venv.within(image).torch("12.9", apps.kernels((75, 8, 8)))
    real = next(part("cuda-compat").rglob("libcuda.so.*.*"))
    image.copy(real, f"/usr/local/cuda/compat/{real.name}")
    assert validate(node, "--only=app", "--container-root", image.root).codes == codes


def test_the_trial_is_right_by_pytorch_on_the_cpu(torch):
    program = Path(trial_program.__file__).read_text().replace("__main__", "elsewhere")
    done = run(torch, f"{program}\nprint(repr(compute(Torch('cpu'))))")
    assert (done.stdout.splitlines()[-1], "a convolution" in done.stdout) == ("''", True), done.stderr


def test_pytorch_on_a_driver_that_is_only_a_stand_in_is_quoted(node, validate, torch):
    outcome = validate(node.healthy(model=A100, version=NEW, gpus=1), "--python", torch)
    assert outcome.codes == ["app.framework-failed"], outcome
    assert re.search("fails in the start of CUDA: .*Error", outcome.causes[0]["summary"])

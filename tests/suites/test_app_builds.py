"""An application's packages against the GPUs and the driver."""

import json

import pytest

from gpuvalidate.node.apps.model import GpuCode
from gpuvalidate.node.system import surroundings
from gpuvalidate.suites.app.fit import runs_on
from gpuvalidate.suites.app.fixtures import Hardware
from gpuvalidate.suites.app.image import is_met
from tests.support import apps
from tests.support.apps import BUILDS, CUDA_12, Venv, container, gpu_code, kernels
from tests.support.captures import capture, replay
from tests.support.node import A100, B200, H100, RTX5090, T4, V100
from tests.support.twins import twins

NEW = "580.95.05"
NAMED = ["--python", "/opt/venv", "-m", "not workload"]
REQUIRE = "cuda>=13.0 brand=tesla,driver>=535,driver<536 brand=nvidia,driver>=570,driver<571"


def judged(validate, node, *more):
    return validate(node, "--only", "app", *NAMED, *more)


@twins("app.no-kernel", clues=["torch 2.5.1", "RTX 5090", "sm_90, and no PTX", "sm_120"], fix="CUDA 12.8 or later")
def test_an_old_build_on_a_new_gpu(node, broken):
    node.healthy(model=RTX5090 if broken else H100, version=NEW)
    Venv.within(node).torch()
    return NAMED


@twins("app.no-kernel", clues=["V100", "sm_70"], fix=r"torch==2\.14\.1\+cu126")
def test_a_new_build_on_an_old_gpu(node, broken):
    node.healthy(model=V100 if broken else T4, version=NEW)
    Venv.within(node).torch("13.0", version="2.14.1", builds=BUILDS)
    return NAMED


@twins("app.driver-too-old", clues=["CUDA 13.0", "550.90.12 supports CUDA 12.4"], fix=r"\+cu126.*branch 580")
def test_a_build_for_a_newer_major_version(node, broken):
    node.healthy(model=A100)
    Venv.within(node).torch("13.0" if broken else "12.9", builds=BUILDS)
    return NAMED


def test_a_gpu_that_no_driver_would_help_is_one_cause(node, validate):
    Venv.within(node.healthy(model=V100)).torch("13.0").extension("vision", {"_C.so": kernels(90)})
    outcome = judged(validate, node)
    assert (outcome.codes, outcome.warning_codes) == (["app.no-kernel"], [])
    assert "CUDA 12 " in outcome.causes[0]["fix"]
    assert "driver" not in outcome.causes[0]["fix"]


def test_a_few_special_kernels_do_not_serve_a_gpu(node, validate):
    code = gpu_code(*[container(80)] * 20, container(80, "90a"))
    Venv.within(node.healthy(model=H100)).torch(code=code)
    assert judged(validate, node).codes == ["app.no-kernel"]


@twins("app.ptx-too-new", clues=["PTX 8.7 for sm_80", "up to 8.4"], fix="branch 570")
def test_only_ptx_that_the_driver_cannot_compile(node, broken):
    node.healthy(model=H100)
    Venv.within(node).torch("12.8", kernels(80, (80, 8, 7 if broken else 4)))
    return NAMED


@twins("app.ptx-too-new", clues=["vllm 1.0", "_fa2"], fix="TORCH_CUDA_ARCH_LIST=9.0", warning=True)
def test_one_library_of_an_extension_has_only_such_ptx(node, broken):
    libraries = {"_C.so": kernels(80, 90), "_mla.so": kernels("100f"), "_fa2.so": kernels(80, (80, 8, 7))}
    Venv.within(node.healthy(model=H100 if broken else A100)).torch().extension("vllm", libraries)
    return NAMED


@twins("app.no-kernel", clues=["flash-attn"], warning=True)
def test_an_extension_without_kernels_only_warns(node, broken):
    venv = Venv.within(node.healthy(model=T4 if broken else A100)).torch()
    venv.extension("flash_attn", {"cuda.so": kernels(80, 90), "glue.so": ""})
    return NAMED


@twins("app.no-kernel", clues=["cuDNN of jax"], fix="cuDNN that supports sm_70", warning=True)
def test_a_cudnn_that_has_dropped_the_gpu(node, broken):
    Venv.within(node.healthy(model=V100)).jax().cudnn((75, 80) if broken else CUDA_12)
    return NAMED


@pytest.mark.parametrize(
    ("install", "fix"),
    [(lambda venv: venv.jax(13), "'jax[cuda12]==0.6.0'"), (lambda venv: venv.cupy(13), "cupy-cuda12x in place of")],
)
def test_each_framework_gets_its_own_name_for_the_build(node, validate, install, fix):
    install(Venv.within(node.healthy()))
    (cause,) = judged(validate, node).causes
    assert (cause["code"], fix in cause["fix"]) == ("app.driver-too-old", True), cause


def test_a_conda_environment_gets_conda_names(node, validate):
    venv = Venv.within(node.healthy()).torch("13.0", builds=BUILDS)
    node.write(venv.path("torch-2.5.1.dist-info/INSTALLER"), "conda")
    assert "'pytorch=*=cuda*' 'cuda-version=12.*'" in judged(validate, node).causes[0]["fix"]


def test_the_build_is_for_the_cuda_that_another_framework_has(node, validate):
    Venv.within(node.healthy(version=NEW)).jax().cpu_torch(BUILDS)
    assert "+cu126" in judged(validate, node).warnings[0]["fix"]


def test_this_machines_own_compat_library_does_not_help_a_venv(node, tmp_path, monkeypatch):
    venv = Venv.real(tmp_path / "venv").torch("13.0")
    apps.compat(venv.tree, folder="/compat")
    monkeypatch.setattr("gpuvalidate.node.apps.compat.FOLDER", str(venv.local / "compat"))
    file = capture(node.healthy(model=A100), tmp_path / "node.json.gz")
    for in_a_container, codes in ((False, ["app.driver-too-old"]), (True, [])):
        monkeypatch.setattr(surroundings, "inside_a_container", lambda _, answer=in_a_container: answer)
        outcome = replay(file, "--python", venv.local)
        assert (outcome.codes, "with cuda-compat 580" in outcome.text) == (codes, in_a_container), outcome


def test_two_frameworks_are_two_causes(node, validate):
    Venv.within(node.healthy()).torch("13.0").cupy(13)
    assert [cause["subject"] for cause in judged(validate, node).causes] == [
        "torch in /opt/venv",
        "cupy-cuda13x in /opt/venv",
    ]


@twins("app.cpu-only", clues=[r"torch 2.5.1\+cpu", "CPU only"], fix=r"\+cu126")
def test_a_cpu_build_that_python_names(node, broken):
    venv = Venv.within(node.healthy())
    venv.cpu_torch(BUILDS) if broken else venv.torch()
    return NAMED


@twins("app.cpu-only", warning=True)
def test_a_cpu_build_in_a_container_only_warns(node, broken):
    inner = node.healthy().container()
    Venv.within(inner).cpu_torch() if broken else Venv.within(inner).torch()
    return ["--container-root", inner.root]


def test_a_cpu_build_beside_a_gpu_framework_only_warns(node, validate):
    Venv.within(node.healthy()).jax().cpu_torch()
    outcome = judged(validate, node)
    assert (outcome.status, outcome.warning_codes) == (0, ["app.cpu-only"])


def test_a_cpu_build_does_not_hide_another_frameworks_extension(node, validate):
    venv = Venv.within(node.healthy(model=T4)).torch().extension("flash_attn", {"cuda.so": kernels(80, 90)})
    venv.wheel("jaxlib", "0.6.0", {"jaxlib/version.py": ""}).wheel("jax", "0.6.0", {})
    outcome = judged(validate, node)
    assert (outcome.status, sorted(outcome.warning_codes)) == (0, ["app.cpu-only", "app.no-kernel"]), outcome


@twins("app.cpu-only", clues=["tensorflow", "libcudart.so.12"], fix=r"tensorflow\[and-cuda\]==2.20.0")
def test_tensorflow_without_cudas_libraries(node, broken):
    venv = Venv.within(node.healthy()).tensorflow()
    if not broken:
        venv.cuda_wheels()
    return NAMED


@pytest.mark.parametrize(
    ("form", "gpu", "cuda", "runs"),
    [
        (GpuCode(80), 89, (12,), True),
        (GpuCode(86), 80, (12,), False),
        (GpuCode(90), 100, (12,), False),
        (GpuCode(100), 103, (12,), True),
        (GpuCode(100), 120, (12,), False),
        (GpuCode(100, "a"), 103, (13,), False),
        (GpuCode(100, "f"), 103, (13,), True),
        (GpuCode(80), 87, (13, 0), False),
        (GpuCode(80), 87, (13, 2), True),
        (GpuCode(87), 89, (13, 2), False),
        (GpuCode(60), 62, (13, 2), False),
        (GpuCode(100), 101, (12, 8), False),
        (GpuCode(101), 110, (12, 8), True),
        (GpuCode(80, "", (8, 4)), 120, (12,), True),
        (GpuCode(90, "", (8, 4)), 80, (12,), False),
        (GpuCode(90, "a", (8, 4)), 100, (12,), False),
        (GpuCode(100, "f", (8, 8)), 120, (12,), False),
    ],
)
def test_which_code_runs_on_which_gpu(form, gpu, cuda, runs):
    assert runs_on(form, gpu, cuda) is runs


@pytest.mark.parametrize(
    ("model", "branches", "remark"),
    [(A100, (535, 550), ""), (A100, (535, 570), "only with the branches 535, 570"), (RTX5090, (550,), "data-center")],
)
def test_an_image_may_bring_a_forward_compatible_library(node, validate, model, branches, remark):
    image = apps.image(node.healthy(model=model))
    Venv.within(image).torch("13.0")
    apps.compat(image, branches=branches)
    outcome = validate(node, "--only", "app", "--container-root", image.root)
    assert outcome.codes == (["app.driver-too-old"] if remark else []), outcome
    assert remark in outcome.text


@pytest.mark.parametrize(("path", "codes"), [("/usr/local/cuda/compat", []), ("", ["app.driver-too-old"])])
def test_in_a_container_that_runs_the_loader_must_take_it(node, validate, path, codes):
    inner = node.healthy(model=A100).container()
    Venv.within(inner).torch("13.0")
    apps.compat(inner)
    outcome = validate(node, *apps.process_in(node, inner, LD_LIBRARY_PATH=path, shm="8g"))
    assert (outcome.codes, outcome.warning_codes) == (codes, []), outcome


def test_in_a_prepared_root_that_may_still_happen(node, validate):
    inner = node.healthy(model=A100).container()
    Venv.within(inner).torch("13.0")
    apps.compat(inner)
    outcome = validate(node, "--container-root", inner.root)
    assert (outcome.codes, outcome.warning_codes) == ([], ["app.driver-too-old"]), outcome


@twins("app.compat-wins", clues=["older than driver 580"], fix="out of the image's LD_LIBRARY_PATH")
def test_an_image_forces_an_old_compat_library(node, broken):
    image = apps.image(node.healthy(model=A100, version=NEW))
    Venv.within(image).torch()
    apps.compat(image, "575.57.08", "12.9")
    image.write("/etc/environment", f"LD_LIBRARY_PATH=/usr/local/cuda/{'compat' if broken else 'lib64'}\n")
    return ["--python", image / "/opt/venv"]


@twins("app.requirement-unmet", clues=["cuda>=13.0", "legacy"], fix="base for CUDA 12.4.*branch 580")
def test_an_image_that_the_toolkit_will_refuse(node, broken):
    image = apps.image(node.healthy(version="550.90.12" if broken else "570.124.06"), "rootfs")
    bundle = {"root": {"path": "rootfs"}, "process": {"env": [f"NVIDIA_REQUIRE_CUDA={REQUIRE}", "TOKEN=hunter2"]}}
    image.root.with_name("config.json").write_text(json.dumps(bundle))
    return ["--container-root", image.root]


@pytest.mark.parametrize(
    ("more", "warnings"), [({}, ["app.requirement-unmet"]), ({"NVIDIA_DISABLE_REQUIRE": "true"}, [])]
)
def test_a_container_that_runs_on_its_own_cuda_only_warns(node, validate, more, warnings):
    inner = node.healthy().container()
    Venv.within(inner).torch()
    outcome = validate(node, *apps.process_in(node, inner, NVIDIA_REQUIRE_CUDA=REQUIRE, shm="8g", **more))
    assert (outcome.status, outcome.warning_codes) == (0, warnings), outcome


@pytest.mark.parametrize(
    ("requirement", "model", "met"),
    [
        (REQUIRE, "NVIDIA A100", True),
        (REQUIRE, "NVIDIA GeForce RTX 4090", False),
        ("cuda>=12.2.0", "NVIDIA A100", True),
        ("cuda>12.2", "NVIDIA A100", False),
        ("cuda>=12.0,arch>=9.0", "NVIDIA A100", False),
        ("driver=535.104.05", "NVIDIA A100", True),
        ("colour=red", "NVIDIA A100", True),
    ],
)
def test_a_requirement_is_read_as_the_toolkit_reads_it(requirement, model, met):
    assert is_met(requirement, Hardware({model: 80}, "535.104.05", (12, 2))) is met


def test_an_image_is_judged_against_a_capture_with_its_own_libraries(node, tmp_path):
    image = apps.image(node.healthy(model=B200, version=NEW))
    Venv.within(image).torch()
    file = capture(node, tmp_path / "node.json.gz")
    for path in (image.root, image / "/opt/venv", image / "/opt/venv/bin/python"):
        outcome = replay(file, "--python", path)
        assert [cause["subject"] for cause in outcome.causes] == [f"torch in {image.root}/opt/venv"], outcome

"""An application's libraries, as its Python would load them."""

import os
import struct
import subprocess

import pytest

from gpuvalidate.node.system import surroundings
from tests.support import apps, elf
from tests.support.apps import NCCL, OLD_NCCL, Venv, calling, container, gpu_code, kernels
from tests.support.captures import capture, replay
from tests.support.twins import twins

NAMED = ["--python", "/opt/venv", "-m", "not workload"]
PRELOADS = 'open("/proc/self/maps"); preload("libnvJitLink.so.*[0-9]")'
TORCH = "torch/lib/libtorch_cuda.so"


def judged(validate, node, *more):
    return validate(node, "--only", "app", *NAMED, *more)


def other_nccl(venv, source=OLD_NCCL):
    venv.wheel("nvidia-nccl-cu11", "2.21.5", {NCCL: elf.library("libnccl.so.2", source)})


@twins(
    "app.files-overwritten",
    clues=["ncclCommResume", "size of that of nvidia-nccl-cu11==2.21.5", "asks for nvidia-nccl-cu12==2.29.7"],
    fix="pip uninstall -y nvidia-nccl-cu11 && pip install --force-reinstall --no-deps nvidia-nccl-cu12==2.29.7",
)
def test_two_wheels_share_one_file(node, broken):
    venv = Venv.within(node.healthy()).torch()
    if broken:
        other_nccl(venv)
    return NAMED


@twins("app.files-overwritten", clues=["libnccl.so.2"], warning=True)
def test_they_only_warn_while_it_loads_and_not_if_the_copies_are_the_same(node, broken):
    other_nccl(Venv.within(node.healthy()).torch(), apps.NEW_NCCL + "int more;" * broken)
    return NAMED


@twins("app.library-unloadable", clues=["libnccl.so.2 is missing"], fix="fresh install of nvidia-nccl-cu12==2.29.7")
def test_uninstalling_one_of_them_took_the_file(node, broken):
    venv = Venv.within(node.healthy()).torch()
    if broken:
        node.remove(venv.path(NCCL))
    return NAMED


@twins("app.library-unloadable", clues=["ncclCommResume", "belongs to nvidia-nccl-cu12==2.21.5"], fix="==2.29.7")
def test_a_wheel_was_downgraded(node, broken):
    venv = Venv.within(node.healthy()).torch()
    node.remove(venv.path("nvidia_nccl*"))
    venv.nvidia("nccl", "libnccl.so.2", OLD_NCCL if broken else apps.NEW_NCCL, "2.21.5")
    return NAMED


@twins("app.library-unloadable", clues=["libcublas.so.12 is missing"], fix="nvidia-cublas-cu12==1.0 nvidia-cudnn")
def test_it_was_installed_without_its_wheels(node, broken):
    venv = Venv.within(node.healthy()).jax()
    if broken:
        node.remove(*map(venv.path, ["nvidia_cublas*", "nvidia/cublas", "nvidia_cudnn*", "nvidia/cudnn"]))
    return NAMED


@twins("app.library-unloadable", clues=["__nvJitLinkComplete_12_4"], fix="Remove /cuda/lib64 from LD_LIBRARY_PATH")
def test_a_toolkit_on_the_path_wins_unless_the_framework_preloads(node, broken):
    Venv.within(node.healthy()).torch(start_up="" if broken else PRELOADS)
    node.library("/cuda/lib64/libnvJitLink.so.12", "libnvJitLink.so.12", "int __nvJitLinkComplete_12_3;")
    return [*NAMED, "--library-path", "/cuda/lib64"]


@pytest.mark.parametrize("symbol", ["__nvJitLinkComplete_12_3", "__nvJitLinkComplete_12_4", "__nvJitLinkComplete_12_5"])
@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_the_real_loader_agrees(node, validate, tmp_path, symbol, style):
    venv = Venv.real(tmp_path / "venv").torch()
    flags = ("-shared", "-fPIC", "-Wl,-soname,libnvJitLink.so.12", f"-Wl,--hash-style={style}")
    venv.tree.copy(elf.compiled(f"int {symbol}(void) {{ return 0; }}", *flags), "/other/libnvJitLink.so.12")
    path = str(venv.local / "other")
    load = [venv.local / "bin/python", "-c", f"import ctypes; ctypes.CDLL('{venv.tree / venv.path(TORCH)}')"]
    real = subprocess.run(load, env={"LD_LIBRARY_PATH": path}, capture_output=True)
    outcome = validate(node.healthy(), "--only=app.libraries", "--python", venv.local, "--library-path", path)
    assert (outcome.status, real.returncode) == (int(not symbol.endswith("4")),) * 2, outcome


@twins("app.library-unloadable", clues=["cuDNN of torch", "another release"], fix="LD_LIBRARY_PATH", warning=True)
def test_cudnn_gets_parts_of_another_release(node, broken):
    Venv.within(node.healthy()).torch()
    node.library("/cuda/lib64/libcudnn_graph.so.9", "libcudnn_graph.so.9", "char room[9000] = {1};")
    return [*NAMED, "--library-path", "/cuda/lib64" if broken else "/cuda/lib"]


@twins("app.library-unloadable", clues=["flash-attn", "old_function"], fix="for torch 2.5.1", warning=True)
def test_an_extension_for_another_torch_only_warns(node, broken):
    source = kernels(75) + calling("old_function" if broken else "torch_function", "PyModule_Create2", "cuInit")
    Venv.within(node.healthy()).torch().extension("flash_attn", {"cuda.so": source})
    return NAMED


@twins("app.library-unloadable", clues=["bitsandbytes", "libcudart.so.13"], warning=True)
def test_one_of_an_extensions_alternatives_is_enough(node, broken):
    venv = Venv.within(node.healthy()).torch()
    majors = (11, 13) if broken else (11, 12, 13)
    files = {f"bnb/lib{each}.so": elf.library("", kernels(75), needed=(f"libcudart.so.{each}",)) for each in majors}
    files["bnb/libvideo.so"] = elf.library("", needed=("libcudart.so.12", "libavcodec.so.60"))
    venv.wheel("bitsandbytes", "0.5", files)
    return NAMED


@twins("app.packages-disagree", clues=["jaxlib==0.6.0", "jax-cuda12-pjrt==0.5.0"], fix="cuda12", warning=True)
def test_jaxs_plugin_is_of_another_version(node, broken):
    Venv.within(node.healthy()).jax(plugin="0.5.0" if broken else "0.6.0")
    return NAMED


@twins("app.packages-disagree", clues=["torchvision", "CUDA 11.8"], fix="torchvision for torch", warning=True)
def test_torchvision_is_for_another_cuda(node, broken):
    version = "0.20+cu118" if broken else "0.20+cu121"
    Venv.within(node.healthy()).torch().extension("torchvision", {"_C.so": kernels(75)}, version)
    return NAMED


def test_a_search_path_of_any_length_is_read_whole(node, validate):
    venv = Venv.within(node.healthy()).torch()
    node.remove(venv.path("nvidia_cusparse*"))
    node.library("/far/libnvJitLink.so.12", "libnvJitLink.so.12", "int far_away(void) { return 0; }")
    runpath = ":".join([*(f"/nowhere/{number}" for number in range(900)), "/far"])
    venv.nvidia("cusparse", "libcusparse.so.12", calling("far_away"), needed=("libnvJitLink.so.12",), runpath=runpath)
    assert judged(validate, node).status == 0


@pytest.mark.parametrize(("in_a_container", "status"), [(False, 3), (True, 1)])
def test_this_machines_system_libraries_count_only_in_an_image(node, tmp_path, monkeypatch, in_a_container, status):
    monkeypatch.setattr(surroundings, "inside_a_container", lambda _: in_a_container)
    venv = Venv.real(tmp_path / "venv").torch()
    venv.nvidia("cuda-runtime", "libcudart.so.12", needed=("libonly-on-the-nodes.so.1",))
    outcome = replay(capture(node.healthy(), tmp_path / "node.json.gz"), "--python", venv.local)
    assert (outcome.status, "libonly-on-the-nodes" in outcome.text) == (status, True), outcome


@pytest.mark.parametrize(("install", "fails"), [(Venv.jax, True), (Venv.torch, False)])
@pytest.mark.parametrize("version", ["9.0.5", "9.2"])
def test_a_cudnn_older_than_the_framework_asks_for(node, validate, install, fails, version):
    venv = install(Venv.within(node.healthy()))
    node.remove(venv.path("nvidia_cudnn*"))
    venv.cudnn(version=version)
    outcome = judged(validate, node)
    found = outcome.causes + outcome.warnings
    if version == "9.2":
        assert (outcome.status, found) == (0, [])
    else:
        assert (outcome.status, [each["fix"].split()[-1] for each in found]) == (fails, ["nvidia-cudnn-cu12==9.1"])


@twins("app.interpreter-missing", clues=["/opt/venv/bin/python -> /usr/bin/python3.12"])
def test_the_venvs_python_was_upgraded_away(node, broken):
    Venv.within(node.healthy()).torch()
    if broken:
        node.remove("/usr/bin/python3.12")
    return NAMED


def test_an_extension_names_the_torch_that_it_asks_for(node, validate):
    venv = Venv.within(node.healthy()).torch()
    venv.extension("vllm", {"_C.so": kernels(75) + calling("new_function")}, requires=["torch==2.14.0"])
    assert "with torch==2.14.0, which vllm asks for" in judged(validate, node).warnings[0]["fix"]


def test_an_extension_that_cannot_be_read_is_named_and_decides_nothing(node, validate):
    Venv.within(node.healthy()).torch().extension("odd", {"_C.so": gpu_code(b"garbage!" * 8)})
    outcome = judged(validate, node)
    assert (outcome.status, "odd not judged" in outcome.text) == (0, True), outcome
    assert outcome.check("app.build")["subjects"] == ["torch in /opt/venv"]


@pytest.mark.parametrize("size", [0, 40, 3000])
def test_a_library_that_is_cut_short_is_the_cause(node, validate, size):
    venv = Venv.within(node.healthy()).torch()
    os.truncate(node / venv.path(TORCH), size)
    outcome = judged(validate, node)
    assert outcome.codes == ["app.library-unloadable"], outcome
    assert "libtorch_cuda.so is damaged" in outcome.causes[0]["summary"]


@pytest.mark.parametrize(
    "code",
    [
        b"garbage!" * 8,
        container(75)[:-8],
        struct.pack("<IHHQ", 0xBA55ED50, 1, 0, 0) * 2,
        struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 64) + bytes(64),
        struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 1 << 63),
    ],
    ids=["magic", "short", "no header", "empty entry", "endless"],
)
def test_gpu_code_that_cannot_be_read_is_undecided(node, validate, code):
    Venv.within(node.healthy()).torch(code=gpu_code(code))
    outcome = judged(validate, node)
    assert (outcome.status, "unknown format, at byte" in outcome.text) == (3, True), outcome


def test_a_huge_section_is_refused_at_the_limit(node, validate, monkeypatch):
    monkeypatch.setattr("gpuvalidate.node.apps.gpu_code.MOST_HEADERS", 1000)
    file = node / Venv.within(node.healthy()).torch().path(TORCH)
    data = bytearray(file.read_bytes())
    code = container(*apps.CUDA_12)
    place = struct.pack("<QQ", data.index(code), len(code))
    file.write_bytes(data.replace(place, struct.pack("<QQ", 1 << 20, 1 << 36)))
    os.truncate(file, 1 << 37)
    outcome = judged(validate, node)
    assert (outcome.status, "past the limit of 1,000 pieces" in outcome.text) == (3, True), outcome


def test_a_damaged_extension_warns_but_a_linkers_script_does_not(node, validate):
    venv = Venv.within(node.healthy()).torch().extension("fast", {"_C.so": kernels(75)})
    venv.wheel("tools", "1", {"tools/libfake.so": "INPUT(-lreal)"}, ["torch"])
    assert judged(validate, node).warning_codes == []
    os.truncate(node / venv.path("fast/_C.so"), 100)
    assert judged(validate, node).warning_codes == ["app.library-unloadable"]

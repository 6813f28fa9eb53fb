"""Which application is judged, and how its process was started."""

import json
import re

import pytest

from tests.support import apps, elf
from tests.support.apps import Venv, process_in
from tests.support.captures import capture, content, findings, replay
from tests.support.inside import inside
from tests.support.network import adapter
from tests.support.twins import twins

POD = {"KUBERNETES_SERVICE_HOST": "10.0.0.1"}


def environments(outcome):
    return list(outcome.report["inventory"].get("applications", {}))


def test_a_plain_run_says_that_it_judged_none_and_looks_nowhere(node, validate):
    Venv.within(node.healthy()).torch("13.0")
    outcome = validate(node, "--log-level", "debug")
    assert (outcome.status, environments(outcome)) == (0, []), outcome
    assert "skip  app            no application was judged" in outcome.text
    assert "/opt/venv" not in outcome.log


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_an_activated_environment_is_judged_and_not_run(node, validate, monkeypatch, variable):
    Venv.within(node.healthy()).torch("13.0")
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.setenv(variable, "/opt/venv")
    outcome = validate(node)
    assert (outcome.codes, outcome.check("app.compute")["status"]) == (["app.driver-too-old"], "skipped"), outcome


def test_our_own_container_has_the_python_on_its_path(node, validate, monkeypatch):
    arguments = inside(node)
    Venv.within(node).torch("13.0")
    Venv.within(node, "/srv/env").torch()
    monkeypatch.setenv("PATH", "/srv/env/bin:/opt/venv/bin")
    outcome = validate(node, *arguments)
    assert (outcome.status, environments(outcome)) == (0, ["/srv/env"]), outcome


def test_the_bundle_hands_over_the_callers_pythonpath(node, validate, monkeypatch):
    arguments = inside(node)
    Venv.within(node)
    monkeypatch.setenv("GPUVALIDATE_SAVED_PYTHONPATH", Venv(node, "/srv").torch("13.0").site)
    monkeypatch.setenv("GPUVALIDATE_SAVED_", "1")
    monkeypatch.setenv("PATH", "/opt/venv/bin")
    assert validate(node, *arguments).codes == ["app.driver-too-old"]


@pytest.mark.parametrize(
    ("command", "variables", "mapped"),
    [
        ("/srv/env/bin/python", {}, ""),
        ("srv/env/bin/python", {}, ""),
        ("python", {"PATH": "/srv/env/bin"}, ""),
        ("sh", {"PATH": "/srv/env/bin"}, ""),
        ("VLLM::Worker", {}, "7f00-7f01 r-xp 0 08:01 9 /srv/env/lib/python3.12/site-packages/torch/lib/libc10.so\n"),
    ],
)
def test_a_process_has_its_own_python(node, validate, command, variables, mapped):
    inner = node.healthy().container()
    Venv.within(inner).torch("13.0")
    Venv.within(inner, "/srv/env").torch()
    arguments = process_in(node, inner, command, **variables)
    node.write("/proc/5200/maps", mapped)
    assert environments(validate(node, *arguments)) == ["/proc/5200/root/srv/env"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("/etc/environment", 'PATH="/srv/env/bin:/usr/bin"\r\n'),
        ("/.singularity.d/env/10-docker2singularity.sh", 'export PATH="${PATH:-"/srv/env/bin:/usr/bin"}"\n'),
    ],
)
def test_an_image_may_tell_its_path(node, validate, file, text):
    image = apps.image(node.healthy())
    Venv.within(image).torch("13.0")
    Venv.within(image, "/srv/env").torch()
    image.write(file, text)
    assert environments(validate(node, "--container-root", image.root)) == [f"{image.root}/srv/env"]


def test_python_is_looked_for_in_a_container_first(node, validate):
    inner = node.healthy().container()
    Venv.within(node, "/srv/env").torch("13.0")
    Venv.within(inner, "/srv/env").torch()
    node.root.with_name("link").symlink_to(inner / "/srv/env")
    for path in ("/srv/env", inner / "/srv/env/bin/python", node.root.with_name("link")):
        outcome = validate(node, "--container-root", inner.root, "--python", path)
        assert (outcome.status, environments(outcome)) == (0, [f"{inner.root}/srv/env"]), outcome
        assert outcome.check("app.compute")["status"] == "skipped"


def test_python_is_judged_in_each_container_that_has_it(node, validate):
    roots = [node.healthy().container(name) for name in "abc"]
    Venv.within(roots[0]).torch()
    Venv.within(roots[1]).torch("13.0")
    outcome = validate(node, "--python", "/opt/venv", *(f"--container-root={each.root}" for each in roots))
    assert (outcome.codes, len(environments(outcome))) == (["app.driver-too-old"], 2), outcome


def test_an_image_may_have_installed_into_roots_home(node, validate):
    image = apps.image(node.healthy())
    image.program("/usr/bin/python3.12")
    image.link("/usr/bin/python3", "python3.12")
    Venv(image, "/root/.local").torch("13.0")
    assert validate(node, "--container-root", image.root).codes == ["app.driver-too-old"]


def test_a_jail_whose_python_is_a_wrapper_still_passes(node, validate):
    jail = node.healthy().container()
    jail.write("/usr/bin/python3", "#!/bin/sh\n", 0o755)
    outcome = validate(node, "--container-root", jail.root)
    assert (outcome.status, outcome.check("app.build")["unchecked"]) == (0, True), outcome


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/no/such", 2, "--python: /no/such does not exist"),
        ("pithon", 2, "no program on PATH"),
        ("/etc/os-release", 3, "neither a Python interpreter nor"),
        ("/opt/shim/python", 3, "is a script"),
        ("/opt/venv", 3, "no Python package for the GPU was found in /opt/venv"),
    ],
)
def test_a_python_that_gives_nothing_to_judge_does_not_pass(node, validate, path, status, words):
    Venv.within(node.healthy()).wheel("requests", "2.0", {"requests/__init__.py": ""})
    node.write("/opt/shim/python", "#!/bin/sh\n", 0o755)
    outcome = validate(node, "--python", path)
    assert (outcome.status, words in outcome.text + outcome.log) == (status, True), outcome


def test_a_capture_holds_only_the_gpus_packages_and_replays_without_the_files(node, validate, tmp_path):
    inner = node.healthy().container()
    Venv.within(inner).torch("13.0").wheel("secret-project", "1.0", {"secret/_x.so": elf.library("")})
    arguments = [*process_in(node, inner, TOKEN="hunter2", KUBERNETES_SERVICE_HOST="hunter2"), "--python", "/opt/venv"]
    file = capture(node, tmp_path / "node.json.gz", *arguments)
    text = json.dumps(content(file))
    assert ("torch" in text, "secret" in text, "hunter2" in text) == (True, False, False)
    inner.remove("/opt")
    assert findings(replay(file).report) == findings(content(file)["report"])


def test_an_anonymous_capture_does_not_name_the_environments_owner(node, tmp_path):
    Venv.within(node.healthy(), "/home/jane/venv").torch("13.0")
    file = capture(node, tmp_path / "node.json.gz", "--anonymize", "--python", "/home/jane/venv", "-m", "not workload")
    assert ("jane" in json.dumps(content(file)), replay(file).codes) == (False, ["app.driver-too-old"])


@pytest.mark.parametrize(
    ("variables", "reason", "fix"),
    [
        ({}, "asked for none", "--gpus all"),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, "without --gpus or the nvidia runtime", "--gpus all"),
        ({"APPTAINER_CONTAINER": "/a.sif", "SLURM_JOB_ID": "7"}, "Apptainer", "--nv"),
        ({"SLURM_JOB_ID": "7"}, "job's container", "--gres"),
        (POD, "pod asked for none", "nvidia.com/gpu limit"),
        (POD | {"NVIDIA_VISIBLE_DEVICES": "all"}, "no GPU limit", "limit.*runtimeClassName"),
        (POD | {"NVIDIA_VISIBLE_DEVICES": "0"}, "allotted one", "^Set runtimeClassName"),
    ],
)
def test_a_container_without_a_gpu_is_told_why(node, validate, variables, reason, fix):
    arguments = process_in(node.healthy(), apps.image(node), "sh", **variables)
    for selection in ([], ["--only", "app"], ["--skip", "app"]):
        outcome = validate(node, *arguments, *selection)
        assert (outcome.codes, outcome.warning_codes) == (["app.no-gpu"], []), outcome
        assert reason in outcome.causes[0]["summary"]
        assert re.search(fix, outcome.causes[0]["fix"])


@twins("app.no-gpu", clues=["Process 5200", "nvidia0"])
def test_a_container_with_the_libraries_and_no_device(node, broken):
    inner = node.healthy().container()
    if broken:
        inner.remove("/dev/nvidia0", "/dev/nvidia1")
    return process_in(node, inner, "sh")


@twins("network.small-shm", clues=["64 MiB"], fix="--shm-size", warning=True)
def test_nccl_on_several_gpus_needs_shared_memory_before_it_is_loaded(node, broken):
    inner = node.healthy().container(gpus=2 if broken else 1)
    Venv.within(inner).torch()
    return process_in(node, inner)


@pytest.mark.parametrize(
    ("variables", "warns"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1"}, False),
        ({"CUDA_VISIBLE_DEVICES": "1", "LOCAL_WORLD_SIZE": "2"}, True),
        ({"NCCL_SHM_DISABLE": "1"}, False),
    ],
)
def test_a_process_that_uses_no_shared_memory_needs_none(node, validate, variables, warns):
    inner = node.healthy().container()
    Venv.within(inner).torch()
    assert validate(node, *process_in(node, inner, **variables)).warning_codes == ["network.small-shm"] * warns


@twins("app.variable-unreachable", clues=["NCCL_SOCKET_IFNAME=ib0,bond", "lo, eth0"], fix="pod's spec")
def test_an_interface_of_the_host_is_named_in_a_container(node, broken):
    wanted = "ib0,bond" if broken else "ib0,eth"
    return process_in(node.healthy(), node.container(), "sh", NCCL_SOCKET_IFNAME=wanted)


@pytest.mark.parametrize(
    ("variables", "warns"),
    [
        ({"NCCL_SOCKET_IFNAME": "=eth"}, True),
        ({"NCCL_SOCKET_IFNAME": "^lo,eth"}, True),
        ({"NCCL_SOCKET_IFNAME": "^=lo,eth"}, False),
        ({"GLOO_SOCKET_IFNAME": "eth"}, True),
        ({"GLOO_SOCKET_IFNAME": "eth0"}, False),
        ({"NCCL_IB_HCA": "mlx5_7:1"}, True),
        ({"NCCL_IB_HCA": "=mlx5_0:1"}, False),
        ({"NCCL_IB_HCA": "mlx5_7", "NCCL_IB_DISABLE": "1"}, False),
        ({"CUDA_HOME": "/usr/local/cuda"}, True),
        ({"CUDA_HOME": "/usr"}, False),
        ({"LD_PRELOAD": "libtcmalloc.so.4"}, True),
        ({"LD_PRELOAD": "libm.so.6"}, False),
    ],
)
def test_with_one_gpu_a_variable_only_warns(node, validate, variables, warns):
    inner = node.healthy().container(gpus=1)
    adapter(node, 0)
    inner.write("/dev/infiniband/uverbs0")
    outcome = validate(node, "--only", "app", *process_in(node, inner, "sh", **variables))
    assert (outcome.status, outcome.warning_codes) == (0, ["app.variable-unreachable"] * warns), outcome


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("fault", ["stale", "stub"])
def test_no_fix_removes_a_file_in_a_container(node, validate, running, fault):
    inner = node.healthy().container()
    if fault == "stale":
        inner.nvml("535.104.05")
    else:
        inner.cuda_stub("/opt/cuda")
        inner.copy(inner / "/opt/cuda/libcuda.so", f"{inner.libs}/libcuda.so.1")
    arguments = process_in(node, inner, "sh") if running else ["--container-root", inner.root]
    (cause,) = validate(node, *arguments).causes
    assert ("out of the image" in cause["fix"], "rm " in cause["fix"]) == (True, False), cause


def test_a_process_is_fixed_in_its_image(node, validate):
    inner = node.healthy().container(libdir="/usr/local/nvidia/lib64")
    (cause,) = validate(node, *process_in(node, inner, "sh")).causes
    assert ("image" in cause["fix"], "/proc/" in cause["fix"]) == (True, False), cause

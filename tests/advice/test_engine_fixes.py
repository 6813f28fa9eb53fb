"""A printed fix is carried out on the simulated node. The node then passes, and the real engine takes its config."""

import json
import re
import shlex
import subprocess

import pytest

from tests.support import real_engines
from tests.support.node import CONTAINERD_CONFIG, TOOLKIT_CONFIG
from tests.support.toolkits import (
    CRI,
    CRI_3,
    DAEMON_JSON,
    MICROK8S_CONFIG,
    RKE2_CONFIG,
    RUNTIME,
    V2,
    V3,
    cdi_only,
    nvidia,
    on_bundle,
    on_docker,
    on_microk8s,
    set_cli,
)

IMPORTS = 'imports = ["conf.d/*.toml"]\n'
MIRRORS = f'[{CRI}.registry]\nconfig_path = "/certs"\n'


@pytest.fixture
def printed_fix(node, validate):
    def only_fix():
        outcome = validate(node, "--only", "toolkit")
        (finding,) = outcome.causes + outcome.warnings
        return finding["fix"]

    return only_fix


@pytest.fixture
def assert_fixed(node, validate):
    def check(part=None, config=CONTAINERD_CONFIG, program=RUNTIME):
        outcome = validate(node, "--only", "toolkit")
        assert (outcome.status, outcome.warning_codes) == (0, []), outcome
        if part:
            assert real_engines.programs_of(real_engines.containerd_reads(part, node / config))["nvidia"] == program

    return check


def follow_words(node, fix):
    """Make the edits that a fix describes in words."""
    steps = 0
    for version, path in re.findall(r"Set version = (\d) in (/[\w./]*\w)", fix):
        node.write(path, re.sub(r"version = \d", f"version = {version}", node.read(path)))
        if moved := re.search(r"move the settings of (\S+) to (plugins\.\"\S+\")", fix):
            node.replace(path, moved[1], moved[2])
        steps += 1
    for path, old, new in re.findall(r"In (\S+), move (\S+) to (\S+\.containerd)", fix):
        node.replace(path, old, new)
        steps += 1
    for path in re.findall(r"Add version = 2 as the first line of (/[\w./]*\w)", fix):
        node.write(path, V2 + node.read(path))
        steps += 1
    for source, target in re.findall(r"Move the settings under \S+ from (\S+) into (/[\w./]*\w)", fix):
        node.append(target, node.read(source).removeprefix(V2))
        node.write(source, V2)
        steps += 1
    for kind, path in re.findall(r'Set runtime_type = "(\S+)" .* in ([^\s;]+)', fix):
        node.replace(path, "io.containerd.runc.v1", kind)
        steps += 1
    assert steps, fix


def run_on(node, command, *folders):
    """Run a fix's shell command, with these directories moved beneath the simulated node."""
    for folder in folders:
        command = command.replace(f" {folder}", f" {node / folder}")
    subprocess.run(["sh", "-c", command], check=True)
    for file in (path for folder in folders for path in (node / folder).rglob("*")):
        node.touch(f"/{file.relative_to(node.root)}")


@pytest.mark.parametrize(
    ("part", "main", "drop_in"),
    [
        pytest.param("containerd-1.7", V3 + nvidia(CRI_3), "", id="version 3 on 1.7"),
        pytest.param("containerd-1.7", V3 + nvidia(), "", id="version 3 with the old table"),
        pytest.param("containerd-1.7", V2 + nvidia(CRI_3), "", id="table of 2.x on 1.7"),
        pytest.param("containerd-1.7", nvidia(), "", id="no version line"),
        pytest.param("containerd-1.7", V2 + IMPORTS + nvidia(), V2 + MIRRORS, id="import replaces the table"),
        pytest.param("containerd-2", V3 + nvidia(), "", id="old table in version 3"),
        pytest.param("containerd-2", V2 + nvidia().replace("runc.v2", "runc.v1"), "", id="removed shim"),
    ],
)
def test_containerd_configs(node, printed_fix, assert_fixed, part, main, drop_in):
    node.healthy().containerd(version=real_engines.containerd_version(part))
    node.write(CONTAINERD_CONFIG, main)
    node.write("/etc/containerd/conf.d/other.toml", drop_in)
    follow_words(node, printed_fix())
    assert_fixed(part)


@pytest.mark.parametrize(("part", "version"), [("containerd-1.7", V2), ("containerd-2", V3)])
def test_k0s_gets_a_drop_in_of_its_own_version(node, printed_fix, assert_fixed, part, version):
    config = "/etc/k0s/containerd.toml"
    imports = 'imports = ["containerd.d/*.toml"]\n'
    plugin = CRI if version == V2 else CRI_3
    on_bundle(node.healthy(), config, version + imports, real_engines.containerd_version(part))
    run_on(node, printed_fix().partition("; then")[0], "/etc/k0s")
    drop_in = "/etc/k0s/containerd.d/nvidia.toml"
    assert node.read(drop_in).startswith(f"{version}[{plugin}.")
    if version == V2:  # this k0s merges its drop-ins with its own runtimes
        node.append(drop_in, f'[{CRI}.containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2"\n')
    assert_fixed(part, config)


def test_microk8s_gets_the_runtime_in_its_template_once(node, printed_fix, assert_fixed):
    node.healthy().without_toolkit()
    node._toolkit_files("1.18.0", "/opt/bin", node.system_libdir)
    node.ldconfig()
    on_microk8s(node)
    command = printed_fix().partition("; then")[0]
    for _ in range(2):
        run_on(node, command, "/var/snap")
    node.write(MICROK8S_CONFIG, node.read(MICROK8S_CONFIG.replace(".toml", "-template.toml")))
    assert_fixed("containerd-1.7", MICROK8S_CONFIG, "/opt/bin/nvidia-container-runtime")


def test_the_operator_is_never_pointed_at_a_rancher_template(node, printed_fix):
    on_bundle(node.under_operator(), RKE2_CONFIG, V2)
    fix = printed_fix()
    assert "CONTAINERD_SOCKET=/run/k3s/containerd/containerd.sock" in fix
    assert "CONTAINERD_CONFIG" not in fix
    assert ".tmpl" not in fix


def test_a_change_to_rancher_goes_into_a_full_copy(node, printed_fix):
    config = node.healthy().read(CONTAINERD_CONFIG).replace('runtime"\nSystemdCgroup = true', 'runtime"')
    on_bundle(node, RKE2_CONFIG, config)
    assert re.search(rf"a full copy of it.*{RKE2_CONFIG}\.tmpl", printed_fix())


def test_a_fix_for_containerd_1_keeps_runc(node, printed_fix):
    node.healthy().write(CONTAINERD_CONFIG, V2 + nvidia(CRI_3).replace('default_runtime_name = "nvidia"', ""))
    assert "Define the runtime runc there too" in printed_fix()


def test_an_import_that_would_replace_other_settings_is_not_advised(node, printed_fix):
    node.healthy().write(CONTAINERD_CONFIG, V2 + MIRRORS)
    node.write("/etc/containerd/conf.d/99-nvidia.toml", V2 + nvidia())
    assert printed_fix().startswith("Copy its nvidia runtime into /etc/containerd/config.toml")


@pytest.mark.parametrize("part", real_engines.DOCKERS)
def test_docker_takes_the_spelling_that_we_give(node, validate, assert_fixed, part):
    on_docker(node).replace(DAEMON_JSON, "default-runtime", "defaultRuntime")
    assert not real_engines.docker_accepts(part, node / DAEMON_JSON)
    (evidence,) = validate(node, "--only", "toolkit").warnings[0]["evidence"]
    node.replace(DAEMON_JSON, *re.findall(r'"(.*?)"', evidence))
    assert_fixed()
    assert real_engines.docker_accepts(part, node / DAEMON_JSON)


@pytest.mark.parametrize(
    "damage",
    [
        lambda node: set_cli(node, "no-cgroups = true"),
        lambda node: set_cli(node, 'root = "/run/nvidia/driver"'),
        lambda node: set_cli(node, 'path = "/opt/gone/nvidia-container-cli"'),
        lambda node: node.replace(TOOLKIT_CONFIG, "@/sbin/ldconfig", "@/opt/gone"),
        lambda node: node.replace(TOOLKIT_CONFIG, "auto", "csv"),
    ],
    ids=["no-cgroups", "root", "path", "ldconfig", "mode"],
)
def test_toolkit_settings(node, printed_fix, assert_fixed, damage):
    damage(node.healthy())
    words = shlex.split(printed_fix().partition("; then")[0])
    assert words[:4] == ["nvidia-ctk", "config", "--in-place", f"--config-file={TOOLKIT_CONFIG}"]
    for assignment in words[5::2]:
        key, value = assignment.partition(".")[2].split("=")
        line = f"{key} = {value if value == 'false' else json.dumps(value)}"
        node.write(TOOLKIT_CONFIG, re.sub(rf"(?m)^{key} = .*", line, node.read(TOOLKIT_CONFIG)))
    assert_fixed()


def test_one_command_removes_every_conflicting_spec(node, printed_fix, assert_fixed):
    cdi_only(node).set(mtime=node.mtime - 60)
    for name in ("old.json", "older $(false).json"):
        node.cdi(path=f"/etc/cdi/{name}")
    node.remove(*shlex.split(re.search(r"rm (.*) \(no drain\)", printed_fix())[1]))
    assert_fixed()


def test_a_stopped_daemon_is_started_before_the_spec_is_written_again(node, printed_fix, assert_fixed):
    spec, socket = cdi_only(node).cdi(), "/run/nvidia-persistenced/socket"
    spec["containerEdits"]["mounts"].append({"hostPath": socket, "containerPath": socket})
    node.write("/etc/cdi/nvidia.json", json.dumps(spec))
    assert printed_fix().startswith("systemctl enable --now nvidia-persistenced.")
    node.socket(socket)
    assert_fixed()

"""The engine models agree with the real containerd, Docker and Podman, on written and on generated configs."""

import json
import random
import re

import pytest

from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines import docker, podman
from gpuvalidate.node.engines.containerd import as_read_by
from gpuvalidate.node.engines.engine import Engine, setting
from gpuvalidate.node.system.machine import version_key
from tests.support import real_engines
from tests.support.real_engines import CONTAINERDS, DOCKERS
from tests.support.toolkits import CRI, CRI_3, RUNTIME, V2, V3, nvidia

MIRRORS = f'[{CRI}.registry]\nconfig_path = "/certs"\n'
GLOB = V2 + 'imports = ["HERE/d/*.toml"]\n'
IMPORTS = {
    "plain": {"main": V2 + nvidia()},
    "version 1": {"main": nvidia("plugins.cri")},
    "new table without a version": {"main": nvidia()},
    "old table in version 2": {"main": V2 + nvidia("plugins.cri")},
    "table of version 3": {"main": "version = 3\n" + nvidia('plugins."io.containerd.cri.v1.runtime"')},
    "version 3 drop-in": {"main": GLOB + nvidia(), "d/a": V3},
    "version 9": {"main": "version = 9\n" + nvidia(CRI_3)},
    "drop-in": {"main": GLOB, "d/a": V2 + nvidia()},
    "drop-in without a version": {"main": GLOB, "d/a": nvidia()},
    "drop-in raises the version": {"main": 'imports = ["d/a.toml"]\n', "d/a": V2 + nvidia()},
    "import replaces": {"main": GLOB + nvidia(), "d/a": MIRRORS},
    "empty table replaces": {"main": GLOB + nvidia(), "d/a": f"[{CRI}]\n"},
    "another plugin": {"main": GLOB + nvidia(), "d/a": '[plugins."io.containerd.gc.v1.scheduler"]\n'},
    "last name wins": {"main": GLOB, "d/a": MIRRORS, "d/b": nvidia()},
    "breadth first": {"main": GLOB, "d/a": 'imports = ["../c.toml"]\n', "d/b": nvidia(), "c": MIRRORS},
    "circle": {"main": GLOB + MIRRORS, "d/a": 'imports = ["../main.toml"]\n' + nvidia()},
    "relative pattern": {"main": V2 + 'imports = ["d/*.toml"]\n', "d/a": nvidia()},
    "missing import": {"main": V2 + 'imports = ["d/a.toml"]\n'},
    "table twice": {"main": V2 + nvidia() + nvidia()},
    "short disabled name": {"main": V2 + 'disabled_plugins = ["cri"]\n'},
    "quoted version": {"main": 'version = "2"\n'},
    "BOM and CRLF": {"main": "\ufeff" + (V2 + nvidia()).replace("\n", "\r\n")},
    "upper case": {"main": V2 + nvidia().replace("default_runtime_name", "DEFAULT_RUNTIME_NAME")},
    "mixed case": {"main": V2 + nvidia().replace("default_runtime_name", "Default_Runtime_Name")},
}


def assert_containerd_agrees(part, folder, files):
    (folder / "d").mkdir(parents=True)
    for name, text in files.items():
        (folder / f"{name}.toml").write_bytes(text.replace("HERE", str(folder)).encode())
    main = str(folder / "main.toml")
    release = version_key(real_engines.containerd_version(part))
    ours = as_read_by(Root("/", Facts()), Engine("containerd", main, ""), release)
    theirs = real_engines.containerd_reads(part, main)
    if release >= (2,) and "does not exist" in ours.rejected:
        # The daemon stops at a missing import, but this `config dump` prints what it has read so far.
        assert "nvidia" not in real_engines.programs_of(theirs)
        return
    assert bool(ours.rejected) == (theirs is None), files
    if theirs:
        assert ours.default == setting(theirs, "containerd/default_runtime_name", ""), files
        assert {name: entry.program for name, entry in ours.runtimes.items()} == real_engines.programs_of(theirs), files
        assert ours.cdi == (release >= (1, 7) and theirs["enable_cdi"]), files
        for name, entry in theirs["containerd"]["runtimes"].items():
            assert ours.runtimes[name].systemd_cgroup == setting(entry, "options/SystemdCgroup", False), files


@pytest.mark.parametrize("part", CONTAINERDS)
@pytest.mark.parametrize("name", IMPORTS)
def test_imports_agree_with_the_real_containerd(tmp_path, name, part):
    assert_containerd_agrees(part, tmp_path, IMPORTS[name])


def cri_table(dice, plugin):
    text = f"[{plugin}]\n" + dice.choice(["", "", "enable_cdi = true\n", "enable_cdi = false\n"])
    text += f"[{plugin}.containerd]\n" + dice.choice(["", 'default_runtime_name = "nvidia"\n'])
    for name in dice.sample(["runc", "nvidia", "other"], dice.randint(0, 2)):
        runtime = f"{plugin}.containerd.runtimes.{name}"
        text += f'[{runtime}]\nruntime_type = "io.containerd.runc.v2"\n[{runtime}.options]\n'
        text += dice.choice(["", 'BinaryName = ""\n', f'BinaryName = "{RUNTIME}"\n', f'BinaryName = "/opt/{name}"\n'])
        text += dice.choice(["", "SystemdCgroup = true\n", "SystemdCgroup = false\n"])
    return text


def containerd_file(dice, imports):
    text = dice.choice(["", "version = 1\n", V2, V2, V2, V3]) + f"imports = {json.dumps(imports)}\n"
    for plugin in dice.choice([[], ["plugins.cri"], [CRI], [CRI], [CRI], [CRI_3], [CRI_3], [CRI, CRI_3]]):
        text += cri_table(dice, plugin)
    return text


@pytest.mark.parametrize("part", CONTAINERDS)
def test_generated_configs_agree_with_the_real_containerd(tmp_path, part):
    for seed in range(60):
        dice = random.Random(seed)
        imports = dice.choice([[], ["HERE/d/*.toml"], ["d/*.toml"], ["d/b.toml", "d/a.toml"], ["d/a.toml"]])
        files = {
            "main": containerd_file(dice, imports),
            "d/a": containerd_file(dice, dice.choice([[], [], ["../c.toml"], ["../main.toml"]])),
            "d/b": containerd_file(dice, []),
            "c": containerd_file(dice, []),
        }
        assert_containerd_agrees(part, tmp_path / str(seed), files)


SOUND_DOCKER_SETTINGS = [
    {"runtimes": {"nvidia": {"path": RUNTIME, "args": []}}},
    {"runtimes": {"nvidia": {"path": RUNTIME, "runtimeArgs": ["--debug"]}}, "default-runtime": "nvidia"},
    {"default-runtime": "runc"},
    {"exec-opts": ["native.cgroupdriver=systemd"]},
    {"features": {"cdi": True}},
    {"cdi-spec-dirs": ["/etc/cdi"]},
]
WRONG_DOCKER_SETTINGS = [
    {"default_runtime": "runc"},
    {"Default-Runtime": "runc"},
    {"runtime": {"nvidia": {"path": RUNTIME}}},
    {"runtimes": ["nvidia"]},
    {"runtimes": {"nvidia": RUNTIME}},
    {"runtimes": {"nvidia": {"path": RUNTIME, "runtimeArgs": "--debug"}}},
    {"exec-opts": "native.cgroupdriver=systemd"},
    {"features": {"cdi": "true"}},
]
DOCKER_FLAGS = ["--add-runtime=other=/opt/other", "--default-runtime=runc", "--exec-opt=native.cgroupdriver=cgroupfs"]


@pytest.mark.parametrize("part", DOCKERS)
def test_generated_configs_agree_with_the_real_docker(tmp_path, part):
    verdicts = set()
    for seed, wrong in enumerate([*WRONG_DOCKER_SETTINGS, *[{}] * 16]):
        dice, config = random.Random(seed), {}
        for settings in [*dice.sample(SOUND_DOCKER_SETTINGS, dice.randint(0, 3)), wrong]:
            config |= settings
        flags = dice.sample(DOCKER_FLAGS, 0 if wrong else dice.randint(0, 2))
        (tmp_path / "daemon.json").write_text(json.dumps(config))
        accepted = real_engines.docker_accepts(part, tmp_path / "daemon.json", *flags)
        assert accepted == (not list(docker.refusals(config, flags))), (config, flags)
        verdicts.add(accepted)
    assert verdicts == {True, False}


def podman_file(dice):
    lines = [
        dice.choice(["", 'runtime = "nvidia"', 'runtime = "runc"', "runtime = 7"]),
        dice.choice(["", 'cgroup_manager = "cgroupfs"', 'cgroup_manager = "systemd"']),
        dice.choice(["", 'hooks_dir = ["/a"]', 'hooks_dir = ["/b"]', 'hooks_dir = ["/c", {append = true}]']),
    ]
    return "\n".join(["[engine]", *lines, ""])


def test_generated_configs_agree_with_the_real_podman(node, tmp_path):
    """Its --help shows the defaults that it took from a file and one that overrides it."""
    for folder in "abc":
        node.write(f"/{folder}/nvidia.json", json.dumps({"hook": {"path": f"/{folder}"}}))
    node.write(podman.CONFIG, '[engine]\nruntime = "crun"\ncgroup_manager = "systemd"\nhooks_dir = ["/a"]\n')
    drop_in = f"{podman.CONFIG}.d/9.conf"
    variables = {"CONTAINERS_CONF": node / podman.CONFIG, "CONTAINERS_CONF_OVERRIDE": node / drop_in}
    variables |= {"HOME": tmp_path, "XDG_RUNTIME_DIR": tmp_path}
    for seed in range(16):
        node.write(drop_in, podman_file(random.Random(seed)))
        ours = podman.podman_engine(Root(str(node.root), Facts()))
        real = real_engines.run("podman-5", "podman", "--help", env=variables)
        assert bool(ours.rejected) == bool(real.returncode), real.stderr
        if not ours.rejected:
            theirs = dict(re.findall(r"""--([\w-]+) .*\(default ["\[](.*)["\]]\)""", real.stdout))
            assert (ours.default, ours.systemd_cgroup) == (theirs["runtime"], theirs["cgroup-manager"] == "systemd")
            assert [hook.program for hook in ours.hooks] == theirs["hooks-dir"].split(",")

"""Where scontrol is taken from."""

import pytest

from gpuvalidate.gate.slurm.program import SlurmError, environment, find_scontrol
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root


@pytest.fixture
def machine(node, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "on-path"))
    return Root(str(node.healthy().root), Facts())


def install(directory):
    directory.mkdir(mode=0o755)
    (directory / "scontrol").touch(mode=0o755)
    return directory / "scontrol"


def start_slurmd(node, prefix, *arguments, **options):
    node.process(900, "slurmd", **options)
    node.link("/proc/900/exe", f"{prefix}/sbin/slurmd")
    node.write("/proc/900/cmdline", "\0".join(["slurmd", *arguments, ""]))


def test_it_is_taken_from_path_or_else_from_beside_slurmd(machine, node, tmp_path):
    beside = install(tmp_path / "bin")
    start_slurmd(node, tmp_path)
    assert find_scontrol(machine) == str(beside)
    on_path = install(tmp_path / "on-path")
    assert find_scontrol(machine) == str(on_path)


def test_a_users_process_named_slurmd_and_a_relative_path_do_not_count(machine, node, tmp_path, monkeypatch):
    monkeypatch.chdir(install(tmp_path / "bin").parent)
    monkeypatch.setenv("PATH", ":.")
    start_slurmd(node, tmp_path, uid=1000)
    with pytest.raises(SlurmError, match="neither on PATH nor beside"):
        find_scontrol(machine)


def test_an_installation_that_a_group_maintains_keeps_its_gate(machine, node, tmp_path):
    beside = install(tmp_path / "bin")
    beside.parent.chmod(0o2775)
    start_slurmd(node, tmp_path)
    assert find_scontrol(machine) == str(beside)


def test_it_gets_the_config_that_slurmd_was_given(machine, node, monkeypatch):
    monkeypatch.delenv("SLURM_CONF", raising=False)
    start_slurmd(node, "/usr", "-f", "/site/slurm.conf")
    assert environment(machine)["SLURM_CONF"] == "/site/slurm.conf"
    monkeypatch.setenv("SLURM_CONF", "/other.conf")
    assert environment(machine)["SLURM_CONF"] == "/other.conf"

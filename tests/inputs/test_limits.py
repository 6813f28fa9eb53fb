"""Each stated limit, under a cap on memory and time."""

import gzip
import json
import os
import resource

import pytest

from gpuvalidate import Root, Unreadable
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.programs import run
from gpuvalidate.node.kernel.log import kernel_messages
from gpuvalidate.node.linking.ldcache import configured_folders
from tests.support import elf
from tests.support.command import run_installed
from tests.support.node import CONTAINERD_CONFIG, MULTIARCH

XID = "NVRM: Xid (PCI:0000:1a:00): 31"


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def alias_bomb():
    return "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("path", "content", "said"),
    [
        ("/proc/modules", None, "larger than 4 MiB"),
        ("/proc/sys/kernel/osrelease", None, "larger than 1 MiB"),
        ("/etc/ld.so.cache", None, "larger than 32 MiB"),
        (f"{MULTIARCH}/libc.so.6", None, "larger than 64 MiB"),
        ("/usr/lib/modules/6.1.0-28-amd64/modules.dep", None, "larger than 32 MiB"),
        ("/dev/kmsg", None, "more than 64 MiB"),
        (CONTAINERD_CONFIG, None, "larger than 4 MiB"),
        (CONTAINERD_CONFIG, "a = " + "[" * 100_000, "not valid TOML"),
        (CONTAINERD_CONFIG, "a." * 100_000 + "a = 1", "a key has over 32 parts"),
        ("/etc/cdi/nvidia.yaml", alias_bomb(), "too many values"),
        ("/etc/cdi/nvidia.json", "[" * 1_000_000, "toolkit.cdi-spec-invalid"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_past_its_limit_is_refused_under_a_cap(node, validate, path, content, said):
    node.healthy()
    os.truncate(node / path, 10 << 30) if content is None else node.write(path, content)
    outcome = validate(node, installed=True, preexec_fn=capped)
    assert said in outcome.text, outcome


@pytest.mark.parametrize("path", ["/a" * 500_000, "/" + "a" * 1_000_000], ids=["deep", "one-name"])
@pytest.mark.parametrize("where", ["cdi", "import", "ld.so.conf"])
def test_a_huge_path_in_a_file_of_the_node_is_absent(node, validate, where, path):
    node.healthy()
    if where == "cdi":
        edits = {"mounts": [{"hostPath": path, "containerPath": "/x"}], "deviceNodes": [{"path": "/dev/nvidia0"}]}
        spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": "0", "containerEdits": edits}]}
        node.write("/etc/cdi/nvidia.json", json.dumps(spec))
    elif where == "import":
        node.replace(CONTAINERD_CONFIG, "version = 2\n", f'version = 2\nimports = ["{path}/*.toml"]\n')
    else:
        node.append("/etc/ld.so.conf", f"{path}\ninclude {path}/*.conf\n")
    outcome = validate(node, "--only", "toolkit,driver", installed=True, preexec_fn=capped)
    assert (outcome.status, outcome.report["problems"]) == (0, [])
    assert bool(outcome.warnings) == (where == "cdi")


def test_too_many_links_are_refused_under_a_cap(node, validate):
    node.healthy().link("/proc/modules", "hop0")
    for hop in range(50):
        node.link(f"/proc/hop{hop}", f"hop{hop + 1}")
    outcome = validate(node, installed=True, preexec_fn=capped)
    assert outcome.status == 3
    assert "Too many levels" in outcome.text


@pytest.mark.parametrize("command", ["--config", "--replay", "merge", "diff /dev/zero"])
@pytest.mark.parametrize("input_", ["endless", "gzip bomb"])
def test_an_input_past_its_limit_is_refused_under_a_cap(tmp_path, command, input_):
    (bomb := tmp_path / "bomb.json.gz").write_bytes(gzip.compress(b" " * (1 << 20)) * 2000)
    outcome = run_installed(*command.split(), "/dev/zero" if input_ == "endless" else bomb, preexec_fn=capped)
    assert outcome.status == 2, outcome
    assert outcome.log.count("\n") == 1


def test_too_many_imports_are_refused_under_a_cap(node, validate):
    node.healthy().replace(CONTAINERD_CONFIG, "version = 2\n", 'version = 2\nimports = ["/etc/containerd/d/*.toml"]\n')
    for number in range(501):
        node.write(f"/etc/containerd/d/{number}.toml", "version = 2\n")
    outcome = validate(node, "--only", "toolkit", installed=True, preexec_fn=capped)
    assert (outcome.status, "more than 500" in outcome.text) == (3, True), outcome


def test_what_is_only_cut_off_still_passes_under_a_cap(node, validate):
    node.healthy().append("/dev/kmsg", "".join(f"6,{n},{n},-;{XID}, note {n}\n" for n in range(50_000)))
    for number in range(600):
        node.write(f"/etc/ld.so.conf.d/{number}.conf", f"include /etc/ld.so.conf.d/*.conf\n/opt/{number}\n")
    assert validate(node, installed=True, preexec_fn=capped).status == 0

    root = Root(str(node.root), Facts())
    messages = [message.text for message in kernel_messages(root) if XID in message.text]
    assert messages == [f"{XID}, note 0", f"{XID}, note 49999"]
    assert len(configured_folders(root)) == 499


def test_a_program_that_never_stops_talking_is_cut_off(node):
    node.system()
    node.copy(elf.compiled('#include <stdio.h>\nint main(void) { for (;;) puts("y"); }'), "/usr/bin/yes")
    assert len(run(Root(str(node.root), Facts(), time_limit=20), ["/usr/bin/yes"]).text) == 64 << 10


def test_a_folder_with_too_many_names_is_unreadable(node, monkeypatch):
    monkeypatch.setattr(os, "listdir", lambda _: list(map(str, range(200_001))))
    with pytest.raises(Unreadable, match="more than 200000"):
        Root(str(node.root), Facts()).names("/")

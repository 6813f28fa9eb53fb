"""The door to a node's files."""

import contextlib
import os
import time
from pathlib import Path

import pytest

from gpuvalidate import Root, Unreadable
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.programs import GoPanic, ProgramBroken, ProgramFailed, banner, run


@pytest.fixture
def root(node):
    return Root(str(node.root), Facts(), time_limit=1)


@pytest.mark.parametrize("target", ["/etc/passwd", "../../../../../../../../etc/passwd", "/../etc/./passwd"])
def test_links_stay_inside_the_root(node, root, target):
    node.link("/a/link", target)
    assert root.read("/a/link") is None
    node.write("/etc/passwd", "ours")
    assert root.read("/a/link") == b"ours"


def test_a_folder_beneath_is_a_root_of_its_own(node, root):
    node.write("/lib/x", "host")
    node.write("/run/driver/lib/x", "driver")
    node.link("/run/driver/link", "/lib/x")
    inner = root.beneath("/run/driver")
    assert (inner.value("/link"), inner.show("/link")) == ("driver", "/run/driver/link")


def test_a_path_can_be_mounted_apart(node, tmp_path):
    (tmp_path / "195:0").symlink_to("/dev/nvidia0")
    node.write("/dev/nvidia0", "gpu")
    root = Root(str(node.root), Facts(), mounts={"/dev/char": str(tmp_path)})
    assert root.value("/dev/char/195:0") == "gpu"


def test_what_is_no_small_file_is_unreadable_rather_than_absent(node, root):
    node.mkdir("/folder")
    node.link("/loop", "loop")
    node.write("/huge", size=10 << 30)
    os.mkfifo(node / "/fifo")
    for path, said in {"/folder": "directory", "/loop": "links", "/huge": "larger", "/fifo": "special"}.items():
        with pytest.raises(Unreadable, match=said):
            root.read(path)


def test_programs_run_with_the_nodes_own_libc(node, root):
    node.set(centos7=True).system()
    node.program("/usr/bin/old", "version 1")
    node.program("/usr/bin/new", portable=False)
    assert banner(root, "/usr/bin/old").strip() == "version 1"
    with pytest.raises(Unreadable):
        banner(root, "/usr/bin/new")


def test_a_program_that_hangs_gives_no_answer(node, root):
    node.system()
    node.program("/usr/bin/x", status="hang")
    with pytest.raises(Unreadable, match="no answer in 1 s"):
        banner(root, "/usr/bin/x")


@pytest.mark.parametrize(
    ("behaviour", "kind", "said"),
    [
        ({"mode": 0o777}, Unreadable, "another user can change it"),
        ({"banner": ""}, Unreadable, "prints nothing"),
        ({"status": 1}, ProgramFailed, "ended with exit status 1"),
        ({"status": 2}, GoPanic, "ended with exit status 2"),
        ({"status": "crash"}, ProgramBroken, "crashed: killed by SIG"),
    ],
)
def test_a_program_without_an_answer_says_why_also_in_a_replay(node, behaviour, kind, said):
    node.system()
    node.program("/usr/bin/x", **behaviour)
    live = Root(str(node.root), Facts())
    with pytest.raises(Unreadable, match=said) as first:
        banner(live, "/usr/bin/x")
    with pytest.raises(Unreadable, match=said) as replayed:
        banner(Root("/nowhere", Facts(live.facts.recorded())), "/usr/bin/x")
    assert first.type is replayed.type is kind


@pytest.mark.parametrize(("content", "said"), [("", "is an empty file"), ("<html>Not found</html>", "not a program")])
def test_a_file_that_is_no_program_is_broken(tmp_path, content, said):
    (tmp_path / "x").write_text(content)
    (tmp_path / "x").chmod(0o755)
    with pytest.raises(ProgramBroken, match=said):
        banner(Root("/", Facts()), str(tmp_path / "x"))


def test_a_program_that_hangs_is_gone_after_its_deadline(tmp_path):
    with pytest.raises(Unreadable, match="no answer"):
        run(Root("/", Facts(), time_limit=2), ["/bin/sh", "-c", f"echo $$ > {tmp_path}/pid; exec sleep 60"])
    status = Path("/proc", (tmp_path / "pid").read_text().strip(), "status")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for _ in range(50):
            if "zombie" in status.read_text():
                return
            time.sleep(0.1)
        pytest.fail("it still runs")


def test_nothing_runs_in_an_untrusted_root(node):
    node.system()
    with pytest.raises(Unreadable):
        banner(Root(str(node.root), Facts(), trusted=False), "/usr/bin/sh")


def test_a_fingerprint_follows_a_pattern_and_the_content_of_sysfs(tmp_path):
    state = tmp_path / "sys/class/infiniband/mlx5_0/state"
    state.parent.mkdir(parents=True)

    def fingerprint_with(text):
        state.write_text(text)
        os.utime(state, (0, 0))  # in sysfs, neither the time nor the size tells of a change
        return Root(str(tmp_path), Facts()).fingerprint("/sys/class/infiniband/*/state")

    assert fingerprint_with("1: DOWN") == fingerprint_with("1: DOWN") != fingerprint_with("2: INIT")

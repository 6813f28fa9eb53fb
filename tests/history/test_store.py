"""The history file under kills, full disks, other runs and damage."""

import fcntl
import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from gpuvalidate.history import store
from gpuvalidate.history.past import Past, Remember
from gpuvalidate.history.stored import FILE_NAME, SIZE_LIMIT, parse
from tests.support.command import validate


def save(directory, key, value=1, now=100, boot="a", **more):
    return store.save(str(directory), Past(boot, 0, now), [Remember(key=key, value=value, **more)])


def held(directory):
    return {key: entry.value for key, entry in parse((directory / FILE_NAME).read_bytes()).entries.items()}


def in_a_child(work):
    if pid := os.fork():
        return pid
    status = 1
    try:
        work()
        status = 0
    finally:
        os._exit(status)


def test_runs_at_once_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "LOCK_SECONDS", 120)
    children = [in_a_child(lambda n=n: [save(tmp_path, f"{n} {i}") for i in range(10)]) for n in range(4)]
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4
    assert len(held(tmp_path)) == 40


def test_a_run_that_began_earlier_does_not_undo_a_later_one(tmp_path):
    save(tmp_path, "key", "later", now=200)
    save(tmp_path, "key", "earlier", now=100)
    assert held(tmp_path) == {"key": "later"}


def test_a_kill_at_any_moment_leaves_a_whole_file_and_a_free_lock(tmp_path):
    def keep_saving():
        for _ in range(10_000):
            save(tmp_path, "big", "x" * 500_000)

    save(tmp_path, "first")
    for delay in range(20):
        pid = in_a_child(keep_saving)
        time.sleep(delay / 1000)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        assert "first" in held(tmp_path)
    assert save(tmp_path, "last") == []
    assert sorted(os.listdir(tmp_path)) == [FILE_NAME, store.LOCK]


def test_a_write_that_fails_halfway_keeps_the_old_file(tmp_path):
    def save_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        assert "was not updated" in save(tmp_path, "big", "x" * 10_000)[0]

    save(tmp_path, "first")
    assert os.waitpid(in_a_child(save_with_little_room), 0)[1] == 0
    assert (held(tmp_path), sorted(os.listdir(tmp_path))) == ({"first": 1}, [FILE_NAME, store.LOCK])


@pytest.mark.e2e
def test_a_full_disk(tmp_path):
    program = f"""
import contextlib, pathlib
from tests.history.test_store import held, save
disk = pathlib.Path({str(tmp_path)!r})
save(disk, "first")
with contextlib.suppress(OSError):
    (disk / "filler").write_bytes(bytes(1 << 20))
print(save(disk, "second"), held(disk))
"""
    script = 'mount -t tmpfs -o size=64k full "$1" && exec "$2" -c "$3"'
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("no mount namespace can be made here")
    command = ["unshare", "-rm", "sh", "-c", script, "sh", tmp_path, sys.executable, program]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "No space left on device'] {'first': 1}" in printed


def test_a_lock_that_is_never_freed_only_gives_a_notice(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "LOCK_SECONDS", 0.05)
    with open(tmp_path / store.LOCK, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another run" in save(tmp_path, "key")[0]


DAMAGES = [b"", b"\0" * 99, b"[]", b'{"format": 1, "entries": 3}', b'{"format": 1, "boot": "\xff"}', b"[" * 100_000]


@pytest.mark.parametrize("content", [*DAMAGES, b" " * SIZE_LIMIT + b'{"format": 1}'], ids=range(7))
def test_a_damaged_file_is_set_aside(tmp_path, content):
    (tmp_path / FILE_NAME).write_bytes(content)
    assert "set aside" in save(tmp_path, "key")[0]
    assert ((tmp_path / store.SET_ASIDE).read_bytes(), held(tmp_path)) == (content, {"key": 1})


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("absent", path)])
def test_something_else_in_the_files_place_is_set_aside(tmp_path, make):
    make(tmp_path / FILE_NAME)
    assert "not a file" in save(tmp_path, "key")[0]
    assert held(tmp_path) == {"key": 1}


def test_a_later_releases_file_is_left_alone(tmp_path):
    (tmp_path / FILE_NAME).write_text('{"format": 2, "entries": []}')
    assert "format 2" in save(tmp_path, "key")[0]
    assert '"format": 2' in (tmp_path / FILE_NAME).read_text()


def test_the_size_is_bounded_and_old_values_expire(tmp_path):
    save(tmp_path, "gpus", seconds=1e9)
    save(tmp_path, "brief", seconds=10)
    many = [Remember(key=f"{n}", value="x" * 1000) for n in range(2000)]
    store.save(str(tmp_path), Past("a", 0, 200), many)
    assert (tmp_path / FILE_NAME).stat().st_size <= SIZE_LIMIT
    assert ("gpus" in held(tmp_path), "brief" in held(tmp_path)) == (True, False)


@pytest.mark.parametrize("jump", [-20 * 365 * 86400, 20 * 365 * 86400])
def test_a_jump_of_the_date_changes_nothing(node, tmp_path, monkeypatch, jump):
    arguments = "--state-dir", tmp_path, "--only", "health.pcie-errors"
    validate(node.healthy(), *arguments)
    node.nvml(pcie_replays={1: 500})
    before = validate(node, *arguments).warnings
    date = time.time() + jump
    monkeypatch.setattr(time, "time", lambda: date)
    os.utime(tmp_path / FILE_NAME, (date, date))
    node.write("/proc/stat", f"btime {int(date)}\n")
    assert validate(node, *arguments).warnings == before != []

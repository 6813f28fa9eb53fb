"""A Job of `cluster` reads the history that the node's watcher keeps."""

import os

import pytest

from tests.support.command import run_main, validate
from tests.support.history import DAY, at, reboot, remove_gpu

ONLY = "--only=driver.remembered-gpus"


@pytest.fixture
def state_dir(tmp_path, monkeypatch):
    """A path at which this run, like a container with a read-only root, can make nothing."""
    (image := tmp_path / "image").mkdir()
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, *rest, **more: path != image and access(path, *rest, **more))
    return image / "state"


@pytest.fixture
def kept(node, state_dir):
    """The file in which the watcher has remembered two GPUs, of which one has gone since."""
    directory = node.root / str(state_dir).lstrip("/")
    assert validate(reboot(node.healthy()), ONLY, "--state-dir", directory).status == 0
    remove_gpu(node)
    return directory / "history.json"


def test_it_is_read_and_not_changed(node, state_dir, kept):
    before = {path: path.read_bytes() for path in kept.parent.iterdir()}
    outcome = validate(at(node, 700), ONLY, "--state-dir", state_dir)
    assert (outcome.codes, outcome.report["notices"]) == (["driver.gpu-missing"], [])
    assert outcome.report["inventory"]["history"]
    assert {path: path.read_bytes() for path in kept.parent.iterdir()} == before
    assert not state_dir.exists()


def test_its_capture_replays(node, state_dir, kept, tmp_path):
    run_main("capture", tmp_path / "c.json.gz", "--host-root", node.root, ONLY, "--state-dir", state_dir)
    outcome = run_main("--replay", tmp_path / "c.json.gz")
    assert (outcome.status, "driver.gpu-missing" in outcome.text) == (1, True), outcome


def test_a_node_without_one_gets_none(node, state_dir):
    outcome = validate(node.healthy(), "--only=driver", "--strict", "--state-dir", state_dir)
    assert (outcome.status, outcome.report["notices"]) == (0, []), outcome
    assert not outcome.report["inventory"].get("history")
    assert not state_dir.exists()
    assert not list(node.root.rglob("history.json*"))


@pytest.mark.parametrize(
    ("content", "uptime", "words"),
    [(None, 2 * DAY, "no run has added to it"), ("{", 700, "truncated"), ('{"format": 9}', 700, "format 9")],
)
def test_one_that_cannot_be_used_proves_nothing(node, state_dir, kept, content, uptime, words):
    if content:
        kept.write_text(content)
    outcome = validate(at(node, uptime), "--only=driver", "--state-dir", state_dir)
    assert outcome.check("driver.remembered-gpus")["status"] == "skipped"
    assert not outcome.report["inventory"].get("history")
    assert words in outcome.report["notices"][0]
    assert kept.exists()

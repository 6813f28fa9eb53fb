import base64
import json
import tempfile

import pytest

from gpuvalidate.kube.api import JOBS, NODES, Api, ApiError
from gpuvalidate.kube.credentials import NoCredentials
from gpuvalidate.kube.watching import follow
from tests.support.apiserver import gpu_node


def test_a_long_list_comes_in_pages(server, api):
    for number in range(600):
        server.add("nodes", gpu_node(f"gpu-{number}"))
    assert len({node["metadata"]["name"] for node in api.list(NODES)}) == 600
    assert server.calls == ["list nodes"] * 3


def test_throttling_and_a_restart_are_ridden_out(server, api):
    server.add("nodes", gpu_node("gpu-1"))
    server.faults = [429, None, 403]
    assert api.get(NODES, "gpu-1")["metadata"]["name"] == "gpu-1"
    assert api.get(NODES, "gpu-2") is None


def test_retrying_ends(server, api):
    api.retry_seconds, server.faults = 0.2, [503] * 50
    with pytest.raises(ApiError, match="cannot get nodes: try again later"):
        api.get(NODES, "gpu-1")


def test_a_missing_permission_names_verb_and_resource(server, api):
    server.allow = set()
    with pytest.raises(ApiError, match=r"test may not create jobs\.batch in namespace ops"):
        api.create(JOBS.within("ops"), {"metadata": {"name": "a"}})
    assert len(server.calls) == 1


def test_an_expired_watch_catches_up(server, api):
    server.add("nodes", gpu_node("old"))
    changes = (change[:2] for change in follow(api, NODES))
    assert [next(changes), next(changes)] == [("seen", "old"), ("listed", "")]
    server.remove("nodes", "old")
    server.add("nodes", gpu_node("new"))
    server.expire_watches()
    assert [next(changes) for _ in range(3)] == [("seen", "new"), ("gone", "old"), ("listed", "")]
    server.remove("nodes", "new")
    assert next(changes) == ("gone", "new")


@pytest.mark.parametrize("content", ["users: [{token: hunter2", "hunter2", "", "current-context: x\nusers: hunter2"])
def test_a_broken_kubeconfig_is_named_but_not_quoted(tmp_path, content):
    (tmp_path / "config").write_text(content)
    with pytest.raises(NoCredentials, match=r"cannot use .*config") as caught:
        Api(str(tmp_path / "config"))
    assert "hunter2" not in str(caught.value)


def test_no_unpacked_key_is_left_behind(server, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    config = json.loads(server.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = config["clusters"][0]["cluster"]["server"].replace("http", "https")
    config["users"][0]["user"] = {"client-key-data": base64.b64encode(b"a key").decode()}
    server.kubeconfig.write_text(json.dumps(config))
    for _ in range(2):
        with Api(str(server.kubeconfig)):
            assert [file.read_text() for file in scratch.glob("*/*")] == ["a key"]
        assert not list(scratch.iterdir())

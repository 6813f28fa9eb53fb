"""capture --anonymize."""

import json
import re

import pytest

from tests.support.captures import capture, content, findings, replay, save
from tests.support.command import run_main

SERIAL = "1320221012345"
FEW = ("--only", "driver.module-loaded")
READER = """
from gpuvalidate import *
@fact
def board(root: Root, name: str) -> dict[str, str]:
    return {"serial": "PX9-00417", "said": root.text("/etc/said") or ""}
@check()
def said(node, settings):
    yield Note(board(node, settings.node_name or "")["said"], inventory=board(node, settings.node_name or ""))
"""


def statuses(report):
    return [(check["id"], check["status"], check["codes"]) for check in report["checks"]]


def test_no_name_is_left_and_the_findings_are_the_same(node, validate, tmp_path):
    node.healthy(hostname="zeus-7.corp.example")
    node.cdi()
    node.log(f"NVRM: GPU at PCI:0000:1a:00: {node.uuid(0)}")
    node.log(f"NVRM: GPU Board Serial Number: {SERIAL}")
    node.log("NVRM: Xid (PCI:0000:1a:00): 79, pid=1, name=job-on-zeus-7, GPU has fallen off the bus.")
    node.nvml(ecc_errors={1: 4})
    arguments = ["--gpus", node.uuid(1)]
    path = capture(node, tmp_path / "c", "--anonymize", "--html", tmp_path / "page", *arguments)
    for text in (json.dumps(content(path)), (tmp_path / "page").read_text()):
        assert not re.findall(f"zeus|corp.example|c0ffee|{SERIAL}", text, re.IGNORECASE)
    assert len(set(re.findall(r"GPU-[0-9a-f-]{36}", json.dumps(content(path))))) == node.gpus

    live, replayed = validate(node, *arguments), replay(path)
    assert live.causes + live.warnings and statuses(replayed.report) == statuses(live.report), replayed
    assert findings(replayed.report) == findings(content(path)["report"])


def test_a_name_has_one_stand_in_however_it_is_written(node, tmp_path):
    node.set(hostname="Zeus-7.corp.example").machine()
    uuid = node.uuid(0)
    words = [uuid, uuid.upper(), uuid[:12], "zeus-7", "Zeus-7.corp.example", "ip-10-0-0-7", "zeus-70", "PX9-00417"]
    node.write("/etc/said", " ".join([*words, "https://api.corp.example:6443/v1", "reg.corp.example/gv:1"]))
    (tmp_path / "site").mkdir()
    (tmp_path / "site/checks.py").write_text(READER)
    site = ["--check-dirs", tmp_path / "site"]
    names = ["--node-name", "ip-10-0-0-7", "--workload-image", "reg.corp.example/gv:1"]
    reports = [
        replay(capture(node, tmp_path / name, "--anonymize", *site, "--only", "site", *names), *site).report
        for name in "ab"
    ]
    whole, upper, start, *rest = reports[0]["inventory"]["said"].split()
    assert (whole != uuid, upper, start) == (True, whole.upper(), whole[:12])
    assert rest[:5] == ["anonymous-node"] * 3 + ["zeus-70", reports[0]["inventory"]["serial"]]
    assert rest[4:] == ["000000001", "https://host-1.invalid:6443/v1", "host-2.invalid/gv:1"]
    assert findings(reports[0]) == findings(reports[1])


@pytest.mark.parametrize("name", ["dev", "nvidia", "value"])
def test_a_node_named_like_a_path_still_replays(node, tmp_path, name):
    node.healthy(hostname=name)
    outcome = run_main("capture", tmp_path / "c", "--host-root", node.root, "--anonymize", "--only", "driver")
    replayed = replay(tmp_path / "c")
    assert (replayed.status, replayed.report["node"]) == (0, "anonymous-node"), replayed
    assert "the node's name is also a word in its paths" in outcome.log


def test_a_capture_can_be_anonymized_later(node, tmp_path):
    plain = capture(node.healthy(), tmp_path / "plain", *FEW)
    assert run_main("capture", tmp_path / "later", "--replay", plain, "--anonymize").status == 0
    assert "gpu-7" in json.dumps(content(plain)) and "gpu-7" not in json.dumps(content(tmp_path / "later"))


@pytest.mark.parametrize("image", ["reg.corp.example/team/gv", "corp-registry:5000/gv", "reg.corp.example/gv@sha256:1"])
def test_an_images_registry_is_replaced_with_or_without_a_tag(node, tmp_path, image):
    stored = content(capture(node.healthy(), tmp_path / "c", *FEW, "--anonymize", "--workload-image", image))
    assert stored["options"]["workload-image"].startswith("host-1.invalid")
    assert "corp" not in json.dumps(stored)


def test_the_kernel_command_line_in_an_earlier_releases_capture_is_dropped(node, tmp_path):
    stored = content(capture(node.healthy(), tmp_path / "c", "--only", "health.xid"))
    line = "Kernel command line: rd.iscsi.password=hunter2 modprobe.blacklist=nouveau"
    stored["facts"]['["kernel_messages", ""]']["value"].insert(0, {"seconds": 0, "text": line})
    del stored["revision"]
    assert run_main("capture", tmp_path / "new", "--replay", save(tmp_path / "c", stored), "--anonymize").status == 0
    assert "hunter2" not in json.dumps(content(tmp_path / "new"))


def test_guids_and_mac_addresses_are_replaced_in_their_own_form(node, tmp_path):
    secret = ["b8:3f:d2:a1:7c:10", "B8:3F:D2:A1:7C:10", "enxb83fd2a17c10", "b83f:d203:00a1:7c10"]
    secret += ["fe80:0000:0000:0000:b83f:d203:00a1:7c10", "GUID=0xb83fd20300a17c10", "80:00:" + "b8:3f:" * 8 + "7c:10"]
    kept = [
        "0000:1a:00.0",
        "00000000:1A:00.0",
        "96.00.74.00.01",
        "0000:0000:0000:0000",
        "0x00007f3a12345678",
        "12:00:01",
    ]
    node.machine()
    node.write("/etc/said", " ".join(secret + kept))
    (tmp_path / "site").mkdir()
    (tmp_path / "site/checks.py").write_text(READER)
    stored = content(capture(node, tmp_path / "c", "--anonymize", "--check-dirs", tmp_path / "site", "--only", "site"))
    assert not re.findall("b8:?3f|7c:?10", json.dumps(stored), re.IGNORECASE)
    said = stored["report"]["inventory"]["said"].split()
    assert (said[len(secret) :], list(map(len, said[: len(secret)]))) == (kept, list(map(len, secret)))
    assert said[0] == said[1] and said[2] == "enx" + said[0].replace(":", "")

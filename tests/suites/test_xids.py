"""Xids, lost GPUs, and the optional modules."""

import shutil

import pytest

from gpuvalidate.node.kernel.xids import Xid
from tests.support.captures import capture, content, replay, save
from tests.support.command import run_main
from tests.support.history import at, reboot
from tests.support.machine import A100
from tests.support.twins import twins

SECOND = "0000:28:00.0"
NAMED = r"GPU 1 \(0000:28:00.0, GPU-c0ffee00-1d2e-4f30-9a4b-000000000002\)"
NO_RECOVERY_FIELD = ["nvmlDeviceGetFieldValues"]
LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.12  Tue Sep  3 09:14:27 UTC 2024"
ROLLED_OVER = "6,90210,3600000000,-;eth0: link up\n"
READY = "/run/nvidia/validations/.driver-ctr-ready"


def xid(node, number, text="pid=4412, name=python3, Ch 00000008", **when):
    node.log(f"NVRM: Xid (PCI:0000:28:00): {number}, {text}", **when)


def flood(node, first):
    line = "4,{0},{0},-;NVRM: Xid (PCI:0000:28:00): 45, pid={0}, name=job, Ch {0:08x}\n"
    node.append("/dev/kmsg", "".join(map(line.format, range(first, first + 1500))))


@pytest.mark.parametrize("sign", ["all", "config", "nvml", "log"])
@twins("health.gpu-lost", clues=[NAMED])
def test_lost(node, broken, sign):
    node.healthy()
    if not broken:
        return ["--only", "health"]
    node.nvml(**({"lost": {1: True}} if sign in ("all", "nvml") else {"gpus": 1}))
    node.cuda(gpus=1)
    if sign in ("all", "config"):
        node.write(f"{node.pci_folder(SECOND)}/config", b"\xff" * 64)
    if sign == "all":
        xid(node, 79, "GPU has fallen off the bus.")
        xid(node, 154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)")
    if sign == "log":
        node.log(f"NVRM: GPU {SECOND}: GPU has fallen off the bus.")
    return []


@twins("health.xid", clues=[NAMED, "Xid 119", "GSP"])
def test_a_gsp_timeout_explains_the_hang(node, broken):
    node.healthy()
    xid(node, 119 if broken else 31)
    node.nvml(init="hang" if broken else 0)
    return ["--probe-timeout", "1s"] if broken else []


@twins("health.past-xid", warning=True, clues=[NAMED, "79"])
def test_a_gpu_that_came_back(node, broken):
    xid(node.healthy(), 79 if broken else 43)


@twins("health.nvswitch-error", clues=["20034", "0000:e2:00.0"])
def test_sxid(node, broken):
    severity = "Fatal" if broken else "Non-fatal"
    node.healthy().log(f"nvidia-nvswitch2: SXid (PCI:0000:e2:00.0): 20034, {severity}, Link 30 LTSSM Fault Up")


@twins("health.module-not-loaded", clues=["gdrdrv"])
def test_expected_modules(node, broken):
    node.healthy()
    for module in ("nvidia_peermem", "nvidia_fs", *([] if broken else ["gdrdrv"])):
        node.load(module)
    return ["--expect-modules", "nvidia_peermem,nvidia-fs,gdrcopy"]


@twins("health.module-not-loaded", clues=["nvidia-fs", "GDS_ENABLED"])
def test_modules_that_the_operator_enables(node, broken):
    flags = f"GDRCOPY_ENABLED: false\nGDS_ENABLED: {str(broken).lower()}\n"
    node.under_operator().write(READY, flags)


def judged(node, validate, *args):
    outcome = validate(node, "--only", "health", *args)
    return outcome.codes, outcome.warning_codes


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([(number, "x") for number in (13, 31, 43, 45, 63, 68, 92, 94)], ([], [])),
        ([(109, "CTX SWITCH TIMEOUT")], (["health.xid"], [])),
        ([(145, "RLW_SRC_TRACK Nonfatal XC0 i0 Link 02")], ([], [])),
        ([(145, "RLW_SRC_TRACK Fatal XC0 i0 Link 02")], (["health.xid"], [])),
        ([(48, "x"), (95, "x"), (64, "x")], (["health.xid"], [])),
        ([(154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")], (["health.xid"], [])),
        ([(95, "x"), (154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")], ([], [])),
        ([(987, "x")], ([], ["health.past-xid"])),
    ],
)
def test_xids_by_class(node, validate, lines, expected):
    node.healthy().nvml(without=NO_RECOVERY_FIELD)
    for line in lines:
        xid(node, *line)
    assert judged(node, validate) == expected


@pytest.mark.parametrize("since", ["nothing", "reload", "a day", "no action", "other gpu", "user's line"])
def test_whether_an_xid_still_matters(node, validate, since):
    node.healthy().nvml(without=[] if since == "no action" else NO_RECOVERY_FIELD)
    xid(node, 120, facility=1 if since == "user's line" else 0)
    if since == "reload":
        node.log(LOADED)
    if since == "a day":
        node.write("/proc/uptime", "90000.00 1.00\n")
    causes, warnings = judged(node, validate, *(["--gpus", "0"] if since == "other gpu" else []))
    assert causes == (["health.xid"] if since == "nothing" else [])
    assert warnings == (["health.past-xid"] if since in ("a day", "no action") else [])


def test_xids_that_ask_for_nothing_or_a_new_job_are_harmless():
    ignore = [37, 38, 44, 66, 67, 106, 107, 141, 152, 153, 157, 160, 161]
    restart = [60, 70, 71, 72, 75, 76, 77, 80, *range(82, 87), 88, 89, *range(96, 106), *range(126, 136), 139]
    assert len(ignore + restart) == 49
    assert {Xid(SECOND, number, 0, "").kind for number in ignore + restart} == {"harmless"}


@pytest.mark.parametrize(
    ("number", "text", "action"),
    [
        (119, "x", "reboot"),
        (48, "x", "inspect-hardware"),
        (154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", "reboot"),
    ],
)
def test_the_action_follows_the_xid(node, validate, number, text, action):
    node.healthy().nvml(without=NO_RECOVERY_FIELD)
    xid(node, number, text)
    assert [cause["action"] for cause in validate(node, "--only", "health.xid").causes] == [action]


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_flood_hides_neither_a_fatal_xid_nor_a_reload(node, validate, reloaded):
    node.healthy().nvml(without=NO_RECOVERY_FIELD)
    if reloaded:
        xid(node, 119, seconds=1)
    flood(node, 10)
    node.log(LOADED if reloaded else "NVRM: Xid (PCI:0000:28:00): 119, Timeout")
    flood(node, 2000)
    assert judged(node, validate) == ([] if reloaded else ["health.xid"], [])


def test_a_log_that_the_kernel_has_overwritten_is_pointed_out(node, validate):
    node.healthy().write("/dev/kmsg", ROLLED_OVER)
    outcome = validate(node, "--only", "health.xid")
    assert outcome.status == 0
    assert "kernel log overwritten before 3600 s" in outcome.text


def test_an_old_capture_whose_log_was_cut_does_not_pass_the_check(node, tmp_path):
    stored = content(capture(node.healthy(), tmp_path / "new", "--only", "health"))
    messages = [{"seconds": number, "text": f"NVRM: note {number}"} for number in range(2000)]
    stored["facts"]['["kernel_messages", ""]'] = {"value": messages}
    del stored["revision"]
    result = replay(save(tmp_path / "old", stored)).check("health.xid")
    assert result["status"] != "passed"
    assert "was cut" in result["reason"]


def test_a_ready_file_that_the_operator_left_behind_asks_for_nothing(node, validate):
    node.healthy().write(READY, "GDS_ENABLED: true\n")
    assert judged(node, validate) == ([], [])


@pytest.mark.parametrize(("resumed", "named"), [(499, True), (100, False)])
def test_a_suspend_is_named_when_the_gpu_was_lost_on_waking(node, validate, resumed, named):
    node.healthy().nvml(gpus=1)
    node.log("PM: suspend exit", seconds=resumed)
    xid(node, 79, "GPU has fallen off the bus.", seconds=500)
    (cause,) = validate(node, "--only", "health.lost").causes
    assert ("suspend" in cause["fix"]) == named


@pytest.mark.parametrize("also", [{}, {"ecc_errors": {1: 2}}, {"remap_pending": {1: 1}}])
@pytest.mark.parametrize("tells_recovery", [False, True])
def test_a_reset_is_advised_only_where_it_would_clear_the_xid(node, validate, tells_recovery, also):
    if tells_recovery:
        node.healthy(model=A100).nvml(recovery_action={1: 1}, **also)
    else:
        node.healthy(model=A100).nvml(without=NO_RECOVERY_FIELD, **also)
    xid(node, 95)
    (cause,) = validate(node, "--only", "health").causes
    assert (cause["action"] == "reset-gpu", "--gpu-reset" in cause["fix"]) == (tells_recovery, tells_recovery)


def test_without_an_xid_a_reset_clears_ecc_errors_on_any_driver(node, validate):
    node.healthy().nvml(without=NO_RECOVERY_FIELD, ecc_errors={1: 2})
    assert [cause["action"] for cause in validate(node, "--only", "health").causes] == ["reset-gpu"]


@pytest.mark.parametrize(
    ("since", "expected"),
    [
        ("nothing", (["health.xid"], [])),
        ("accept", (["health.xid"], [])),
        ("a day", ([], ["health.past-xid"])),
        ("reboot", ([], [])),
        ("reload", ([], [])),
        ("overwritten reload", ([], [])),
    ],
)
def test_the_history_keeps_an_xid_that_the_kernel_has_overwritten(node, validate, tmp_path, since, expected):
    state = ["--state-dir", tmp_path / "state"]
    node.healthy().nvml(without=NO_RECOVERY_FIELD)
    xid(node, 119, seconds=100)
    assert judged(node, validate, *state) == (["health.xid"], [])
    node.write("/dev/kmsg", ROLLED_OVER)
    if since == "accept":
        assert run_main("accept", *state).status == 0
    elif since == "a day":
        at(node, 90000)
    elif since == "reboot":
        reboot(node)
    elif since == "reload":
        node.log(LOADED, seconds=3700)
    elif since == "overwritten reload":
        shutil.copytree((node / "/sys/module/nvidia").rename(tmp_path / "old"), node / "/sys/module/nvidia")
    assert judged(node, validate, *state) == expected
    node.write("/dev/kmsg", ROLLED_OVER)
    assert judged(node, validate, *state) == expected
    replayed = replay(capture(node, tmp_path / "capture", "--only", "health", *state))
    assert (replayed.codes, replayed.warning_codes) == expected


def test_the_history_keeps_an_overwritten_error_of_a_switch(node, validate, tmp_path):
    state = ["--state-dir", tmp_path / "state"]
    node.healthy().log("nvidia-nvswitch2: SXid (PCI:0000:e2:00.0): 20034, Fatal, Link 30 LTSSM Fault Up")
    validate(node, "--only", "health.nvswitch", *state)
    node.write("/dev/kmsg", ROLLED_OVER)
    assert judged(node, validate, *state) == (["health.nvswitch-error"], [])


def test_the_history_keeps_why_a_gpu_is_lost(node, validate, tmp_path):
    state = ["--state-dir", tmp_path / "state"]
    node.healthy().nvml(gpus=1)
    xid(node, 79, "GPU has fallen off the bus.")
    validate(node, "--only", "health", *state)
    node.write("/dev/kmsg", ROLLED_OVER)
    assert judged(node, validate, *state) == (["health.gpu-lost"], [])


@pytest.mark.parametrize("fault", ["ECC errors", "a kernel"])
def test_no_reset_is_advised_for_a_fault_that_hides_a_remembered_xid(node, validate, tmp_path, fault):
    args = ["--state-dir", tmp_path / "state", "--only", "health.xid,health.ecc,cuda.kernel"]
    node.healthy(model=A100).nvml(without=NO_RECOVERY_FIELD, ecc_errors={1: int(fault == "ECC errors")})
    node.cuda(cuDevicePrimaryCtxRetain={1: 214 if fault == "a kernel" else 0})
    xid(node, 95)
    for _ in range(2):
        assert [cause["action"] for cause in validate(node, *args).causes] == ["reboot"]
        node.write("/dev/kmsg", ROLLED_OVER)

"""nvidia-bug-report.log, read as facts and replayed."""

import gzip
import json
import re

import pytest

from gpuvalidate.errors import UsageError
from gpuvalidate.inputs.kind import Shows
from gpuvalidate.inputs.nvidia import SMI_BROKE_OFF, SMI_NOT_RUN
from gpuvalidate.inputs.opening import CUT_SHORT, open_one
from gpuvalidate.inputs.reading import Input
from tests.support.captures import replay
from tests.support.command import run_main
from tests.support.nvidia_files import (
    INFORMATION,
    LOADED,
    NO_MODULE,
    SECTIONS,
    SMI,
    SOUND,
    UUID,
    VERBOSE_LSPCI,
    bug_report,
    smi_text,
)
from tests.support.paths import STORED

LSPCI = SECTIONS[VERBOSE_LSPCI]
XID = "[  900.000000] NVRM: Xid (PCI:0000:1a:00): {}, pid=7, name=train, Something happened\n"
BOOTED_A_MONTH_AGO = "[    1.000000] audit: type=2000 audit(1746100800.000:1): state=initialized\n"
MAKE_LOG = (
    "DKMS make.log for nvidia-550.90.12 for kernel 6.1.0-28-amd64 (x86_64)\nnv.c:1:2: error: no\nmake: *** Error 2\n"
)


def opened(data):
    return open_one(Input("report", data), Shows.FACTS)[1]


def fact(changes, name, *arguments):
    return opened(bug_report(changes)).facts[json.dumps([name, "", *arguments])]["value"]


@pytest.fixture
def judged(tmp_path):
    def judge(data, *arguments):
        (tmp_path / "report").write_bytes(data)
        return replay(tmp_path / "report", *arguments)

    return judge


def test_a_sound_report_passes_whatever_earlier_boots_logged(judged):
    data = bug_report()
    outcome = judged(gzip.compress(data[:500]) + gzip.compress(data[500:]), "--expect-gpus", 1, "--expect-driver", 550)
    assert (outcome.status, outcome.warnings, outcome.report["node"]) == (0, [], "gpu-7"), outcome
    assert outcome.report["source"] == "nvidia-bug-report.log"
    for check in ("driver.module-loaded", "driver.gpus-taken", "driver.nvml", "health.xid", "health.ecc"):
        assert outcome.check(check)["status"] == "passed", check


BROKEN = {
    "driver.module-not-loaded": NO_MODULE,
    "driver.gpu-held": NO_MODULE | {VERBOSE_LSPCI: LSPCI.replace("use: nvidia", "use: nouveau")},
    "driver.no-module": NO_MODULE | {"*** /var/lib/dkms/nvidia/550.90.12/build/make.log": MAKE_LOG},
    "driver.version-mismatch": {
        "dmesg:": LOADED + "[   9.000000] NVRM: API mismatch: the client has the version 550.127.05, but\n"
        "               NVRM: this kernel module has the version 550.90.12.  Please\n",
        SMI: "Failed to initialize NVML: Driver/library version mismatch\n",
    },
    "health.gpu-lost": {
        "dmesg:": LOADED + XID.format(79),
        SMI: "Unable to determine the device handle for GPU0000:1A:00.0: Unknown Error\n",
    },
    "health.xid": {"dmesg:": LOADED + XID.format(119)},
}


@pytest.mark.parametrize("code", BROKEN)
def test_a_broken_report_gives_its_one_cause(judged, code):
    outcome = judged(bug_report(BROKEN[code]))
    assert (outcome.status, outcome.codes) == (1, [code]), outcome


def test_an_error_of_weeks_ago_is_history_even_as_the_last_line_of_the_log(judged):
    outcome = judged(bug_report({"dmesg:": BOOTED_A_MONTH_AGO + LOADED + XID.format(119)}), "--only", "health")
    assert (outcome.status, outcome.warning_codes) == (0, ["health.past-xid"]), outcome


@pytest.mark.parametrize(
    ("dmesg", "from_the_journal"), [("[ 5000.0] eth0: up\n", True), ("", True), ("[ 0.0] a\n", False)]
)
def test_this_boots_journal_stands_in_for_what_dmesg_has_lost(dmesg, from_the_journal):
    journal = (
        "  journalctl -b -0:\n"
        "Mai 30 23:59:00 gpu-7 kernel: NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.12\n"
        "Mai 31 00:00:00 gpu-7 prank[7]: NVRM: Xid (PCI:0000:1a:00): 48, not from the kernel\n"
        "Mai 31 00:01:00 gpu-7 kernel: NVRM: Xid (PCI:0000:1a:00): 79, this boot\n\n"
        "  journalctl -b -1:\n"
        "Mai 29 09:00:00 gpu-7 kernel: NVRM: Xid (PCI:0000:1a:00): 119, an earlier boot\n"
    )
    changes = {"dmesg:": dmesg, "Scanning kernel log files for NVIDIA kernel messages:": journal}
    xids = [(each["seconds"], each["text"][-9:]) for each in fact(changes, "kernel_messages") if "Xid" in each["text"]]
    assert xids == [(120, "this boot")] * from_the_journal


def test_gpus_that_nvidia_smi_never_reached_are_not_blamed(judged):
    second = {INFORMATION.replace("1a", "1b"): "Model: NVIDIA A10\nDevice Minor: 1\n"}
    outcome = judged(bug_report(BROKEN["health.gpu-lost"] | second))
    assert [cause["subject"] for cause in outcome.causes] == ["gpu 0000:1a:00.0"], outcome


SAFE_MODE = {SMI: None, INFORMATION: None}


def test_without_an_answer_from_nvidia_smi_nothing_passes(judged, tmp_path):
    outcome = judged(bug_report(SAFE_MODE))
    assert (outcome.status, outcome.report["problems"][0]) == (3, SMI_NOT_RUN), outcome
    assert outcome.check("driver.nvml")["unchecked"] and outcome.check("driver.gpus-start")["unchecked"]
    assert not re.search("(?m)^ok +health", outcome.text), outcome
    assert run_main("capture", tmp_path / "c", "--replay", tmp_path / "report").status == 0
    assert replay(tmp_path / "c").report["problems"][0] == SMI_NOT_RUN


def test_an_earlier_releases_capture_of_such_a_report_does_not_pass_either():
    outcome = replay(STORED / "release-0.1.0/safe-mode.json.gz")
    assert (outcome.status, outcome.report["problems"][0], outcome.report["notices"]) == (3, SMI_NOT_RUN, []), outcome


def test_in_safe_mode_the_log_names_a_gpu_that_did_not_start(judged):
    failed = "[  9.0] NVRM: GPU 0000:1a:00.0: RmInitAdapter failed! (0x62:0x25:2416)\n"
    outcome = judged(bug_report(SAFE_MODE | {"dmesg:": LOADED + failed}))
    assert (outcome.codes, outcome.check("health.answered")["status"]) == (["driver.gpu-init-failed"], "blocked")
    assert judged(bug_report(SAFE_MODE | {"dmesg:": failed + LOADED})).status == 3
    assert judged(bug_report({"dmesg:": LOADED + failed})).status == 0  # nvidia-smi shows that it has started since
    assert judged(bug_report(SAFE_MODE | {"dmesg:": LOADED + failed + XID.format(31)})).status == 3  # so does a job


def test_a_gpu_that_the_module_took_without_its_memory_is_a_matter_of_pci_resources(judged):
    invalid = "".join(f"[  1.0] NVRM: BAR{bar} is 0M @ 0x0 (PCI:0000:1a:00.0)\n" for bar in range(1, 6))
    failed = "[  9.0] NVRM: GPU 0000:1a:00.0: RmInitAdapter failed! (0x22:0x40:774)\n"
    assert judged(bug_report(SAFE_MODE | {"dmesg:": invalid + LOADED + failed})).codes == ["driver.pci-resources"]


def test_in_safe_mode_missing_firmware_is_no_cause_without_a_failed_start(judged):
    sought = "[  9.0] nvidia 0000:1a:00.0: Direct firmware load for nvidia/{}/gsp_tu10x.bin failed with error -2\n"
    log = LOADED + sought.format(LOADED.split("Module")[1].split()[0])
    assert judged(bug_report(SAFE_MODE | {"dmesg:": log})).status == 3
    log += "[  9.1] NVRM: GPU 0000:1a:00.0: RmInitAdapter failed! (0x62:0x25:2416)\n"
    assert judged(bug_report(SAFE_MODE | {"dmesg:": log})).codes == ["driver.firmware-missing"]


@pytest.mark.parametrize(
    "printed", ["", "Segmentation fault\n", smi_text(2)[:-300] + "\n"], ids=["nothing", "a crash", "half"]
)
def test_an_nvidia_smi_that_broke_off_is_no_pass(judged, printed):
    outcome = judged(bug_report({SMI: printed}))
    assert (outcome.status, outcome.report["problems"][0]) == (3, SMI_BROKE_OFF), outcome


def test_a_cause_stands_although_nvidia_smi_broke_off(judged):
    outcome = judged(bug_report({"dmesg:": LOADED + XID.format(79), SMI: "Killed\n"}))
    assert (outcome.status, outcome.codes) == (1, ["health.gpu-lost"]), outcome


def test_a_cut_does_not_turn_an_error_that_has_passed_into_a_cause(judged):
    data = bug_report({"dmesg:": LOADED + XID.format(79)})
    assert judged(data).status == 0
    cut = judged(data[: data.index(SMI.encode())])
    assert (cut.status, cut.codes, cut.warning_codes) == (3, [], ["health.gpu-lost"]), cut


def test_a_cut_never_makes_up_a_fact():
    data = bug_report({INFORMATION.replace("1a", "1b"): "Model: NVIDIA A10\n"})
    whole = opened(data).facts
    for length in range(200, data.index(b"End of"), 53):
        cut = opened(data[:length])
        assert cut.problems == [CUT_SHORT]
        assert {label: whole.get(label) for label in cut.facts} == cut.facts, data[:length]


def test_a_report_whose_gzip_is_cut_is_undecided_and_so_is_its_capture(judged, tmp_path):
    outcome = judged(gzip.compress(bug_report())[:-300])
    assert (outcome.status, outcome.report["problems"][0]) == (3, CUT_SHORT), outcome
    assert run_main("capture", tmp_path / "c", "--replay", tmp_path / "report", "--anonymize").status == 0
    again = replay(tmp_path / "c")
    assert (again.status, again.report["source"]) == (3, "nvidia-bug-report.log"), again


def test_line_ends_do_not_matter_and_no_secret_is_kept():
    facts = opened(bug_report()).facts
    assert opened(bug_report().replace(b"\n", b"\r\n")).facts == facts
    assert "hunter2" not in json.dumps(facts)


@pytest.mark.parametrize("after", [bug_report(), SOUND.encode()], ids=["report", "smi"])
def test_joined_files_are_refused(after):
    with pytest.raises(UsageError, match="several files"):
        opened(bug_report() + after)


def test_a_report_may_be_larger_than_a_capture(judged):
    padded = bug_report({"base64 dump": "A" * (17 << 20)})
    assert judged(gzip.compress(padded, 1), "--only", "driver.module-loaded").status == 0
    bomb = judged(gzip.compress(bug_report()) + gzip.compress(b" " * (1 << 20)) * 200)
    assert (bomb.status, "more than 128 MiB" in bomb.log) == (2, True), bomb


@pytest.mark.parametrize(
    ("listing", "regions", "silent"),
    [
        (LSPCI, ["BAR0", "BAR1"], False),
        (LSPCI.replace("38000000000", "<unassigned>"), ["BAR0"], False),
        ("0000:1a:00.0 3D controller\n\tRegion 1: Memory at 7000 (64-bit, prefetchable)\n", ["BAR1"], False),
        ("1a:00.0 3D controller: NVIDIA (rev ff) (prog-if ff)\n\t!!! Unknown header type 7f\n", None, True),
    ],
)
def test_lspci_shows_bars_and_a_silent_gpu(listing, regions, silent):
    assert fact({VERBOSE_LSPCI: listing}, "memory_regions", "0000:1a:00.0") == regions
    assert fact({VERBOSE_LSPCI: listing}, "silent_on_the_bus", "0000:1a:00.0") == silent


def test_virtual_functions_are_told_from_the_gpus_of_a_virtual_machine():
    line = "{} 3D controller [0302]: NVIDIA Corporation Device [10de:2236] (rev a1)\n"
    listing = "".join(map(line.format, ["00:04.0", "00:05.0", "1a:00.0", "1a:00.4", "1a:01.0"]))
    devices = fact({"/usr/bin/lspci -nn": listing}, "nvidia_pci_devices")
    assert [device["virtual"] for device in devices] == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("second", "links"),
    [
        ("\t Link 0: 25 GB/s\n\t Link 1: <inactive>\n", [True, False]),
        ("NVML: Unable to retrieve NVLink information as all links are inActive\n", [False, False]),
    ],
)
def test_nvlink_status(second, links):
    status = f"GPU 0: A10 (UUID: {UUID})\n\t Link 0: 25 GB/s\n\t Link 1: 25 GB/s\nGPU 1: A10 (UUID: {UUID[:-1]}1)\n"
    output = f"{smi_text(2)}\n/usr/bin/nvidia-smi nvlink --status\n\n{status}{second}"
    gpus = fact({SMI: output}, "printed_survey")["gpus"]
    assert [gpu["nvlinks"] for gpu in gpus] == [[True, True], links]
    assert "nvlinks" in gpus[1]["asked"]

"""Several runs of one node with --state-dir."""

import json
import shutil

import pytest

from tests.support.command import run_main, validate
from tests.support.history import DAY, at, reboot, remove_gpu
from tests.support.paths import STORED

DMI = "/sys/class/dmi/id/product_uuid"
SECOND = "0000:28:00.0"
LINK, ECC, GPUS = "health.pcie-errors", "health.ecc", "driver.remembered-gpus"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def run(node, state):
    node.healthy()
    return lambda only, *more: validate(node, "--state-dir", state, "--only", only, *more)


def test_growth_is_found_and_stays_for_a_day_even_over_a_reboot(node, run):
    at(node, 100 * DAY).nvml(pcie_replays=150)
    assert not run(LINK).warnings
    at(node, 100 * DAY + 300).nvml(pcie_replays={0: 190, 1: 5150})
    (warning,) = run(LINK).warnings
    assert (warning["subject"], warning["evidence"]) == (
        f"gpu {SECOND}",
        ["PCIe replays grew by 5000 within 5 min, seen 0 min ago"],
    )
    reboot(node, DAY - 60).nvml(pcie_replays=150)
    assert "seen 24 h ago" in run(LINK).warnings[0]["evidence"][0]
    at(node, DAY)
    assert not run(LINK).warnings


def test_slow_growth_a_reset_counter_and_a_new_boot_are_no_growth(node, run):
    for change, replays in [(lambda: at(node, DAY), 100), (lambda: at(node, 2 * DAY), 5000), (lambda: node, 0)]:
        change().nvml(pcie_replays=replays)
        assert not run(LINK).warnings
    reboot(node, 60).nvml(pcie_replays=900)
    assert not run(LINK).warnings


def test_frequent_runs_add_up_small_steps(node, run):
    found = []
    for step in range(3):
        at(node, DAY + 10 * step).nvml(pcie_replays=120 * step)
        found.append(bool(run(LINK).warnings))
    assert found == [False, False, True]


def test_a_narrow_run_leaves_the_rest_of_the_history_alone(node, run):
    at(node, 100 * DAY)
    run(f"{LINK},{GPUS}")
    run(f"{LINK},{GPUS}", "--gpus", "0")
    run("glibc")
    node.nvml(pcie_replays={1: 5000})
    assert run(LINK).warning_codes == ["health.pcie-errors"]
    remove_gpu(node)
    assert run(GPUS, "--gpus", "0", "--skip", "driver.selection").codes == []
    assert run(GPUS).codes == ["driver.gpu-missing"]


def test_a_lost_gpu_is_reported_until_it_is_accepted(node, run, state):
    run(GPUS)
    remove_gpu(reboot(node))
    assert [run(GPUS).status, run(GPUS).status] == [1, 1]
    assert run_main("accept", "--state-dir", state).status == 0
    assert run(GPUS).status == 0


@pytest.mark.parametrize("more", [[], ["--state-dir", "/nonexistent"]])
def test_accept_needs_a_history(more):
    outcome = run_main("accept", *more)
    assert (outcome.status, "Traceback" in outcome.log) == (2, False)


def test_a_gpu_that_fell_off_in_this_boot_is_one_cause(node, run):
    run(GPUS)
    node.remove(f"/sys/bus/pci/devices/{SECOND}")
    node.log("NVRM: Xid (PCI:0000:28:00): 79, GPU has fallen off the bus.")
    node.nvml(lost={1: True})
    assert run(f"{GPUS},health.lost").codes == ["health.gpu-lost"]


def test_a_gpu_that_falls_off_the_bus_asks_for_reboots_first(node, run):
    node.nvml(lost={1: True})
    actions = []
    for _ in range(3):
        reboot(node)
        actions += [cause["action"] for cause in run("health.lost,driver.nvml").causes]
    assert actions == ["reboot", "reboot", "inspect-hardware"]


def ecc_cause(node, run, *more):
    node.nvml(ecc_errors={1: 2})
    (cause,) = run(ECC, *more).causes
    return cause


def test_a_fault_that_outlasts_two_reboots_asks_for_an_inspection(node, run):
    assert [ecc_cause(node, run)["action"] for _ in range(3)] == ["reset-gpu"] * 3
    cause = ecc_cause(reboot(node), run)
    assert (cause["action"], "came back once" in cause["evidence"][-1]) == ("reset-gpu", True)
    cause = ecc_cause(reboot(node), run)
    assert (cause["action"], "came back twice" in cause["evidence"][-1]) == ("inspect-hardware", True)
    assert ecc_cause(at(node, 8 * DAY), run)["action"] == "reset-gpu"


@pytest.mark.parametrize(("between", "action"), [([], "inspect-hardware"), (["--gpus", "0"], "reset-gpu")])
def test_only_a_pass_on_the_same_gpu_counts_as_a_reset(node, run, between, action):
    for _ in range(2):
        ecc_cause(node, run)
        node.nvml()
        assert run(ECC, *between).status == 0
    assert ecc_cause(node, run)["action"] == action


def test_a_new_gpu_in_the_old_slot_has_no_past(node, run):
    ecc_cause(node, run)
    ecc_cause(reboot(node), run)
    node.replace(f"/proc/driver/nvidia/gpus/{SECOND}/information", "c0ffee00", "decaf000")
    assert "history" not in str(ecc_cause(reboot(node), run)["evidence"])


def test_upgrades_that_each_need_a_reboot_blame_no_hardware(node, run):
    node.replace("/proc/driver/nvidia/version", "550.90.12", "550.54.14")
    for _ in range(3):
        reboot(node)
        (cause,) = run("driver.version-mismatch").causes
    assert (cause["action"] == "inspect-hardware", "history" in str(cause["evidence"])) == (False, False)


def test_a_capture_replays_the_history_and_a_replay_writes_none(node, run, state, tmp_path):
    for _ in range(2):
        ecc_cause(node, run)
        reboot(node)
    capture = tmp_path / "capture.json.gz"
    run_main("capture", capture, "--host-root", node.root, "--state-dir", state, "--only", ECC)
    before = (state / "history.json").read_bytes()
    for more in ([], ["--state-dir", state]):
        assert validate(None, "--replay", capture, *more).causes[0]["action"] == "inspect-hardware"
    assert (state / "history.json").read_bytes() == before


def test_workers_hand_over_their_values(run, state):
    run(GPUS, "-n", "1")
    assert len(json.loads((state / "history.json").read_text())["entries"]["gpus"]["value"]) == 2


def test_a_damaged_history_fails_no_node(run, state):
    run(GPUS)
    (state / "history.json").write_text('{"format": 1, "entr')
    outcome = run(GPUS)
    assert (outcome.status, "set aside" in outcome.report["notices"][0]) == (0, True), outcome
    assert run(GPUS).report["notices"] == []


def test_a_history_of_format_1_still_counts(node, run, state):
    """The file has three GPUs, a growth of GPU 1's replays, and its ECC errors in two boots. Never regenerate it."""
    state.mkdir()
    shutil.copy(STORED / "history/format-1.json", state / "history.json")
    node.nvml(ecc_errors={1: 2})
    outcome = run(f"{GPUS},{LINK},{ECC}")
    assert sorted(outcome.codes + outcome.warning_codes) == ["driver.gpu-missing", "health.ecc-errors", LINK]
    assert outcome.finding("health.ecc-errors")["action"] == "inspect-hardware"


def test_the_notice_says_why_the_history_cannot_be_used(node, run):
    node.write(DMI, "4c4c4544\n")
    run(GPUS)
    reboot(node).write(DMI, "ec2a91f0\n")
    for path in node.root.glob("proc/driver/nvidia/gpus/*/information"):
        path.write_text(path.read_text().replace("c0ffee00", "????????"))
    [notice] = run(GPUS).report["notices"]
    assert "the driver has not told the GPUs' UUIDs yet" in notice
    (node / "/proc/uptime").unlink()
    [notice] = run(GPUS).report["notices"]
    assert "/proc/uptime is missing" in notice

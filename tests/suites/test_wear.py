"""Signs of wear: each warns, and its near twin draws no warning."""

import pytest

from gpuvalidate.inputs.replay import open_replay
from tests.support import nvidia_files
from tests.support.command import run_main, validate
from tests.support.node import A100, UPTIME
from tests.support.twins import twins

SECOND = "0000:28:00.0"
HEALTH = ["--only", "health"]
WEEK = 7 * 24 * 3600


def nvml_twins(code, bad, good, clues=(), fix="", gpus=2):
    """GPU 1 has the `bad` values, and in the twin the `good` ones."""

    @twins(code, clues=[SECOND, *clues], fix=fix, warning=True)
    def test(node, broken):
        values = {key: {1: value} for key, value in (bad if broken else good).items()}
        node.healthy(model=A100, gpus=gpus).nvml(**values)
        return HEALTH

    return test


test_replays = nvml_twins("health.pcie-errors", {"pcie_replays": 1900}, {"pcie_replays": 1800}, ["15.4 a minute"])
test_corrected = nvml_twins("health.corrected-ecc", {"ecc_corrected": 10_000}, {"ecc_corrected": 9999})
test_rows = nvml_twins(
    "health.remapped-rows", {"remapped_rows": 3, "remapped_rows_corrected": 60}, {"remapped_rows_corrected": 62}
)
test_uncorrectable_rows = nvml_twins("health.remapped-rows", {"remapped_rows": 7}, {"remapped_rows": 6}, ["7 for unc"])
test_full_bank = nvml_twins("health.remapped-rows", {"remapped_rows": 2, "full_banks": 1}, {"remapped_rows": 2})
test_hot = nvml_twins("health.hot-at-idle", {"temperature": 80}, {"temperature": 79}, ["80 C"])
test_hot_under_work = nvml_twins("health.hot-at-idle", {"temperature": 84}, {"temperature": 84, "processes": 1})
test_hot_unseen_work = nvml_twins("health.hot-at-idle", {"temperature": 84}, {"temperature": 84, "utilization": 90})
test_near_slowdown = nvml_twins("health.hot-at-idle", {"temperature": 77, "slowdown_temperature": 87}, {})
test_capped = nvml_twins("health.power-limit", {"power_limit": 250}, {"power_limit": 350}, ["250 W"], fix="-pl 300")
test_capped_from_outside = nvml_twins(
    "health.power-limit", {"power_limit": 250, "requested_power_limit": 300}, {}, fix="BMC"
)
test_generation = nvml_twins(
    "health.pcie-generation", {"pcie_max_generation": 3}, {"pcie_generation": 1}, ["generation 3"], gpus=4
)


def aer(node, directory, kind, count):
    node.write(f"{directory}/aer_dev_{kind}", f"RxErr 0\nBadTLP {count}\nTOTAL_ERR_COR {count}\n")


@twins("health.pcie-errors", clues=["aer_dev_correctable: 90000 in 2 h"], warning=True)
def test_bus_errors_are_judged_by_their_rate(node, broken):
    aer(node.healthy(), node.pci_folder(SECOND), "correctable", 90_000)
    if not broken:
        node.write("/proc/uptime", f"{WEEK}.00 1.00\n")
    return HEALTH


@twins("health.pcie-errors", warning=True)
def test_the_replays_of_link_training_are_no_storm_just_after_boot(node, broken):
    node.healthy().nvml(pcie_replays=5000 if broken else 174)
    node.write("/proc/uptime", "40.00 1.00\n")
    return HEALTH


@twins("health.pcie-errors", clues=["aer_dev_fatal: 1"], warning=True)
def test_a_fatal_bus_error(node, broken):
    aer(node.healthy(), node.pci_folder(SECOND), "fatal", int(broken))
    return HEALTH


def behind_a_port(node, address):
    port = node.pci_folder("0000:00:03.0")
    node.mkdir(port)
    (node.root / node.pci_folder(address)[1:]).rename(node.root / port[1:] / address)
    node.link(f"/sys/bus/pci/devices/{address}", f"{port}/{address}")
    node.link(f"{port}/{address}/driver", "/sys/bus/pci/drivers/nvidia")
    return port


@twins("health.pcie-errors", clues=[SECOND, "0000:00:03.0/aer_dev_correctable"], warning=True)
def test_errors_at_the_ports_end_of_the_link(node, broken):
    aer(node, behind_a_port(node.healthy(), SECOND), "correctable", 90_000 if broken else 20)
    return HEALTH


@twins("health.pcie-generation", clues=[SECOND, "generation 3"], warning=True)
def test_a_slow_port_limits_the_link(node, broken):
    port = behind_a_port(node.healthy(gpus=4), SECOND)
    node.write(f"{port}/max_link_speed", "8.0 GT/s PCIe\n" if broken else "32.0 GT/s PCIe\n")
    return HEALTH


@twins("health.pcie-generation", warning=True)
def test_two_gpus_may_have_different_slots(node, broken):
    node.healthy(gpus=3 if broken else 2).nvml(without=["nvmlDeviceGetMaxPcieLinkGeneration"])
    node.write(f"{node.pci_folder(SECOND)}/max_link_speed", "2.5 GT/s PCIe\n")
    return HEALTH


@pytest.mark.parametrize(
    "line",
    [
        "nvidia {}: PCIe Bus Error: severity=Corrected, type=Data Link Layer, (Receiver ID)",
        "pcieport 0000:00:03.0: AER: Multiple Correctable error message received from {}",
    ],
)
@twins("health.pcie-errors", clues=[SECOND, "kernel log"], warning=True)
def test_a_storm_in_the_log(node, broken, line):
    node.healthy()
    for number in range(150):
        node.log(line.format("0000:77:00.0"), seconds=number)  # a disk's
    for number in range(30):
        node.log(line.format(SECOND), seconds=200 + number * (5 if broken else 60))
    return HEALTH


@twins("health.host-memory", clues=["mc1/ue_count: 3"], warning=True)
def test_host_memory_in_sysfs(node, broken):
    node.healthy().write("/sys/devices/system/edac/mc/mc1/ue_count", f"{3 * broken}\n")
    node.write("/sys/devices/system/edac/mc/mc1/ce_count", "40\n")
    return HEALTH


@twins("health.host-memory", clues=["DIMM#0"], warning=True)
def test_host_memory_in_the_log(node, broken):
    node.healthy().log(f"EDAC MC0: 1 {'UE' if broken else 'CE'} memory read error on Chan#1_DIMM#0 (page:0x0)")
    return HEALTH


def xid(node, number, text, **when):
    node.log(f"NVRM: Xid (PCI:0000:28:00): {number}, {text}", **when)


@pytest.mark.parametrize("number", [92, 94])
@twins("health.xid-flood", clues=[SECOND, "5 times"], warning=True)
def test_xid_flood(node, broken, number):
    node.healthy()
    for _ in range(4 + broken):
        xid(node, number, "pid=7, name=job, Contained: SM (0x1). RST: No, D-RST: No")
        for channel in range(8):
            xid(node, 94, f"pid=7, name=job, Ch {channel:08x}")
    return HEALTH


@twins("health.xid-flood", warning=True)
def test_a_flood_ages(node, broken):
    node.healthy().write("/proc/uptime", f"{UPTIME if broken else WEEK}.00 1.00\n")
    for _ in range(300):
        xid(node, 92, "High single-bit ECC error rate")
    return HEALTH


def crash(node, pid, name, units, error="Illegal Instruction Encoding", **when):
    for unit in units:
        text = f"pid={pid}, name={name}, Graphics SM Warp Exception on (GPC 1, TPC {unit}, SM 0): {error}"
        xid(node, 13, text, **when)


UNKNOWN = ("'<unknown>'", "<unknown>")
CRASHES = {
    "two programs": (True, [(1, "a", [3]), (2, "b", [3])]),
    "three jobs of one name": (True, [(pid, "python3", [3]) for pid in (1, 2, 3)]),
    "jobs that the driver does not name": (True, [(*UNKNOWN, [3])] * 3),
    "a flood of one job does not hide the other": (True, [(1, "a", [3]), (2, "b", [3] * 300)]),
    "one job": (False, [(1, "a", [3] * 9)]),
    "each on another unit": (False, [(pid, f"job{pid}", [pid]) for pid in range(1, 6)]),
    "each on all units": (False, [(pid, f"job{pid}", range(6)) for pid in range(1, 6)]),
    "two of many meet": (False, [(pid, f"job{pid}", [pid % 6]) for pid in range(1, 8)]),
    "a bug that is tried again": (False, [(pid, "a", [0], "Out Of Range Address") for pid in range(1, 6)]),
}


@pytest.mark.parametrize("case", CRASHES)
def test_which_crashes_blame_a_unit(node, case):
    blamed, crashes = CRASHES[case]
    node.healthy()
    for number, arguments in enumerate(crashes):
        crash(node, *arguments, seconds=100 * number)
    assert validate(node, "--only", "health.repeated-xids").warning_codes == ["health.compute-unit"] * blamed


@twins("health.compute-unit", clues=[SECOND, "GPC 1, TPC 3", "2 jobs"], warning=True)
def test_compute_unit(node, broken):
    crash(node.healthy(), 1, "a", [3])
    crash(node, 2, "b", [3 if broken else 4])
    return HEALTH


def test_a_driver_that_lacks_the_queries_passes_none_of_these_checks(node):
    absent = ["nvmlDeviceGetEnforcedPowerLimit", "nvmlDeviceGetPcieReplayCounter", "nvmlDeviceGetSerial"]
    node.healthy().nvml(without=absent)
    outcome = validate(node, "--only", "health,driver.nvml")
    assert (outcome.status, outcome.warnings) == (0, []), outcome
    for check in ("power-limit", "pcie-errors", "host-memory"):
        assert outcome.check(f"health.{check}")["status"] == "skipped"
    assert outcome.report["inventory"]["gpus"][0]["serial"] is None


def test_inventory(node):
    node.healthy(model=A100).nvml(nvlinks=12, nvlinks_down=1, pcie_replays=150, pcie_generation=1, remapped_rows=2)
    gpu = validate(node, "--only", "driver.nvml").report["inventory"]["gpus"][1]
    expected = {"serial": "1650000000001", "vbios": "90.04.B4.00.04", "power_limit_watts": 300, "nvlinks_up": 11}
    assert gpu.items() >= (expected | {"pcie_generation": 4, "pcie_width": 16}).items()
    assert gpu["counters"].items() >= {"pcie_replays": 150, "remapped_rows_uncorrected": 2}.items()


def test_the_kernels_counters_are_in_the_metrics(node, tmp_path):
    aer(node.healthy(), node.pci_folder(SECOND), "correctable", 7)
    node.write("/sys/devices/system/edac/mc/mc0/ue_count", "3\n")
    validate(node, *HEALTH, "--textfile", tmp_path / "metrics")
    metrics = (tmp_path / "metrics").read_text()
    assert f'{{counter="aer_correctable",node="gpu-7",subject="gpu {SECOND}"}} 7.0' in metrics
    assert '{counter="host_memory_uncorrected",node="gpu-7",subject="node"} 3.0' in metrics


def replayed(tmp_path, text):
    (tmp_path / "smi.txt").write_text(text)
    return validate(None, "--replay", tmp_path / "smi.txt")


@pytest.mark.parametrize(
    ("counts", "warned"), [([150, 174, 106], 0), ([150, 20_000, 106], 1), ([9000] * 3, 0), ([900_000], 1)]
)
def test_without_an_uptime_replays_are_judged_by_peers_or_by_a_week(tmp_path, counts, warned):
    first, *rest = nvidia_files.smi_text(len(counts)).split("    PCI\n")
    lines = [f"    PCI\n        Replays Since Reset  : {n}\n{part}" for n, part in zip(counts, rest, strict=True)]
    assert replayed(tmp_path, first + "".join(lines)).warning_codes == ["health.pcie-errors"] * warned


@pytest.mark.parametrize(
    ("section", "line"), [("GPU Power Readings", "Current Power Limit"), ("Power Readings", "Enforced Power Limit")]
)
def test_a_power_limit_in_nvidia_smis_output(tmp_path, section, line):
    lines = f"{line}  : 100.00 W", "Default Power Limit  : 150.00 W"
    outcome = replayed(tmp_path, nvidia_files.with_section(nvidia_files.smi_text(), section, *lines))
    assert "100 W of 150 W" in outcome.finding("health.power-limit")["evidence"][0]


@pytest.mark.parametrize("load", ["0 %", "100 %", None])
def test_heat_in_nvidia_smis_output_counts_only_if_it_shows_no_load(tmp_path, load):
    text = nvidia_files.with_section(nvidia_files.smi_text(), "Temperature", "GPU Current Temp  : 84 C")
    if load:
        text = nvidia_files.with_section(text, "Utilization", f"Gpu  : {load}")
    assert replayed(tmp_path, text).warning_codes == ["health.hot-at-idle"] * (load == "0 %")


@pytest.mark.parametrize("entry_size", [24, 32])
def test_process_ids_are_read_in_each_layout_and_names_lose_their_arguments(node, tmp_path, entry_size):
    node.healthy().nvml(processes={1: 3}, graphics_processes={1: 1}, process_entry_size=entry_size)
    run_main("capture", tmp_path / "capture.json.gz", "--host-root", node.root, "--only", "driver.nvml")
    facts = open_replay(str(tmp_path / "capture.json.gz")).facts
    survey = next(entry["value"] for label, entry in facts.items() if "nvml_survey" in label)
    running = [(each["pid"], each["name"], each["graphics"]) for each in survey["gpus"][1]["instances"][0]["running"]]
    assert running == [(pid, f"job{pid}", pid == 8000) for pid in (7000, 7001, 7002, 8000)]

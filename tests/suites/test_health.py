import pytest

from tests.support.node import A100, H100, T4
from tests.support.twins import twins

SECOND = "0000:28:00.0"
NAMED = r"GPU 1 \(0000:28:00.0, GPU-c0ffee00-1d2e-4f30-9a4b-000000000002\)"


def xid(node, number, text="pid=4412, name=python3, Ch 00000008", **when):
    node.log(f"NVRM: Xid (PCI:0000:28:00): {number}, {text}", **when)


def nvml_twins(code, bad, good, model=A100, clues=(), warning=False, **both):
    """GPU 1 has the `bad` values, and in the twin the `good` ones."""

    @twins(code, clues=[NAMED, *clues], warning=warning)
    def test(node, broken):
        values = {key: {1: value} for key, value in (bad if broken else good).items()}
        node.healthy(model=model).nvml(**both, **values)

    return test


test_ecc = nvml_twins("health.ecc-errors", {"ecc_errors": 1}, {"ecc_lifetime": 9, "ecc_corrected": 9})
test_remap_failed = nvml_twins("health.memory-worn-out", {"remap_failed": 1, "ecc_errors": 2}, {"remapped_rows": 8})
test_pages_used_up = nvml_twins("health.memory-worn-out", {"retired_pages": 63}, {"retired_pages": 62}, T4)
test_remap_pending = nvml_twins("health.pending-remap", {"remap_pending": 1, "recovery_action": 1}, {})
test_retirement = nvml_twins("health.pending-retirement", {"retirement_pending": 1}, {}, T4, warning=True)
test_many_rows = nvml_twins("health.memory-wearing", {"remapped_rows": 512}, {"remapped_rows": 511}, warning=True)
test_many_pages = nvml_twins("health.memory-wearing", {"retired_pages": 60}, {"retired_pages": 59}, T4, warning=True)
test_sram = nvml_twins("health.memory-wearing", {"sram_exceeded": 1}, {}, clues=["SRAM"], warning=True)
test_inforom = nvml_twins(
    "health.inforom-corrupt", {"nvmlDeviceValidateInforom": 14}, {"nvmlDeviceValidateInforom": 3}, warning=True
)
test_recovery = nvml_twins("health.recovery-action", {"recovery_action": 2}, {}, clues=["reboot"])
test_unanswered = nvml_twins(
    "health.unanswered-query", {"nvmlDeviceGetTemperature": 999}, {"nvmlDeviceGetTemperature": 3}, warning=True
)
test_slowdown = nvml_twins(
    "health.slowdown", {"clock_events": 0x48}, {"clock_events": 0x117}, clues=["thermal"], warning=True
)
test_nvlink = nvml_twins("health.nvlink-down", {"nvlinks_down": 2}, {}, clues=["0, 1"], warning=True, nvlinks=12)
test_prohibited = nvml_twins("health.prohibited-mode", {"compute_mode": 2}, {"compute_mode": 3})
test_mig_empty = nvml_twins("health.mig-empty", {"mig": 1}, {"mig_instances": 2}, warning=True)
test_mig_pending = nvml_twins("health.mig-pending", {"mig_pending": 1}, {}, warning=True)
test_licence = nvml_twins("health.vgpu-unlicensed", {"licensed": 0}, {}, warning=True, virtualization=2)


@twins("health.nvlink-down")
def test_a_pcie_card_needs_no_bridge(node, broken):
    model = H100 if broken else H100._replace(name="NVIDIA H100 PCIe")
    node.healthy(model=model, gpus=3).nvml(nvlinks=12, nvlinks_down={2: 12}, fabric_state=3 if broken else 0)


@twins("health.pcie-width", warning=True, clues=[NAMED, "x8, not x16"])
def test_narrow_link_unless_the_slot_is(node, broken):
    node.healthy().write(f"{node.pci_folder(SECOND)}/current_link_width", "8\n")
    node.write("/sys/devices/pci0000:00/max_link_width", "16\n" if broken else "8\n")


@pytest.mark.parametrize("sign", ["sysfs", "generation", "performance state"])
@twins("health.pcie-width", warning=True)
def test_an_idle_link_may_be_narrow(node, broken, sign):
    node.healthy().write(f"{node.pci_folder(SECOND)}/current_link_width", "8\n")
    if not broken and sign == "sysfs":
        node.write(f"{node.pci_folder(SECOND)}/current_link_speed", "2.5 GT/s PCIe\n")
    if not broken and sign == "generation":
        node.nvml(pcie_generation=1)
    if not broken and sign == "performance state":
        node.nvml(performance_state=8)
    return ["--only", "health.pcie"]


@pytest.mark.parametrize("code", [4, 999])
@pytest.mark.parametrize(
    ("check", "query"),
    [
        ("health.ecc", "nvmlDeviceGetTotalEccErrors"),
        ("health.spare-memory", "nvmlDeviceGetRemappedRows"),
        ("health.compute-mode", "nvmlDeviceGetComputeMode"),
    ],
)
def test_a_refused_or_failed_query_is_not_good_news(node, validate, check, query, code):
    node.healthy(model=A100).nvml(**{query: {1: code}})
    outcome = validate(node, "--only", check)
    assert (outcome.status, outcome.check(check)["subjects"]) == (3, ["gpu 0000:1a:00.0"]), outcome
    assert f"{query} returned {code}" in outcome.check(check)["reason"]


def test_what_mig_hides_is_neither_passed_nor_undecided(node, validate):
    node.healthy(model=A100).nvml(mig_instances=1, nvmlDeviceGetTotalEccErrors=4)
    outcome = validate(node, "--only", "health")
    assert outcome.status == 0, outcome
    for check in ("health.ecc", "health.spare-memory"):
        assert outcome.check(check)["status"] == "skipped"
        assert "MIG" in outcome.check(check)["reason"]


def test_hidden_mig_instances_are_not_missing_ones(node, validate):
    node.healthy(model=A100).nvml(mig_instances=1, nvmlDeviceGetMigDeviceHandleByIndex=4)
    assert validate(node, "--only", "health.mig").warning_codes == []


def test_one_memory_fault_is_one_cause_and_two_gpus_are_two(node, validate):
    node.healthy(model=A100).nvml(ecc_errors=1, remap_pending={1: 1}, recovery_action={1: 1})
    xid(node, 48, "An uncorrectable double bit error (DBE) has been detected")
    outcome = validate(node, "--only", "health")
    assert outcome.codes == ["health.ecc-errors"] * 2
    assert "48, An uncorrectable" in outcome.causes[1]["evidence"][-1]


@twins("health.nvlink-down", warning=True, clues=["Every NVLink is down on 4 GPUs"])
def test_a_board_without_switches_has_links_up_unless_it_is_virtual(node, broken):
    node.healthy(model=A100, gpus=4).nvml(nvlinks=12, nvlinks_down=12, virtualization=0 if broken else 1)
    return ["--only", "health"]

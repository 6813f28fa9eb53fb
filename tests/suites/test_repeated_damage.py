"""The sweep for "more damage never passes", with one fault on 1 to N devices: k + 1 is never milder than k."""

import pytest

from gpuvalidate.fleet.summary import summarize
from gpuvalidate.suites.load.speeds import SLOWER_THAN_PEERS, best_of
from tests.support import measured
from tests.support.command import validate
from tests.support.history import remove_gpu
from tests.support.network import add_adapters, port_down
from tests.support.node import B200, H100

SILENT, WARNS, FAILS = range(3)
DEVICES = 4


def severity(node, only):
    outcome = validate(node, "--only", only)
    assert outcome.status in (0, 1), outcome
    if outcome.causes:
        return FAILS
    return WARNS if outcome.warnings else SILENT


def assert_never_milder(results):
    """`results` are those for 0, 1, 2 ... damaged devices."""
    assert results[0] == SILENT < results[1], results
    assert results == sorted(results), results


def in_adapter(file, text):
    return lambda node, index: node.write(f"/sys/class/infiniband/mlx5_{index}/{file}", f"{text}\n")


def down(node, index):
    port_down(node, f"/sys/class/infiniband/mlx5_{index}/ports/1")


def without_rdma_device(node, index):
    node.remove(f"/sys/class/infiniband/mlx5_{index}")


def dead(node, index):
    down(node, index)
    node.log(f"mlx5_core 0000:e{index}:00.0: device's health compromised - reached miss count")


# The damage, the link layer, and how many adapters stay sound: with none, no peer could show this fault.
ADAPTER_FAULTS = {
    "down": (down, "InfiniBand", 0),
    "roce down": (down, "Ethernet", 0),
    "no subnet manager": (in_adapter("ports/1/state", "2: INIT"), "InfiniBand", 0),
    "slow": (in_adapter("ports/1/rate", "100 Gb/sec (4X EDR)"), "InfiniBand", 0),
    "roce slow": (in_adapter("ports/1/rate", "200 Gb/sec (4X HDR)"), "Ethernet", 1),
    "narrow": (in_adapter("device/current_link_width", 8), "InfiniBand", 0),
    "old firmware": (in_adapter("fw_ver", "28.39.1002"), "InfiniBand", 1),
    "no rdma device": (without_rdma_device, "Ethernet", 0),
    "dead": (dead, "InfiniBand", 0),
}


@pytest.mark.parametrize("fault", ADAPTER_FAULTS)
def test_adapters(node, fault):
    damage, layer, sound = ADAPTER_FAULTS[fault]
    add_adapters(node.healthy(), DEVICES, layer=layer)
    results = [severity(node, "network")]
    for index in range(DEVICES - sound):
        damage(node, index)
        results.append(severity(node, "network"))
    assert_never_milder(results)


# The model, the stand-in's behaviour with its sound and its damaged value, and how many GPUs stay sound.
GPU_FAULTS = {
    "no nvlink": (B200, "nvlinks_down", 0, 18, 0),
    "some nvlinks": (H100, "nvlinks_down", 0, 2, 0),
    "unlisted nvlinks": (B200, "nvlinks", 18, 0, 1),
    "generation": (H100, "pcie_max_generation", 4, 3, 1),
    "imex": (B200, "recovery_action", 0, 5, 0),
    "ecc": (H100, "ecc_errors", 0, 1, 0),
}


@pytest.mark.parametrize("fault", GPU_FAULTS)
def test_gpus(node, fault):
    model, behaviour, good, bad, sound = GPU_FAULTS[fault]
    node.healthy(model=model, gpus=DEVICES)
    results = []
    for count in range(DEVICES - sound + 1):
        values = dict(enumerate([bad] * count + [good] * (DEVICES - count)))
        node.nvml(**{"nvlinks": 18, behaviour: values})
        results.append(severity(node, "health"))
    assert_never_milder(results)


def test_gpus_that_leave_a_board(node):
    node.healthy(model=H100, gpus=8).nvswitches()
    results = [severity(node, "health.board")]
    while node.gpus > 1:
        remove_gpu(node)
        results.append(severity(node, "health.board"))
    assert_never_milder(results)


@pytest.mark.parametrize("slow", range(7))
def test_gpus_under_load(slow):
    others = [50] * slow + [100] * (7 - slow)
    assert (1 - SLOWER_THAN_PEERS) * best_of(others, SLOWER_THAN_PEERS) > 50


def at_half_speed(report):
    for gpu in range(8):
        measured.scale(report, gpu, 0.5)


NODE_FAULTS = {
    "half speed": at_half_speed,
    "one slow slot": lambda report: measured.scale(report, 3, 0.85),
    "seven gpus": lambda report: report.inventory.update(gpu_count=7),
    "nvlinks": lambda report: report.inventory["gpus"][0].update(nvlinks_up=16),
    "power": lambda report: report.inventory["gpus"][0].update(power_limit_watts=350),
    "port down": lambda report: report.inventory["adapters"][0]["ports"][0].update(state="DOWN"),
    "port slow": lambda report: report.inventory["adapters"][0]["ports"][0].update(rate=200),
}


@pytest.mark.parametrize("fault", NODE_FAULTS)
def test_nodes_of_a_fleet(fault):
    """Exactly the damaged nodes are outliers, as long as two are sound."""
    reports = measured.nodes(12)
    for count, report in enumerate(reports[:-2], 1):
        NODE_FAULTS[fault](report)
        assert {each.node for each in summarize(reports).outliers} == {each.node for each in reports[:count]}

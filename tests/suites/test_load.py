"""Each planted fault is caught by the shipped kernels, which the stand-in for libcuda interprets."""

import pytest

from tests.support.load import ONE_ROUND, ONLY_LOAD, add_rdma_adapter, install_nccl, log_under_load, once_loaded
from tests.support.twins import twins

SECOND = "0000:28:00.0"
OFFSET = 0x80010  # within the tested memory


def planted(broken, **behaviour):
    """The behaviour for a broken node, and none for its twin."""
    if broken:
        return behaviour
    return {}


@twins("load.memory-corrupt", clues=[SECOND, "address: 0x20000080010 ", "0x0000000001000000"], workload=True)
def test_a_stuck_bit(node, broken):
    node.healthy().cuda(**planted(broken, stuck_bit={1: OFFSET + 3}))
    return ONE_ROUND


@twins("load.memory-corrupt", clues=["cells: 1;", "address: 0x10000040010 "], workload=True)
def test_two_addresses_on_one_cell(node, broken):
    node.healthy(gpus=1).cuda(**planted(broken, shared_cell=OFFSET))
    return ONLY_LOAD


@twins("load.memory-corrupt", clues=["address: 0x10000080010 "], workload=True)
def test_a_bit_that_flips_only_once_the_gpu_is_hot(node, broken):
    node.healthy(gpus=1).cuda(**planted(broken, fading_bit=OFFSET))
    return ONLY_LOAD


@pytest.mark.parametrize("unit", ["fp32", "tensor"])
@twins("load.wrong-result", clues=["0000:1a:00.0", "on SM 3$|on SM 3\n", r"SM 3 got \d+ sums wrong"], workload=True)
def test_one_bad_sm(node, broken, unit):
    node.healthy(gpus=1).cuda(**planted(broken, **{f"bad_{unit}_sm": 3}))
    return ONLY_LOAD


@twins("load.wrong-result", clues=["on SM 3$|on SM 3\n", "fp32: in 3 of its warps, SM 3 disagrees"], workload=True)
def test_an_sm_that_loses_the_last_bit_of_a_factor(node, broken):
    node.healthy(gpus=1).cuda(sm=60, sms=3, **planted(broken, stuck_operand_sm=3, stuck_operand="0 0 0"))
    return ONLY_LOAD


@twins("load.memory-corrupt", clues=["bits that differ: 0x0000000000000001"], workload=True)
def test_memory_that_errs_only_while_the_sms_compute(node, broken):
    node.healthy(gpus=1).cuda(**planted(broken, wrong_while_computing=1))
    return ONLY_LOAD


@pytest.mark.parametrize("fault", ["corrupt_download", "lost_upload"])
@twins("load.copy-corrupt", clues=["between the host and GPU 0"], workload=True)
def test_a_corrupt_host_copy(node, broken, fault):
    node.healthy(gpus=1).cuda(**planted(broken, **{fault: 1}))
    return ONLY_LOAD


@twins("load.peer-copy-corrupt", clues=[f"{SECOND}.* and its peers", "GPU 2 to GPU 1: wrong"], workload=True)
def test_a_corrupt_peer_copy(node, broken):
    node.healthy(gpus=3).cuda(sm=60, **planted(broken, corrupt_peer_copy={1: 4}))
    return ONLY_LOAD


@twins("load.hang", clues=["GPU 0", "cuEventSynchronize in the host copies: no answer"], workload=True)
def test_a_hang(node, broken):
    """The other GPU does not wait for its turn for ever."""
    node.healthy().cuda(sm=60, **planted(broken, cuEventSynchronize={0: "hang"}))
    return [*ONLY_LOAD, "--probe-timeout", "3s"]


@twins("load.failed", clues=["uncorrectable ECC", "in the fp32 arithmetic returned 214"], workload=True)
def test_an_error_under_load(node, broken):
    node.healthy(gpus=1).cuda(**planted(broken, under_load=214))
    return ONLY_LOAD


@twins("load.slow", clues=[SECOND, "fp32: 5.1e-05 TFLOPS; the best of 2 others is 6e-05"], warning=True, workload=True)
def test_a_gpu_that_is_slower_than_its_peers(node, broken):
    node.healthy(gpus=3).cuda(sm=60, fp32_mflops={1: 51 if broken else 57})
    return ONLY_LOAD


@twins("load.slow", clues=["host-to-device: 6 GB/s; its link, Gen4 x16, carries 31.5"], warning=True, workload=True)
def test_a_slow_host_link(node, broken):
    node.healthy(gpus=1).cuda(host_gbs=6 if broken else 20)
    return ONLY_LOAD


@twins("load.slow", clues=["memory-bandwidth: 120 GB/s.* allow 320"], warning=True, workload=True)
def test_slow_memory(node, broken):
    node.healthy(gpus=1).cuda(memory_gbs=120 if broken else 200)
    return ONLY_LOAD


@twins("load.slow", clues=["GPU 0 to GPU 2: 100 GB/s; like pairs have 200"], warning=True, workload=True)
def test_one_slow_nvlink(node, broken):
    """Over PCIe, one pair may well be slower than the others."""
    node.healthy(gpus=3).cuda(sm=60, slow_link_to={0: 2}, nvlink=broken)
    return ONLY_LOAD


def plug_into(node, lanes, speed):
    node.write("/sys/devices/pci0000:00/max_link_width", f"{lanes}\n")
    node.write("/sys/devices/pci0000:00/max_link_speed", f"{speed} GT/s PCIe\n")


@twins("load.pcie-link", clues=["Gen3 x8, not Gen4 x16"], warning=True, workload=True)
def test_a_link_below_its_slot(node, broken):
    node.healthy(gpus=1).nvml(pcie_width=8, pcie_generation=3)
    node.cuda(host_gbs=6)
    if broken:
        plug_into(node, 16, "16.0")
    else:
        plug_into(node, 8, "8.0")
    return ONLY_LOAD


@twins("load.pcie-link", clues=[SECOND, "Gen4 x8, not Gen4 x16"], warning=True, workload=True)
def test_a_link_below_its_peers_where_the_slot_is_hidden(node, broken):
    node.healthy(gpus=3).nvml(pcie_width={1: 8} if broken else 8)
    node.cuda(sm=60, host_gbs=12)
    return ONLY_LOAD


@twins("load.pcie-replays", clues=["400 replays"], warning=True, workload=True)
def test_replays(node, broken):
    node.healthy(gpus=1).nvml(pcie_replays=once_loaded(node, 1000, 1400 if broken else 1002))
    return ONLY_LOAD


@twins("load.slowdown", clues=["hardware thermal slowdown", "91 C"], warning=True, workload=True)
def test_heat_that_shows_only_under_load(node, broken):
    node.healthy(gpus=1)
    events = once_loaded(node, 1, 0x40 if broken else 0x4)
    node.nvml(clock_events=events, temperature=once_loaded(node, 35, 91))
    return ONLY_LOAD


@twins("load.low-clock", clues=["at 345 of 1410 MHz"], fix="-rgc", warning=True, workload=True)
def test_a_low_clock_without_a_power_cap(node, broken):
    node.healthy(gpus=1).nvml(sm_clock=345, clock_events=0x2 if broken else 0x4)
    return ONLY_LOAD


@twins("load.ecc", clues=["new uncorrectable ECC errors: 2"], workload=True)
def test_a_new_uncorrectable_error(node, broken):
    """An older one is for the health validator."""
    node.healthy(gpus=1).nvml(ecc_errors=once_loaded(node, 1, 3 if broken else 1))
    return ONLY_LOAD


@twins("load.xid", clues=["Xid 119"], workload=True)
def test_a_serious_xid_under_load(node, broken):
    """An earlier one is for the health validator."""
    message = "NVRM: Xid (PCI:0000:1a:00): 119, Timeout waiting for RPC from GSP"
    node.healthy(gpus=1).log(message)
    if broken:
        log_under_load(node, message)
    return ONLY_LOAD


def test_an_xid_under_load_asks_for_a_reboot_where_a_reset_would_not_clear_it(node, validate):
    node.healthy(gpus=1).nvml(without=["nvmlDeviceGetFieldValues"])
    log_under_load(node, "NVRM: Xid (PCI:0000:1a:00): 119, Timeout waiting for RPC from GSP")
    assert validate(node, *ONLY_LOAD).finding("load.xid")["action"] == "reboot"


@twins("load.xid-logged", clues=["Xid 92"], warning=True, workload=True)
def test_a_lesser_xid_under_load(node, broken):
    """The twin's is about another GPU."""
    node.healthy(gpus=1)
    log_under_load(node, f"NVRM: Xid (PCI:0000:{'1a' if broken else '28'}:00): 92, High single-bit ECC error rate")
    return ONLY_LOAD


@pytest.mark.parametrize("way", [0, 1], ids=["own-links", "rdma"])
@twins("load.all-reduce-wrong", clues=["GPU 1: wrong"], workload=True)
def test_an_all_reduce_that_loses_one_gpus_numbers(node, broken, way):
    node.healthy().cuda(sm=60)
    install_nccl(node, **planted(broken, lost_ranks={way: 1}))
    add_rdma_adapter(node)
    return ONLY_LOAD


@twins("load.rdma-error", clues=["ncclAllReduce returned 6.*completion with error 12"], warning=True, workload=True)
def test_adapters_that_do_not_reach_each_other(node, broken):
    node.healthy().cuda(sm=60)
    install_nccl(node, async_error={1: 6}, last_error="NET/IB : Got completion with error 12")
    add_rdma_adapter(node, "4: ACTIVE" if broken else "1: DOWN")
    return ONLY_LOAD

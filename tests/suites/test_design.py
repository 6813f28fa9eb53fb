"""Hardware is held to its design and its best peers. Sound layouts stay silent, and a site can accept its own."""

import msgspec
import pytest

from gpuvalidate.gate.proof import flaws_after
from gpuvalidate.report.model import Report
from tests.support.command import run_main, validate
from tests.support.history import DAY, at, reboot, remove_gpu
from tests.support.network import adapter, behind_a_switch, port_down, port_up
from tests.support.node import A100, B200, H100, V100
from tests.support.twins import twins

from .test_fabric import MANAGER, hgx
from .test_network import ports_of, said

DOWN = "network.port-down"


@pytest.fixture
def state(tmp_path):
    return ["--state-dir", tmp_path / "state"]


def second_ports(node):
    return [adapter(node, 8 + card, address=f"0000:e{card}:00.1") for card in range(4)]


def test_only_the_first_ports_of_cards_without_any_link_warn(node):
    first, second = ports_of(node), second_ports(node)
    for port in first:
        port_down(node, port)
    assert said(node) == []
    for port in second:
        port_down(node, port)
    assert said(node) == [DOWN] * 4


@pytest.mark.parametrize(("others", "warnings"), [(2, 3), (4, 0)])
def test_an_unused_kind_of_card_is_silent_beside_a_more_numerous_one(node, others, warnings):
    ports_of(node, others)
    for index in (7, 8, 9):
        port_down(node, adapter(node, index, board="OTHER"))
    assert said(node) == [DOWN] * warnings


@pytest.mark.parametrize(("down", "expected", "codes"), [(2, 3, []), (4, 0, []), (1, 4, [DOWN])])
def test_expect_ports_accepts_a_layout_but_no_storage_port_stands_in(node, down, expected, codes):
    for port in ports_of(node)[:down]:
        port_down(node, port)
    adapter(node, 9, board="STORAGE")
    assert said(node, "--expect-ports", expected) == codes


def test_accept_takes_a_layout_as_it_is_and_no_later_damage(node, state):
    ports = ports_of(node)
    port_down(node, ports[0])
    node.write(f"{ports[1]}/rate", "200 Gb/sec (4X HDR)\n")
    node.write("/sys/class/infiniband/mlx5_1/device/current_link_width", "8\n")
    node.write("/sys/class/infiniband/mlx5_1/fw_ver", "28.39.1002\n")
    assert len(said(node, *state)) == 4
    assert run_main("accept", *state).status == 0
    assert said(at(node, 3 * DAY), *state) == []
    assert said(reboot(node, 2 * DAY), *state) == []
    node.write("/sys/class/infiniband/mlx5_1/device/current_link_width", "4\n")
    port_up(node, ports[0])
    assert said(node, *state) == ["network.pcie-link"]
    port_down(node, ports[0])
    assert DOWN in said(node, *state)


def test_ports_that_all_became_slower_are_found_by_the_history(node, state):
    ports = ports_of(node)
    said(node, *state)
    for port in ports:
        node.write(f"{port}/rate", "200 Gb/sec (2X NDR)\n")
    assert said(node) == []
    for _ in range(2):
        assert said(node, *state) == ["network.port-slow"] * 4


def test_one_fast_rail_shows_the_others_slow(node):
    for rail, port in enumerate(ports_of(node)[1:], 2):
        node.write(f"{port}/sm_lid", f"{rail:#x}\n")
        node.write(f"{port}/rate", "200 Gb/sec (4X HDR)\n")
    assert said(node) == ["network.port-slow"] * 3


@pytest.mark.parametrize(("lanes_of_the_slot", "codes"), [(8, []), (16, ["network.pcie-link"])])
def test_an_adapter_is_held_to_its_slot(node, lanes_of_the_slot, codes):
    ports_of(node)
    [slot] = behind_a_switch(node, ["0000:e1:00.0"], control=0)
    node.write(f"{node.pci_folder(slot)}/max_link_width", f"{lanes_of_the_slot}\n")
    node.write("/sys/class/infiniband/mlx5_1/device/current_link_width", "8\n")
    assert said(node) == codes


@twins("network.firmware-timeouts", clues=["mlx5_1", "2 in the last 24 hours"], warning=True)
def test_commands_time_out_again(node, broken):
    ports_of(node)
    for _ in range(2 if broken else 1):
        node.log("mlx5_core 0000:e1:00.0: ACCESS_REG(0x805) timeout. Will cause a leak of a command resource")


def as_a_guest(node):
    node.write("/proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu hypervisor\n")


@twins("health.board-incomplete", clues=["8 GPUs", "shows 7", "4 NVSwitches"], fix="--expect-gpus 7")
def test_a_board_with_seven_gpus(node, broken):
    hgx(node, True)
    remove_gpu(node)
    if not broken:
        as_a_guest(node)


def test_a_b200_board_is_known_by_its_fabric_manager(node):
    node.healthy(model=B200, gpus=7)
    assert validate(node, "--only", "health.board").check("health.board")["status"] == "skipped"
    node.process(900, MANAGER)
    assert validate(node, "--only", "health.board").codes == ["health.board-incomplete"]
    node.nvml(virtualization=1)
    assert validate(node, "--only", "health.board").codes == []


def test_a_missing_gpu_is_one_cause_and_can_be_accepted(node, state):
    only = ["--only", "health.board,driver.remembered-gpus"]
    node.healthy(model=H100, gpus=8).nvswitches()
    validate(node, *only, *state)
    remove_gpu(node)
    assert validate(node, *only, *state).codes == ["driver.gpu-missing"]
    assert validate(node, *only, "--expect-gpus", 8).codes == ["driver.gpu-count"]
    assert validate(node, *only, "--expect-gpus", 7).codes == []
    run_main("accept", *state)
    assert validate(node, *only, *state).codes == []


@twins("health.nvlink-down", clues=["Every NVLink is down on GPU 3 "])
def test_a_b200_without_any_nvlink(node, broken):
    hgx(node, True, B200, manager="570.124.06", version="570.124.06")
    node.nvml(fabric_state=3, nvlinks=18, nvlinks_down={3: 18 if broken else 0})
    return ["--only", "health"]


@twins("health.recovery-action", clues=["Fabric memory is off on 2 GPUs"], fix="end the jobs.*restart nvidia-imex")
def test_the_imex_domain_needs_recovery(node, broken):
    node.healthy(model=H100).nvml(recovery_action=5 if broken else 0)
    node.log("NVRM: Xid (PCI:0000:1a:00): 154, GPU recovery action changed to 0x5 (Recover IMEX Domain)")
    return ["--only", "health"]


@pytest.mark.parametrize("model", [V100, H100, B200], ids=["older call", "fields", "fields of Blackwell"])
@twins("health.nvlink-errors", clues=["GPU 1 ", "errors grew by 500"], warning=True)
def test_nvlink_errors_grow(node, state, broken, model):
    args = ["--only", "health.nvlink-errors", *state]
    at(node.healthy(model=model, version="570.124.06"), DAY).nvml(nvlinks=6, nvlink_errors=90_000)
    assert validate(node, *args).check("health.nvlink-errors")["status"] == "passed"
    at(node, DAY + 300).nvml(nvlinks=6, nvlink_errors={0: 90_000, 1: 90_500 if broken else 90_003})
    return args


def test_one_nvlink_recovery_warns_unless_the_node_is_starting(node, state):
    node.healthy(model=A100, gpus=1)
    for uptime, count, warnings in [(60, 0, 0), (120, 3, 0), (DAY, 4, 1)]:
        at(node, uptime).nvml(nvlinks=12, nvlink_recoveries=count)
        assert len(validate(node, "--only", "health.nvlink-errors", *state).warnings) == warnings


def test_nvlink_counters_that_are_refused_do_not_pass(node, state):
    node.healthy(model=A100).nvml(nvlinks=12, nvlink_field_code=4)
    assert validate(node, "--only", "health", *state).check("health.nvlink-errors")["unchecked"]


def flaws(node, earlier, *args):
    return flaws_after(earlier, msgspec.convert(validate(node, *args).report, Report), now=0)


def test_a_lone_port_that_has_its_lanes_back_reopens_the_node(node):
    args = ("--only", "network.rates", "--strict")
    [port] = ports_of(node, 1)
    node.write(f"{port}/rate", "100 Gb/sec (1X NDR)\n")
    closed = flaws(node, [], *args)
    port_up(node, port)
    assert (len(closed), flaws(node, closed, *args)) == (1, [])


def test_a_guest_that_only_its_driver_gives_away_reopens_once_that_is_up(node):
    node.healthy(model=H100, gpus=4).nvswitches()
    node.nvml(init=9)
    closed = flaws(node, [], "--only", "health.board")
    node.nvml(virtualization=1)
    assert (len(closed), flaws(node, closed, "--only", "health.board")) == (1, [])


@pytest.mark.parametrize(("gpus", "codes"), [("0,6", []), ("0,7", ["health.board-incomplete"])])
def test_an_incomplete_board_fails_whoever_asks_for_the_missing_gpu(node, gpus, codes):
    node.healthy(model=H100, gpus=7).nvswitches()
    assert validate(node, "--only", "health.board", "--gpus", gpus).codes == codes


def test_an_accepted_slow_port_that_was_repaired_is_held_to_its_new_rate(node, state):
    port = ports_of(node)[1]
    node.write(f"{port}/rate", "200 Gb/sec (4X HDR)\n")
    said(node, *state)
    run_main("accept", *state)
    assert said(node, *state) == []
    port_up(node, port)
    said(node, *state)
    node.write(f"{port}/rate", "200 Gb/sec (4X HDR)\n")
    assert said(node, *state) == ["network.port-slow"]


def test_one_timeout_of_an_uncabled_card_does_not_fail_a_node_with_active_ports(node):
    ports_of(node)
    port_down(node, adapter(node, 9, board="OTHER"))
    for code in ("network.firmware-timeouts", "network.firmware-dead"):
        node.log("mlx5_core 0000:e9:00.0: ACCESS_REG(0x805) timeout. Will cause a leak of a command resource")
        assert said(node) == [code]

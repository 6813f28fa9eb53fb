"""What --state-dir adds: ports that were up, ports that flap, and counters that grow."""

import shutil

import pytest

from tests.support.command import run_main, validate
from tests.support.history import reboot
from tests.support.network import add_adapters, interface, port_down, port_up, soft_roce
from tests.support.paths import STORED
from tests.support.tree import UPTIME
from tests.support.twins import twins

from .test_network import MISSED, ONLY

HOUR = 3600


class Runs:
    """Runs on one node that share a history."""

    def __init__(self, node, directory):
        self.node, self.directory, self.uptime = node, directory, UPTIME
        self.args = ["--state-dir", directory]

    def after(self, seconds):
        """Run that much later, and return the warnings' codes."""
        self.uptime += seconds
        self.node.write("/proc/uptime", f"{self.uptime}.00 1.00\n")
        outcome = validate(self.node, "--only", "network", *self.args)
        assert outcome.status in (0, 3), outcome
        return outcome.warning_codes

    def reboot(self):
        self.node.write("/proc/sys/kernel/random/boot_id", "5ec0d000-52aa-4c1e-8f63-d41c09e7a5b2\n")
        self.uptime = 0


@pytest.fixture
def runs(node, tmp_path):
    return Runs(node.healthy(), tmp_path / "state")


def test_a_lone_port_that_was_up_stays_reported_until_that_is_accepted(node, runs):
    [port] = add_adapters(node, 1)
    assert runs.after(0) == []
    port_down(node, port)
    node.write(f"{port}/counters/link_downed", "1\n")
    assert runs.after(60) == ["network.port-down"]
    runs.reboot()
    assert runs.after(HOUR) == ["network.port-down"]
    assert run_main("accept", "--state-dir", runs.directory).status == 0
    assert runs.after(60) == []


@twins("network.port-flapping", clues=["mlx5_0", "link_downed grew by 3"], warning=True)
def test_a_port_flaps_between_runs(node, runs, broken):
    [port] = add_adapters(node, 1)
    node.write(f"{port}/counters/link_downed", "40\n")
    assert runs.after(0) == []
    if broken:
        node.write(f"{port}/counters/link_downed", "43\n")
    return runs.args


def test_a_full_counter_does_not_hide_flapping(node, runs):
    [port] = add_adapters(node, 1)
    node.write(f"{port}/counters/link_downed", "255\n")
    for _ in range(3):
        assert runs.after(60) == []
        port_down(node, port)
        runs.after(60)
        port_up(node, port)
    assert runs.after(60) == ["network.port-flapping"]
    assert runs.after(24 * HOUR) == []


def test_links_may_bounce_at_a_reboot(node, runs):
    [port] = add_adapters(node, 1)
    runs.after(0)
    runs.reboot()
    port_down(node, port)
    runs.after(30)
    port_up(node, port)
    node.write(f"{port}/counters/link_downed", "2\n")
    assert runs.after(30) == []


def test_what_a_port_counts_as_the_node_starts_is_no_growth(node, runs):
    [port] = add_adapters(node, 1)
    runs.reboot()
    runs.after(60)
    node.write(f"{port}/counters/link_downed", "2\n")
    node.write(f"{port}/counters/symbol_error", "900\n")
    assert runs.after(60) == []
    assert runs.after(HOUR) == []
    node.write(f"{port}/counters/link_downed", "3\n")
    assert runs.after(60) == ["network.port-flapping"]


def test_a_roce_port_flaps(node, runs):
    add_adapters(node, 1, layer="Ethernet")
    interface(node, "mlx5_0", "eth0", carrier_changes=6)
    assert runs.after(0) == []
    interface(node, "mlx5_0", "eth0", carrier_changes=8)
    assert runs.after(60) == ["network.port-flapping"]


def test_an_ethernet_card_that_had_a_port_loses_its_rdma_half(node, runs):
    add_adapters(node, 1, layer="Ethernet")
    runs.after(0)
    node.remove("/sys/class/infiniband")
    assert runs.after(60) == ["network.no-driver"]


def test_a_software_device_may_come_and_go(node, runs):
    add_adapters(node, 1)
    soft_roce(node)
    runs.after(0)
    node.remove("/sys/class/infiniband/rxe0")
    assert runs.after(60) == []


def test_a_software_device_flaps_with_its_interface(node, runs):
    parent = soft_roce(node)
    assert runs.after(0) == []
    node.write(f"{parent}/carrier_changes", "4\n")
    assert runs.after(60) == ["network.port-flapping"]


def test_firmware_that_dies_in_each_boot_asks_for_an_inspection(node, runs):
    add_adapters(node, 2)
    node.log(MISSED)
    actions = [validate(reboot(node), *ONLY, *runs.args).causes[0]["action"] for _ in range(3)]
    assert actions == ["reboot", "reboot", "inspect-hardware"]


def test_a_history_of_format_1_still_knows_its_ports(node, runs):
    """The file has four ports, with growth on the second and three drops of the third. Never regenerate it."""
    runs.directory.mkdir()
    shutil.copy(STORED / "history/format-1-ports.json", runs.directory / "history.json")
    port_down(node, add_adapters(node, 3)[0])
    warnings = validate(node, *ONLY, *runs.args).warnings
    assert {(each["code"], each["subject"]) for each in warnings} == {
        ("network.port-down", "port 0000:e0:00.0/1"),
        ("network.port-errors", "port 0000:e1:00.0/1"),
        ("network.port-flapping", "port 0000:e2:00.0/1"),
        ("network.adapter-lost", "adapter 0000:e3:00.0"),
    }


@twins("network.port-errors", clues=["mlx5_0", "symbol_error grew by 500"], warning=True)
def test_symbol_errors_grow(node, runs, broken):
    [port] = add_adapters(node, 1)
    node.write(f"{port}/counters/symbol_error", "9000\n")
    assert runs.after(0) == []
    node.write(f"{port}/counters/symbol_error", "9500\n" if broken else "9005\n")
    return runs.args


def test_growth_stays_reported_for_a_day_even_if_the_counter_is_reset(node, runs):
    add_adapters(node, 1, efa=True)
    counter = "/sys/class/infiniband/mlx5_0/hw_counters/no_completion_cmds"
    runs.after(0)
    node.write(counter, "1\n")
    assert runs.after(60) == ["network.port-errors"]
    node.write(counter, "0\n")
    assert runs.after(23 * HOUR) == ["network.port-errors"]
    assert runs.after(2 * HOUR) == []


def unplug(node, index):
    address = f"0000:e{index}:00.0"
    node.remove(f"/sys/class/infiniband/mlx5_{index}", f"/sys/bus/pci/devices/{address}", node.pci_folder(address))


@twins("network.adapter-lost", clues=["mlx5_0", "up before"], fix="gpuvalidate accept", warning=True)
def test_the_only_adapter_vanishes(node, runs, broken):
    add_adapters(node, 1, efa=True)
    runs.after(0)
    unplug(node, 0)
    if not broken:  # it has only moved
        add_adapters(node, 1, efa=True, address="0000:f0:00.0")
    runs.after(60)
    return runs.args

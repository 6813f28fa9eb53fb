"""Real RDMA ports, by Soft-RoCE on a veth pair. Lowering the far end takes a port down."""

import pytest

pytestmark = pytest.mark.e2e

STATE = ("--state-dir", "/run/rdma-state")
NETWORK = ("--only", "network")
AN_HOUR_AFTER_THE_BOOT = "unshare --fork --time --boottime 3600"  # a link's first ten minutes do not count


def set_far_end(machine, number, state, port_state):
    machine.run(
        f"ip link set far{number} {state}\n"
        f"until grep -q {port_state} /sys/class/infiniband/rxe{number}/ports/1/state; do sleep 0.2; done"
    )


@pytest.fixture
def ports(machine):
    machine.run("modprobe rdma_rxe")
    for number in (0, 1):
        machine.run(f"ip link add near{number} up type veth peer name far{number}")
        machine.run(f"rdma link add rxe{number} type rxe netdev near{number}")
        set_far_end(machine, number, "up", "ACTIVE")
    yield
    machine.run(f"for n in 0 1; do rdma link delete rxe$n; ip link delete near$n; done; rm -rf {STATE[1]}")


def test_a_port_that_was_up_is_reported_until_it_is_back(machine, ports):
    sound = machine.validate(*NETWORK, *STATE, "--expect-ports", 2)
    assert (sound.status, sound.warnings, "2 of 2 ports active" in sound.text) == (0, [], True), str(sound)

    machine.run("ip link set near1 down; sleep 1")
    down = machine.validate(*NETWORK, *STATE, "--expect-ports", 2)
    assert (down.codes, down.warning_codes) == (["network.port-count"], ["network.port-down"]), str(down)
    assert down.warnings[0]["subject"] == "port rxe1/1"
    assert "ip link set near1 up" in down.warnings[0]["fix"]
    assert machine.validate(*NETWORK).warnings == []  # without a history it may never have been cabled

    machine.run("ip link set near1 up")
    back = machine.validate(*NETWORK, *STATE, "--expect-ports", 2, "--wait", "1m")
    assert back.status == 0, str(back)
    assert back.warning_codes in ([], ["network.port-flapping"]), str(back)  # once the boot is ten minutes old


def test_a_port_that_went_down_and_up_between_two_runs_is_flapping(machine, ports):
    assert machine.validate(*NETWORK, *STATE, through=AN_HOUR_AFTER_THE_BOOT).warnings == []
    set_far_end(machine, 0, "down", "DOWN")
    set_far_end(machine, 0, "up", "ACTIVE")
    outcome = machine.validate(*NETWORK, *STATE, through=AN_HOUR_AFTER_THE_BOOT)
    warned = [(warning["code"], warning["subject"]) for warning in outcome.warnings]
    assert warned == [("network.port-flapping", "port rxe0/1")], str(outcome)

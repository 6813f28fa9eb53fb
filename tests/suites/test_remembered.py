import pytest

from tests.support.command import validate
from tests.support.history import reboot, remove_gpu
from tests.support.twins import twins


@twins("driver.gpu-missing", clues=["had 2 GPUs", "0000:28:00.0, GPU-c0ffee00"], fix="gpuvalidate accept --state-dir /")
def test_a_gpu_is_gone_after_a_reboot(node, broken, tmp_path):
    state = ["--state-dir", tmp_path / "state"]
    validate(node.healthy(), *state, "--only", "driver.remembered-gpus")
    reboot(node)
    if broken:
        remove_gpu(node)
    else:  # replaced by another
        node.replace("/proc/driver/nvidia/gpus/0000:28:00.0/information", "c0ffee00", "decaf000")
    return state


def test_a_history_that_cannot_be_placed_in_time_is_listed_as_not_checked(node, tmp_path):
    (node.healthy() / "/proc/uptime").unlink()
    outcome = validate(node, "--state-dir", tmp_path / "state", "-m", "driver and not workload")
    assert outcome.status == 0, outcome
    assert outcome.check("driver.remembered-gpus")["unchecked"], outcome


DMI, MACHINE_ID = "/sys/class/dmi/id/product_uuid", "/etc/machine-id"


def give_uuids(node, old, new):
    for address in node.addresses:
        node.replace(f"/proc/driver/nvidia/gpus/{address}/information", old, new)


@pytest.fixture
def remembered(node, tmp_path):
    checks = "driver.remembered-gpus,driver.module-loaded"
    return lambda: validate(node, "--state-dir", tmp_path / "state", "--only", checks)


@pytest.mark.parametrize(
    ("identities", "changed", "other_gpus", "afresh"),
    [
        ([DMI, MACHINE_ID], [DMI], True, True),  # the image carried the machine id along
        ([MACHINE_ID], [MACHINE_ID], True, True),
        ([DMI, MACHINE_ID], [MACHINE_ID], True, False),  # installed anew, with the state on a disk of its own
        ([DMI, MACHINE_ID], [DMI], False, False),  # a new main board
        ([DMI, MACHINE_ID], [], True, False),  # a new GPU board
        ([], [], True, False),
    ],
)
def test_a_cloned_history_is_not_held_against_another_machine(
    node, remembered, tmp_path, identities, changed, other_gpus, afresh
):
    node.healthy()
    for path in identities:
        node.write(path, "4c4c4544\n")
    remembered()
    remove_gpu(reboot(node))
    for path in changed:
        node.write(path, "ec2a91f0\n")
    if other_gpus:
        give_uuids(node, "c0ffee00", "decaf000")
    first, second = remembered(), remembered()
    assert (first.status, second.status) == (int(not afresh), int(not afresh)), first
    assert ("another machine" in first.text, "another machine" in second.text) == (afresh, False)
    history = (tmp_path / "state/history.json").read_text()
    assert ("c0ffee00" in history, "4c4c4544" in history) == (not afresh, False)


def test_a_history_is_neither_used_nor_dropped_until_the_gpus_tell_whose_it_is(node, remembered):
    node.healthy().write(DMI, "4c4c4544\n")
    remembered()
    remove_gpu(reboot(node))
    node.write(DMI, "ec2a91f0\n")
    give_uuids(node, "c0ffee00", "????????")
    assert "another machine" in remembered().check("driver.remembered-gpus")["reason"]
    give_uuids(node, "????????", "c0ffee00")
    assert remembered().codes == ["driver.gpu-missing"]

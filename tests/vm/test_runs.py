"""The installed command as people run it: at a boot, with repairs, without root, and on files made there."""

import re

import pytest

from tests.support.captures import replay
from tests.vm.faults import DEAD_CARDS, LOAD, UNLOAD, UNSEEN, assert_only_dead_cards

pytestmark = pytest.mark.e2e

ALL_THAT_A_RUN_COULD_MAKE = "cut -d' ' -f1 /proc/modules; find /dev -xdev -printf '%p %y %m %l\\n' | sort"
WITHOUT_UVM_AND_DEVICE_FILES = f"{UNLOAD}; modprobe nvidia"
AS_NOBODY = "runuser -u nobody --"
# Nothing loads the module at this boot until the gate has said that it waits.
LATE_DRIVER = """
    rm /etc/modules-load.d/nvidia.conf
    ln -s /dev/null /etc/udev/rules.d/80-drivers.rules
    cat > /etc/systemd/system/gate.service <<END
[Service]
Type=oneshot
ExecStart=/usr/local/bin/gpuvalidate --wait 4m --fix --json /run/gate.json
StandardError=file:/run/gate.log
END
    systemctl add-wants multi-user.target gate.service
"""
UNTIL_IT_WAITS = "until grep -qs waiting /run/gate.log; do sleep 1; done; cat /run/gate.log"
UNTIL_IT_ENDS = "until systemctl --quiet is-failed gate.service; do sleep 1; done"


def row(outcome, validator):
    """The first word of the validator's line."""
    return re.search(rf"(?m)^(\S+) +{validator} ", outcome.text)[1]


def test_the_main_job_names_the_dead_cards_and_changes_nothing(machine):
    machine.run(WITHOUT_UVM_AND_DEVICE_FILES)
    before = machine.run(ALL_THAT_A_RUN_COULD_MAKE)
    outcome = machine.validate(through="env")
    assert machine.run(ALL_THAT_A_RUN_COULD_MAKE) == before
    assert_only_dead_cards(outcome)
    assert (outcome.status, row(outcome, "health"), row(outcome, "cuda")) == (1, "--", "--"), str(outcome)
    machine.run("nvidia-smi || true")
    assert machine.run(ALL_THAT_A_RUN_COULD_MAKE) != before  # NVIDIA's libraries do make files
    machine.run(LOAD)


def test_a_run_loads_no_module_until_it_is_told_to(machine):
    machine.run(UNLOAD)
    before = machine.run(ALL_THAT_A_RUN_COULD_MAKE)
    assert machine.validate().codes == ["driver.module-not-loaded"]
    assert machine.run(ALL_THAT_A_RUN_COULD_MAKE) == before
    outcome = machine.validate("--load-modules")
    assert_only_dead_cards(outcome)
    assert [repair.split()[-1] for repair in outcome.report["repairs"]] == ["nvidia", "nvidia-uvm", "nvidia-modeset"]
    machine.run(f"test -e /sys/module/nvidia_uvm -a -e /sys/module/nvidia_modeset; {LOAD}")


@pytest.mark.parametrize("validator", ["health", "cuda"])
def test_no_validator_of_the_gpus_passes_by_itself(machine, validator):
    assert machine.validate("--only", validator).codes == [UNSEEN]


def test_a_user_without_root_is_told_only_what_that_user_can_see(machine):
    outcome = machine.validate(through=AS_NOBODY)
    assert (outcome.codes, outcome.check("health.xid")["unchecked"]) == ([UNSEEN], True), str(outcome)
    machine.run(WITHOUT_UVM_AND_DEVICE_FILES)
    before = machine.run(ALL_THAT_A_RUN_COULD_MAKE)
    outcome = machine.validate(through=AS_NOBODY)
    assert (outcome.status, "run as root" in outcome.text) == (3, True), str(outcome)
    assert machine.run(ALL_THAT_A_RUN_COULD_MAKE) == before  # although nvidia-modprobe is setuid
    machine.run(LOAD)


def test_it_waits_for_a_module_that_comes_late_in_a_boot(fresh_machine):
    machine = fresh_machine
    machine.run(LATE_DRIVER)
    machine.reboot()
    assert "[driver.module-not-loaded]" in machine.run(UNTIL_IT_WAITS)
    machine.run(f"modprobe nvidia; {UNTIL_IT_ENDS}")
    report = machine.read_json("/run/gate.json")
    assert [cause["code"] for cause in report["causes"]] == [DEAD_CARDS]
    assert report["seconds"] < 240  # waiting cannot start a dead card


@pytest.mark.parametrize(
    "command",
    [
        "nvidia-bug-report.sh --output-file /tmp/file",
        "nvidia-bug-report.sh --output-file /tmp/file --safe-mode",
        "gpuvalidate capture /tmp/file.gz",
    ],
)
def test_a_file_replays_to_the_cause_of_the_live_run(machine, tmp_path, command):
    live = machine.validate()
    assert_only_dead_cards(live)
    machine.run(f"rm -f /tmp/file.gz; {command}")
    replayed = replay(machine.download("/tmp/file.gz", tmp_path))
    assert_only_dead_cards(replayed)
    assert (replayed.status, row(replayed, "health")) == (1, "--"), str(replayed)
    for key in ("summary", "subject", "fix"):
        assert replayed.causes[0][key] == live.causes[0][key]

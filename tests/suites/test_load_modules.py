"""--load-modules runs the right modprobe, and only for what is missing."""

import pytest

from tests.support.node import DRIVER_CONTAINER

ONLY = ("--only", "driver.module-loaded")


def test_only_missing_modules_are_loaded(node, validate):
    node.installed().start(uvm=False)
    assert validate(node, *ONLY, "--load-modules").report["repairs"] == ["Ran /usr/sbin/modprobe nvidia-uvm"]


def test_a_headless_install_needs_no_modeset(node, validate):
    node.installed().module_files(names=("nvidia", "nvidia-uvm"))
    repairs = validate(node, *ONLY, "--load-modules").report["repairs"]
    assert repairs == ["Ran /usr/sbin/modprobe nvidia", "Ran /usr/sbin/modprobe nvidia-uvm"]


def test_fix_alone_loads_nothing(node, validate):
    assert not validate(node.installed(), *ONLY, "--fix").report["repairs"]


def test_loaded_modules_are_left_alone_where_modprobe_would_fail(node, validate):
    node.healthy().program("/usr/sbin/modprobe", "FATAL: Module nvidia not found", status=1)
    outcome = validate(node, *ONLY, "--load-modules")
    assert (outcome.status, outcome.report["repairs"]) == (0, [])


@pytest.mark.parametrize("tree", ["/usr/lib/modules", "/opt/nvidia/550.90.12/lib/modules"])
def test_a_driver_container_has_its_own_modprobe(node, validate, tree):
    node.under_operator(f"{DRIVER_CONTAINER}{tree}/{node.kernel}")
    node.program(f"{DRIVER_CONTAINER}/usr/sbin/modprobe")
    node.replace("/proc/modules", "nvidia_uvm", "other")
    repairs = validate(node, *ONLY, "--load-modules").report["repairs"]
    assert repairs == [f"Ran {DRIVER_CONTAINER}/usr/sbin/modprobe nvidia-uvm"]


def test_a_refusal_is_reported(node, validate):
    node.installed().program("/usr/sbin/modprobe", "Key was rejected by service", status=1)
    outcome = validate(node, *ONLY, "--load-modules")
    assert outcome.codes == ["driver.module-not-loaded"]
    assert "Key was rejected by service" in outcome.report["repairs"][0]

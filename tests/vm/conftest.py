"""Fixtures for tests on a real kernel with NVIDIA's real driver. See README.md."""

import shutil
from pathlib import Path

import pytest

from tests.support import parts
from tests.support.installing import copy_source, install, run

pytest.register_assert_rewrite("tests.vm.faults")

from tests.vm.faults import WORK_ON_IT  # noqa: E402
from tests.vm.machine import VM_DIR, Machine  # noqa: E402


@pytest.fixture(scope="session")
def product(tmp_path_factory):
    """The disk that the machine mounts at /opt/product: this tree as pip installs it, the agent and real parts."""
    if not (VM_DIR / "recipe").exists():
        pytest.skip("run tests/vm/build")
    work = tmp_path_factory.mktemp("vm")
    files = work / "product"
    shutil.copytree(parts.nvidia(470), files / "nvidia-470", symlinks=True)
    shutil.copy(parts.engine("containerd-1.6", "containerd")[0], files)
    shutil.copy(Path(__file__).with_name("agent.py"), files)
    install(files, copy_source(work / "source"))
    run(parts.program("mke2fs"), "-q", "-t", "ext4", "-d", files, work / "product.img", "1G")
    return work / "product.img"


@pytest.fixture(scope="session")
def running():
    """Holds the machine that tests share, while there is one."""
    machines = []
    yield machines
    for machine in machines:
        machine.stop()


@pytest.fixture
def fresh_machine(product, tmp_path):
    """A machine that has just booted, for one test alone."""
    machine = Machine(product, tmp_path / "console")
    yield machine
    machine.stop()


@pytest.fixture
def machine(request, product, running):
    """A machine whose modules are loaded, and whose log is full of earlier failures. A test undoes what it breaks."""
    failures = request.session.testsfailed
    if not running:
        booted = Machine(product, product.with_name("console"))
        booted.run(WORK_ON_IT)
        running.append(booted)
    yield running[0]
    if request.session.testsfailed > failures:  # it may be left broken
        running.pop().stop()

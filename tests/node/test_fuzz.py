"""Seeded property tests: whatever a file holds, its reader gives a fact or says that it cannot.

FUZZ_EXAMPLES=20000 makes a long run of them.
"""

import argparse
import contextlib
import gzip
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuvalidate import Root, Unreadable
from gpuvalidate.api import values
from gpuvalidate.errors import UsageError
from gpuvalidate.inputs.replay import open_replay
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.driver.containers import held_driver_files
from gpuvalidate.node.kernel import devices, pci
from gpuvalidate.node.kernel import loaded as kernel
from gpuvalidate.node.kernel import log as kernel_log
from gpuvalidate.node.kernel.module_files import module_on_disk
from gpuvalidate.node.linking import elf, glibc, ldcache
from gpuvalidate.node.linking.loader import Loader
from gpuvalidate.node.system import machine as system
from gpuvalidate.node.system import processes
from gpuvalidate.options import Sources, table
from gpuvalidate.text import printable
from tests.support.command import run_main
from tests.support.node import MULTIARCH, Node

fuzzed = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
NASTY = [
    b"\0",
    b"\n",
    b"\xff" * 8,
    b"\0" * 8,
    b"9" * 5000,
    b"-1",
    b" ",
    b":",
    "²".encode(),
    b"[",
    b'"',
    b"\x7f\xff\xff\xff",
]


@st.composite
def mutations(draw, original):
    """A few overwrites, insertions and cuts: near enough to the real thing to get deep into a parser."""
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 6))):
        at = draw(st.integers(0, min(len(data), 1600)) | st.integers(0, len(data)))
        piece = draw(st.binary(min_size=1, max_size=8) | st.sampled_from(NASTY))
        data[at : at + draw(st.sampled_from([len(piece)] * 5 + [0, 40, len(data)]))] = piece
    return bytes(data)


LIBRARY, MODULES = f"{MULTIARCH}/libnvidia-cfg.so.{Node.version}", f"/usr/lib/modules/{Node.kernel}"
READERS = {
    "/etc/ld.so.cache": lambda root: Loader(root).find("libcuda.so.1"),
    "/etc/ld.so.conf": ldcache.configured_folders,
    "/usr/bin/nvidia-smi": lambda root: Loader(root).load("/usr/bin/nvidia-smi"),
    LIBRARY: lambda root: (elf.elf(root, LIBRARY), glibc.interpreter(root, LIBRARY)),
    f"{MODULES}/updates/dkms/nvidia.ko": lambda root: module_on_disk(root, Node.kernel),
    f"{MODULES}/modules.dep": lambda root: module_on_disk(root, Node.kernel),
    "/dev/kmsg": kernel_log.kernel_messages,
    "/etc/os-release": system.distribution,
    "/proc/stat": system.boot_time,
    "/proc/modules": kernel.module_states,
    "/proc/devices": devices.device_majors,
    "/proc/driver/nvidia/version": kernel.loaded_module,
    "/proc/driver/nvidia/gpus/0000:1a:00.0/information": kernel.driver_gpus,
    "/proc/810/status": lambda root: processes.daemons(root, "containerd"),
    "/proc/810/cmdline": lambda root: processes.process_flag(root, 810, "--config"),
    "/proc/810/maps": lambda root: held_driver_files(root, 810),
    "/sys/devices/pci0000:00/0000:1a:00.0/class": pci.pci_gpus,
}


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("fuzz")).healthy()
    node.log("NVRM: Xid (PCI:0000:1a:00): 31, pid=1, name=x\nNVRM: more")
    node.write("/proc/810/maps", f"7f00-7f10 r-xp 00000000 08:01 42   {LIBRARY} (deleted)\n")
    node.write("/proc/810/mountinfo")
    return node


@pytest.mark.parametrize("path", READERS)
def test_a_reader_gives_a_fact_or_says_it_cannot(shared_node, path):
    original = (shared_node / path).read_bytes()
    assert READERS[path](Root(str(shared_node.root), Facts()))

    @fuzzed
    @given(mutations(original))
    def read(data):
        (shared_node / path).write_bytes(data)
        root = Root(str(shared_node.root), Facts())
        with contextlib.suppress(Unreadable):
            READERS[path](root)
        assert json.dumps(root.facts.recorded())

    try:
        read()
    finally:
        (shared_node / path).write_bytes(original)


@pytest.mark.parametrize("packed", [True, False], ids=["inside-the-gzip", "the-gzip-itself"])
def test_a_capture_opens_or_is_refused(shared_node, tmp_path, packed):
    file = tmp_path / "capture.json.gz"
    assert run_main("capture", file, "--host-root", shared_node.root, "--only", "driver.gpus-on-bus").status == 0

    @fuzzed
    @given(mutations(gzip.decompress(file.read_bytes()) if packed else file.read_bytes()))
    def read(data):
        file.write_bytes(gzip.compress(data) if packed else data)
        with contextlib.suppress(UsageError):
            assert isinstance(open_replay.__wrapped__(str(file)).facts, dict)

    read()


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("c.yaml", b"skip: &s [a, b]\nonly: *s\nwait: 5m\nfindings:\n  a.b: warn\nsite: {x: [1]}\nmounts: {/a: /b}\n"),
        ("c.toml", b'skip = ["a"]\nwait = "5m"\nexpect-gpus = 8\n[findings]\na.b = "warn"\n[site]\nx = 1979-05-27\n'),
    ],
    ids=["yaml", "toml"],
)
def test_a_config_reads_or_is_refused_by_name(tmp_path, name, sample):
    file = Path(tmp_path, name)

    @fuzzed
    @given(mutations(sample))
    def read(data):
        file.write_bytes(data)
        try:
            Sources(argparse.Namespace(config=str(file)), {}).read(table.RUN)
        except UsageError as error:
            assert name in str(error)

    read()


@fuzzed
@given(st.text() | st.text("0123456789.smhd -"))
def test_a_duration_is_a_sane_number_or_refused(text):
    with contextlib.suppress(UsageError):
        assert 0 <= values.duration(text) <= values.LONGEST


@fuzzed
@given(st.integers(0, 99), st.integers(0, 999), st.integers(0, 999))
def test_a_duration_adds_up(hours, minutes, seconds):
    assert values.duration(f"{hours}h{minutes}m{seconds}s") == hours * 3600 + minutes * 60 + seconds


@fuzzed
@given(st.text(st.characters(categories=["C", "Z", "L"])))
def test_printable_text_is_printable(text):
    assert printable(text).isprintable()

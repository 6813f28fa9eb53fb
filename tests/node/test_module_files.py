import gzip
import lzma
import os

import pytest

from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.modinfo import SIGNATURE
from gpuvalidate.node.kernel.module_files import installed_kernels, module_on_disk
from tests.support import elf

RELEASE = "6.8.0-45-generic"
TREE = f"/lib/modules/{RELEASE}"
PACKERS = {"xz": lzma.compress, "gz": gzip.compress, "ko": bytes}


def install(node, file, tree=TREE, tail=b""):
    data = elf.kernel_module(version="550.120", vermagic=f"{RELEASE} SMP").read_bytes() + tail
    node.write(f"{tree}/{file}", PACKERS[file.rpartition(".")[2]](data))
    node.write(f"{tree}/modules.dep", f"kernel/nvidia-wmi-ec-backlight.ko:\nkernel/nvidiafb.ko:\n{file}:\n")


def on_disk(node, name="nvidia"):
    return module_on_disk(Root(str(node.root), Facts()), RELEASE, name)


@pytest.mark.parametrize(
    ("tree", "file"),
    [
        (TREE, "updates/dkms/nvidia.ko"),
        (TREE, "kernel/nvidia-550srv/nvidia.ko"),
        (TREE, "updates/dkms/nvidia-current.ko.xz"),
        (TREE, "updates/dkms/nvidia-tesla-470.ko"),
        (f"/usr{TREE}", "extra/nvidia/nvidia.ko.gz"),
        (f"/run/booted-system/kernel-modules{TREE}", "kernel/drivers/video/nvidia.ko.xz"),
        (f"/opt/nvidia/550.120{TREE}", "video/nvidia.ko"),
    ],
)
def test_every_layout(node, tree, file):
    install(node, file, tree)
    found = on_disk(node)
    assert (found.path, found.version, found.built_for, found.signed) == (f"{tree}/{file}", "550.120", RELEASE, False)
    assert on_disk(node, "nvidia-uvm") is None


def test_signed_and_dated_by_its_directory_and_the_index(node):
    install(node, "updates/nvidia-current-uvm.ko.xz", tail=SIGNATURE)
    for path in ("updates", "modules.dep"):
        os.utime(node / f"{TREE}/{path}", (2_000_000_000,) * 2)
    found = on_disk(node, "nvidia_uvm")
    assert (found.signed, found.installed) == (True, 2_000_000_000)


def test_a_big_module_is_told_by_a_small_one_beside_it(node):
    install(node, "extra/nvidia-drm.ko.xz")
    node.write(f"{TREE}/extra/nvidia.ko.xz", "never unpacked", size=40 << 20)
    node.append(f"{TREE}/modules.dep", "extra/nvidia.ko.xz:\n")
    assert on_disk(node).version == "550.120"


def test_what_cannot_be_unpacked_falls_back_on_dkms(node):
    node.write(f"{TREE}/updates/dkms/nvidia.ko.zst", "opaque")
    node.write(f"{TREE}/modules.dep", "updates/dkms/nvidia.ko.zst:\n")
    assert on_disk(node).version is None
    node.link(f"/var/lib/dkms/nvidia/kernel-{RELEASE}-x86_64", f"570.144/{RELEASE}/x86_64")
    assert (on_disk(node).version, on_disk(node).signed) == ("570.144", None)


def test_kernels_count_by_their_image(node):
    for name in ("vmlinuz-6.8.0-100-generic", "vmlinuz-6.8.0-45-generic", "vmlinuz-0-rescue-4f", "config-6.9.0"):
        node.write(f"/boot/{name}")
    node.write("/usr/lib/modules/6.10.1-arch1-1/vmlinuz")
    node.write("/usr/lib/modules/6.11.0-removed/modules.dep")
    assert installed_kernels(Root(str(node.root), Facts())) == [RELEASE, "6.8.0-100-generic", "6.10.1-arch1-1"]

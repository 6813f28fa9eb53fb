"""What hurts the traffic between GPUs is found without an RDMA adapter too."""

import pytest

from tests.support.command import validate
from tests.support.network import behind_a_switch
from tests.support.node import A100, H100, MULTIARCH, P4, RTX5090, T4
from tests.support.twins import twins

IOMMU, ACS = "network.iommu-translates", "network.acs-redirect"
A100_CARD = A100._replace(name="NVIDIA A100 80GB PCIe")
AMD_FAULT = "nvidia {}: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0014 address=0x80000000100 flags=0x0020]"
INTEL_FAULT = "DMAR: [DMA Write NO_PASID] Request device [{}] fault addr 0xc8139000 [fault reason 0x05]"


def said(node):
    outcome = validate(node, "--only", "network,driver.module-loaded")
    assert outcome.status == 0, outcome
    return outcome.warning_codes


def iommu(node, mode="DMA-FQ"):
    for address in node.addresses:
        node.write(f"{node.pci_folder(address)}/iommu_group/type", f"{mode}\n")


@pytest.mark.parametrize("maker", ["amd", "intel"])
@twins(IOMMU, clues=["DMA-FQ", "IO_PAGE_FAULT|DMAR"], fix="iommu=pt", warning=True)
def test_a_translating_iommu_warns_once_it_has_refused_an_access(node, broken, maker):
    iommu(node.healthy())
    if broken and maker == "amd":
        node.log(AMD_FAULT.format(node.addresses[0]))
    elif broken:
        node.log(INTEL_FAULT.format(node.addresses[0].removeprefix("0000:")))


def test_the_faults_are_not_also_unexplained(node):
    iommu(node.healthy())
    for address in node.addresses:
        node.log(AMD_FAULT.format(address))
    assert validate(node, "-m", "not workload").warning_codes == [IOMMU]


@pytest.mark.parametrize(("mode", "codes"), [("identity", []), ("", [IOMMU])], ids=["pass-through", "an old kernel"])
def test_faults_count_unless_the_iommu_is_known_not_to_translate(node, mode, codes):
    iommu(node.healthy(), mode)
    node.log(AMD_FAULT.format(node.addresses[0]))
    assert said(node) == codes


def test_a_fault_of_another_device_does_not_count(node):
    iommu(node.healthy())
    node.log(AMD_FAULT.format("0000:77:00.0").replace("nvidia", "ahci"))
    assert said(node) == []


def test_a_translating_iommu_does_not_pass_while_the_log_is_unreadable(node):
    iommu(node.healthy())
    node.remove("/dev/kmsg")
    assert validate(node, "--only", "network").check("network.iommu")["unchecked"]


@pytest.mark.parametrize(
    ("model", "gpus", "nvml", "cpu", "warns"),
    [
        pytest.param(T4, 2, {}, "", True, id="two cards"),
        pytest.param(T4, 1, {}, "", False, id="one card"),
        pytest.param(T4, 2, {}, "flags\t: fpu hypervisor", False, id="a virtual machine"),
        pytest.param(T4, 2, {}, "CPU implementer\t: 0x41", False, id="Arm"),
        pytest.param(H100, 4, {}, "", False, id="a board"),
        pytest.param(RTX5090, 2, {}, "", False, id="a new GeForce"),
        pytest.param(P4._replace(name="NVIDIA GeForce GTX 1080"), 2, {}, "", True, id="an old GeForce"),
        pytest.param(A100_CARD, 2, {"nvlinks": 12}, "", False, id="a bridged pair"),
        pytest.param(A100_CARD, 4, {"nvlinks": 12}, "", True, id="two bridged pairs"),
        pytest.param(A100_CARD, 2, {"mig_instances": 2}, "", False, id="MIG"),
    ],
)
def test_only_gpus_that_copy_across_pcie_are_judged(node, model, gpus, nvml, cpu, warns):
    node.healthy(model=model, gpus=gpus).nvml(**nvml)
    node.write("/proc/cpuinfo", f"processor\t: 0\n{cpu}\n")
    iommu(node)
    node.log(AMD_FAULT.format(node.addresses[0]))
    behind_a_switch(node, node.addresses, 0x1D)
    assert sorted(said(node)) == ([ACS, IOMMU] if warns else [])


@twins(ACS, clues=["between GPU .* and GPU"], fix="disable_acs_redir", warning=True)
def test_acs_between_gpus_without_an_adapter(node, broken):
    behind_a_switch(node.healthy(), node.addresses, 0x1D if broken else 0x01)


@twins("health.nvlink-down", clues=["Some NVLinks are down on 3 GPUs", "Xid.* 74"], warning=True)
def test_a_board_of_four_that_has_lost_a_gpu(node, broken):
    node.healthy(model=A100, gpus=3).nvml(nvlinks=12, nvlinks_down=4 if broken else 0)
    node.log(f"NVRM: Xid (PCI:{node.addresses[0][:-2]}): 74, pid=1, NVLink: fatal error detected on link 0")
    return ["--only", "health.nvlink"]


@pytest.mark.parametrize(
    ("gpus", "library", "size", "warns"),
    [(2, "libnccl", 64, True), (1, "libnccl", 64, False), (2, "libcublas", 64, False), (2, "libnccl", 1024, False)],
)
def test_nccl_needs_dev_shm_between_gpus_too(node, gpus, library, size, warns):
    inner = node.healthy().container(gpus=gpus)
    node.process(5200, "python", host=False)
    node.link("/proc/5200/root", str(inner.root))
    node.write("/proc/5200/maps", f"7f00-7f01 r-xp 00000000 08:01 7 {MULTIARCH}/{library}.so.2\n")
    node.write("/proc/5200/mountinfo", f"9 8 0:9 / /dev/shm rw - tmpfs shm rw,size={size << 10}k\n")
    outcome = validate(node, "--only", "app", "--pid", 5200)
    assert outcome.warning_codes == (["network.small-shm"] if warns else []), outcome

import pytest

from gpuvalidate.dropin import sandbox
from gpuvalidate.dropin.sandbox import CC_LABEL, CC_READY, MDEV_DEVICES, MDEV_PARENTS, WORKLOAD_LABEL

FOR_VGPU = {"workload-type": "vm-vgpu\n"}


@pytest.fixture
def vgpu(operator, monkeypatch):
    operator.labels[WORKLOAD_LABEL] = "vm-vgpu"
    monkeypatch.setattr(sandbox, "VIRTUAL_FUNCTIONS_SECONDS", 0)
    return operator


@pytest.mark.parametrize(
    ("component", "label", "default", "workload"),
    [
        ("vfio-pci", "container", "vm-vgpu", "container"),
        ("vfio-pci", "misspelt", "vm-vgpu", "vm-vgpu"),
        ("vgpu-manager", None, "", "vm-passthrough"),
        ("vgpu-devices", None, "container", "container"),
    ],
)
def test_a_node_for_other_work_gets_only_its_workload_type(operator, component, label, default, workload):
    operator.labels |= {WORKLOAD_LABEL: label} if label else {}
    outcome = operator.run(component, DEFAULT_GPU_WORKLOAD_CONFIG=default)
    assert (outcome.status, operator.files()) == (0, {"workload-type": f"{workload}\n"})


def test_a_missing_permission_is_named(operator):
    operator.api.allow = set()
    outcome = operator.run("vfio-pci")
    assert outcome.status == 1
    assert "may not get nodes" in outcome.log


def test_vfio_pci_needs_every_gpu_bound(node, operator):
    node.machine()
    node.bind(node.addresses[0], "vfio-pci")
    node.bind(node.addresses[1], "nouveau")
    outcome = operator.run("vfio-pci")
    assert (outcome.status, operator.files()) == (1, {"workload-type": "vm-passthrough\n"})
    assert f"{node.addresses[1]}: nouveau" in outcome.log

    node.bind(node.addresses[1], "nvgrace_gpu_vfio_pci")
    assert (operator.run("vfio-pci").status, operator.files()["vfio-pci-ready"]) == (0, "")


@pytest.mark.parametrize(("layout", "file"), [("healthy", "host-vgpu-manager"), ("under_operator", "vgpu-manager")])
def test_vgpu_manager_stands_for_a_working_nvidia_smi(node, vgpu, layout, file):
    getattr(node, layout)().remove(f"{node.libs}/libcuda*")
    assert (vgpu.run("vgpu-manager").status, vgpu.files()) == (0, FOR_VGPU | {f"{file}-ready": ""})

    node.nvml(init=9)
    outcome = vgpu.run("vgpu-manager")
    assert (outcome.status, vgpu.files()) == (1, FOR_VGPU)
    assert "NVIDIA-SMI has failed with code 9" in outcome.log


@pytest.mark.parametrize("fix", ["virtual functions", "mdev parent"])
def test_vgpu_manager_needs_the_gpus_ready_for_vgpus(node, vgpu, fix):
    address = node.healthy().addresses[0]
    node.pci(address, node.model.device_id, sriov_totalvfs=16, sriov_numvfs=0)
    assert f"{address}: 0 of 16" in vgpu.run("vgpu-manager").log
    assert vgpu.files() == FOR_VGPU
    if fix == "mdev parent":
        node.link(f"{MDEV_PARENTS}/{address}", node.pci_folder(address))
    else:
        node.write(f"{node.pci_folder(address)}/sriov_numvfs", "16\n")
    assert vgpu.run("vgpu-manager").status == 0


def test_vgpu_devices_needs_one_of_nvidias(node, vgpu):
    node.machine()
    node.link(f"{MDEV_DEVICES}/aaaa", "../../../devices/pci0000:00/0000:00:00.0/aaaa")
    assert (vgpu.run("vgpu-devices").status, vgpu.files()) == (1, FOR_VGPU)
    node.link(f"{MDEV_DEVICES}/bbbb", f"../../../devices/pci0000:00/{node.addresses[0]}/bbbb")
    assert (vgpu.run("vgpu-devices").status, vgpu.files()) == (0, FOR_VGPU | {"vgpu-devices-ready": ""})


def test_cc_manager_is_awaited_only_on_a_capable_node(node, operator):
    assert (operator.run("cc-manager").status, operator.files()) == (0, {"cc-manager-ready": ""})
    operator.labels[CC_LABEL] = "true"
    assert (operator.run("cc-manager").status, operator.files()) == (1, {})
    node.write(CC_READY)
    assert (operator.run("cc-manager").status, operator.files()) == (0, {"cc-manager-ready": ""})


def test_vfio_pci_does_not_pass_without_a_gpu(node, operator):
    node.machine()
    node.remove("/sys/bus/pci/devices/*")
    node.pci("0000:00:00.0", 0x1234, vendor=0x8086)
    outcome = operator.run("vfio-pci")
    assert (outcome.status, operator.files()) == (1, {"workload-type": "vm-passthrough\n"})
    assert "No NVIDIA GPU" in outcome.log

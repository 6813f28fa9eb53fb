"""What jobs need beyond a working port: GPUDirect, locked memory, a container's files, and IMEX."""

import errno

import pytest

from gpuvalidate.node.kernel import devices
from tests.support.command import validate
from tests.support.network import adapter, add_adapters, behind_a_switch, in_an_nvlink_domain, memlock
from tests.support.node import CONTAINERD_CONFIG
from tests.support.twins import twins

from .test_network import ONLY, said

CHANNEL = "/dev/nvidia-caps-imex-channels/channel0"
IN_A_CONTAINER = ["--scope", "container"]
ALL_OF_ACS = 0x1D


def without_peermem(node, **settings):
    adapter(node.healthy(**settings), 0)


@twins("network.no-gpudirect", clues=["peermem", "proprietary"], fix="modprobe nvidia_peermem", warning=True)
def test_neither_peermem_nor_dma_buf(node, broken):
    without_peermem(node, version="550.90.12")
    if not broken:
        node.write("/sys/kernel/mm/memory_peers/nv_mem/version", "1.3\n")


@pytest.mark.parametrize(("kernel", "codes"), [("5.15.0-1", []), ("5.4.0-1", ["network.no-gpudirect"])])
def test_dma_buf_is_enough_on_a_recent_kernel(node, kernel, codes):
    without_peermem(node, version="570.124.06", kernel=kernel)
    assert said(node) == codes


def test_a_kernel_that_may_have_a_backport_is_not_judged(node):
    without_peermem(node, version="570.124.06", kernel="4.18.0-553.el8_10.x86_64")
    node.os_release("rhel", "8.10")
    assert validate(node, *ONLY).check("network.gpudirect")["unchecked"]


@twins("network.acs-redirect", clues=["ACS", "0000:02:00.0", "mlx5_0"], fix="disable_acs_redir", warning=True)
def test_acs_between_a_gpu_and_its_adapter(node, broken):
    add_adapters(node.healthy(), 1)
    behind_a_switch(node, [node.addresses[0], "0000:e0:00.0"], ALL_OF_ACS if broken else 0x01)


def test_acs_between_two_gpus(node):
    add_adapters(node.healthy(), 1)
    behind_a_switch(node, node.addresses, 0x04)
    assert said(node) == ["network.acs-redirect"]


def test_acs_off_the_way_is_no_fault(node):
    add_adapters(node.healthy(), 1)
    behind_a_switch(node, [node.addresses[0]], ALL_OF_ACS)
    behind_a_switch(node, ["0000:e0:00.0"], ALL_OF_ACS, root_port="0000:00:02.0", bus=3)
    assert said(node) == []


def test_acs_is_not_passed_without_root(node):
    add_adapters(node.healthy(), 1)
    for port in behind_a_switch(node, node.addresses, ALL_OF_ACS):
        node.write(f"{node.pci_folder(port)}/config", bytes(64))
    assert validate(node, *ONLY).check("network.acs")["unchecked"]


def iommu(node, mode):
    node.write(f"{node.pci_folder(node.addresses[0])}/iommu_group/type", f"{mode}\n")


@twins("network.iommu-translates", clues=["IOMMU", "DMA-FQ"], fix="iommu=pt", warning=True)
def test_a_translating_iommu(node, broken):
    add_adapters(node.healthy(), 1)
    iommu(node, "DMA-FQ" if broken else "identity")


@pytest.mark.parametrize("cpu", ["flags\t: fpu hypervisor", "CPU implementer\t: 0x41"], ids=["vm", "grace"])
def test_virtual_machines_and_grace_keep_acs_and_the_iommu(node, cpu):
    add_adapters(node.healthy(), 1)
    iommu(node, "DMA")
    behind_a_switch(node, node.addresses, ALL_OF_ACS)
    node.write("/proc/cpuinfo", f"processor\t: 0\n{cpu}\n")
    assert said(node) == []


def limit_every_daemon(node, soft, hard=None):
    for process in (node / "/proc").glob("[0-9]*"):
        memlock(node, process.name, soft, hard)


@twins("network.memlock", clues=["8 MiB", "containerd"], fix="containerd.service.d", warning=True)
def test_the_engines_memlock_limit(node, broken):
    add_adapters(node.healthy(), 1)
    limit_every_daemon(node, 8 << 20)
    if not broken:
        node.append(CONTAINERD_CONFIG, '\n[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.rdma]\n')
        node.append(CONTAINERD_CONFIG, 'runtime_type = "io.containerd.runc.v2"\nbase_runtime_spec = "/etc/spec.json"\n')
        node.write("/etc/spec.json", '{"process": {"rlimits": [{"type": "RLIMIT_MEMLOCK", "soft": 68719476736}]}}')


@pytest.mark.parametrize(("hard", "codes"), [(65536, ["network.memlock"]), ("unlimited", [])])
def test_slurmds_hard_limit_counts(node, hard, codes):
    add_adapters(node.healthy(), 1)
    node.process(1500, "/usr/sbin/slurmd")
    memlock(node, 1500, 65536, hard)
    assert said(node) == codes


def given_one_adapter(node):
    """A container that sees both of the node's adapters in /sys, and has the files of the first."""
    add_adapters(node.healthy(), 2)
    node.remove("/dev/infiniband/*1")
    memlock(node, "self", "unlimited")
    return IN_A_CONTAINER


@twins("network.container-devices", clues=["uverbs0 is missing", "mlx5_0"], fix="--device")
def test_a_container_without_uverbs(node, broken):
    args = given_one_adapter(node)
    if broken:
        node.remove("/dev/infiniband/uverbs0")
    return args


def test_a_stale_file_in_another_root(node):
    add_adapters(node.healthy(), 2)
    inner = node.container()
    inner.mknod("/dev/infiniband/uverbs0", 231, 192)
    inner.mknod("/dev/infiniband/uverbs1", 231, 200)
    [warning] = validate(node, *ONLY, "--container-root", inner.root).warnings
    assert (warning["code"], warning["subject"]) == ("network.container-devices", f"root {inner.root}")


def test_a_container_counts_the_ports_that_it_was_given(node):
    outcome = validate(node, *ONLY, *given_one_adapter(node), "--expect-ports", "2")
    assert outcome.finding("network.port-count")["action"] == "recreate-container"


def test_a_container_that_was_given_no_adapter_is_skipped(node):
    given_one_adapter(node)
    node.remove("/dev/infiniband")
    memlock(node, "self", 65536)
    checks = validate(node, *ONLY, *IN_A_CONTAINER).report["checks"]
    assert {check["status"] for check in checks if check["validator"] == "network"} == {"skipped"}


def test_a_privileged_container_on_a_node_without_adapters_is_skipped(node):
    node.healthy()
    node.mknod("/dev/infiniband/rdma_cm", 10, 58)
    node.mount("/dev/shm", "tmpfs", "rw,size=65536k")
    checks = validate(node, *ONLY, *IN_A_CONTAINER).report["checks"]
    assert {(each["status"], each["unchecked"]) for each in checks if each["validator"] == "network"} == {
        ("skipped", False)
    }


@pytest.mark.parametrize(
    ("refused", "codes"), [("/dev/infiniband/", ["network.container-devices"]), ("uverbs1", []), ("/dev/", [])]
)
def test_files_that_are_mounted_but_refused_by_the_device_cgroup(node, monkeypatch, refused, codes):
    add_adapters(node.healthy(), 2)
    monkeypatch.setattr(devices, "_access_error", lambda root, path: errno.EPERM * (refused in path))
    assert said(node, *IN_A_CONTAINER) == codes


@twins("network.container-memlock", clues=["64 KiB", "ibv_reg_mr"], fix="IPC_LOCK")
def test_a_containers_memlock_limit(node, broken):
    args = given_one_adapter(node)
    memlock(node, "self", 65536)
    node.write("/proc/self/status", f"CapEff:\t{0xA80425FB if broken else 0xA80465FB:016x}\n")
    return args


def test_ipc_lock_lifts_nothing_in_a_user_namespace_and_8_mib_only_warns(node):
    given_one_adapter(node)
    memlock(node, "self", 8 << 20)
    node.write("/proc/self/status", "CapEff:\t000001ffffffffff\n")
    node.write("/proc/self/uid_map", "         0       1000          1\n")
    outcome = validate(node, *ONLY, *IN_A_CONTAINER)
    assert (outcome.status, outcome.warning_codes) == (0, ["network.container-memlock"])


@twins("network.small-shm", clues=["/dev/shm", "64 MiB"], fix="--shm-size", warning=True)
def test_a_small_dev_shm(node, broken):
    args = given_one_adapter(node)
    node.mount("/dev/shm", "tmpfs", "rw,size=65536k")
    if not broken:  # a pod's emptyDir lies over the engine's mount
        node.mount("/dev/shm", "tmpfs", "rw,size=976564k,inode64")
    return args


@twins("network.imex-channel", clues=["IMEX channel"], fix="NVreg_CreateImexChannel0", warning=True)
def test_a_stale_imex_channel(node, broken):
    in_an_nvlink_domain(node)
    node.mknod(CHANNEL, 230 if broken else 238, 0)


@twins("network.imex-daemon", clues=["nvidia-imex", "2 nodes"], fix="systemctl", warning=True)
def test_the_imex_daemon_is_down(node, broken):
    in_an_nvlink_domain(node)
    node.mknod(CHANNEL, 238, 0)
    node.write("/etc/nvidia-imex/nodes_config.cfg", "# the rack\n10.0.0.1\n10.0.0.2\n")
    if not broken:
        node.process(1600, "/usr/bin/nvidia-imex")


def test_the_daemon_needs_its_list_of_nodes_before_it_can_start(node):
    in_an_nvlink_domain(node)
    node.write("/etc/systemd/system/nvidia-imex.service", "[Service]\n")
    node.link("/etc/systemd/system/multi-user.target.wants/nvidia-imex.service", "../nvidia-imex.service")
    assert validate(node, *ONLY).finding("network.imex-daemon")["fix"].startswith("List the address of each node")


def no_cluster(node):
    node.nvml(fabric_state=3)


def under_the_dra_driver(node):
    node.mkdir("/var/lib/kubelet/plugins/compute-domain.nvidia.com")


def under_slurms_plugin(node):
    node.write("/etc/slurm/slurm.conf", "SwitchType=switch/nvidia_imex\n")


def with_its_own_switches(node):
    node.nvswitches()


@pytest.mark.parametrize("change", [no_cluster, under_the_dra_driver, under_slurms_plugin, with_its_own_switches])
def test_nodes_that_need_no_imex_channel(node, change):
    in_an_nvlink_domain(node)
    assert validate(node, *ONLY).warning_codes == ["network.imex-channel"]
    change(node)
    assert validate(node, *ONLY).warning_codes == []


def test_only_a_container_for_work_across_nodes_needs_a_channel(node):
    in_an_nvlink_domain(node)
    assert validate(node, *ONLY, *IN_A_CONTAINER).warning_codes == []
    adapter(node, 0)
    assert validate(node, *ONLY, *IN_A_CONTAINER).warning_codes == ["network.imex-channel"]

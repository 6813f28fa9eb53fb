"""What works now and will not come back, beyond the kernel module."""

from tests.support.node import CONTAINERD_CONFIG, H100
from tests.support.twins import twins


def service(node, name, enabled):
    node.write(f"/usr/lib/systemd/system/{name}.service", "[Service]\n")
    if enabled:
        node.link(f"/etc/systemd/system/multi-user.target.wants/{name}.service", f"/lib/systemd/system/{name}.service")


@twins("cuda.fabric-manager-not-enabled", fix="systemctl enable nvidia-fabricmanager", warning=True)
def test_fabric_manager_was_only_started(node, broken):
    node.healthy(model=H100, gpus=8).nvswitches()
    node.program("/usr/bin/nv-fabricmanager", f"Fabric Manager version is : {node.version}")
    node.process(900, "/usr/bin/nv-fabricmanager")
    service(node, "nvidia-fabricmanager", enabled=not broken)


@twins("toolkit.cdi-spec-volatile", clues=["/run/cdi/nvidia.json"], fix="systemctl enable nvidia-cdi", warning=True)
def test_cdi_spec_only_in_run(node, broken):
    node.healthy().cdi(path="/run/cdi/nvidia.json")
    node.write(CONTAINERD_CONFIG, 'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = true\n')
    service(node, "nvidia-cdi-refresh", enabled=not broken)

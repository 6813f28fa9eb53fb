"""Fixes for platforms whose driver does not come from a package manager."""

from gpuvalidate.node.access.root import Root
from gpuvalidate.node.driver.installation import installation
from gpuvalidate.node.system.machine import known_distribution

ON_GKE = "Drain the node and recreate it, so that GKE installs {what}: the node pool's gpu-driver-version chooses it"
ON_COREOS = "Have the NVIDIA GPU Operator install {what}: CoreOS takes no packages, so see the operator's pods"
ON_ANY_IMAGE = "Drain the node, then replace it with one whose image has {what}"
BY_SOURCE = {
    "wsl": "On Windows, install the current NVIDIA driver, then run: wsl --shutdown. Install no Linux driver in WSL",
    "jetson": "Install {what} from the JetPack release of this Jetson, then reboot. Other Linux drivers do not fit it",
    "gke": ON_GKE,
}
BY_IMAGE = {
    "bottlerocket": "Drain the node, then replace it with an NVIDIA variant of Bottlerocket that has {what}",
    "cos": "Drain the node and recreate it with {what}: GKE installs the driver, and elsewhere cos-extensions does",
    "flatcar": "Have Flatcar install {what}: /etc/flatcar/nvidia-metadata chooses the driver, and journalctl -u nvidia"
    " shows why it failed. Then drain the node and reboot it",
    "nixos": "Declare {what} in the NixOS configuration (hardware.nvidia), run nixos-rebuild boot, then drain the node"
    " and reboot it",
    "talos": "Drain the node, then run talosctl upgrade with an image whose NVIDIA extensions have {what}",
}


def platform_fix(root: Root, what: str) -> str | None:
    """A whole fix that gets `what`, such as "driver 570", where the platform brings the driver. Otherwise None."""
    source = installation(root).source
    if source in BY_SOURCE:
        return BY_SOURCE[source].format(what=what)
    system = known_distribution(root)
    if system.is_coreos:
        return ON_COREOS.format(what=what)
    if source == "image" or system.family == "image":
        return BY_IMAGE.get(system.id, ON_ANY_IMAGE).format(what=what)
    return None

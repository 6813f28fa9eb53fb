"""How IMEX is set up, the service through which GPUs of different nodes share memory over NVLink."""

import re

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.root import Root

CHANNELS = "/dev/nvidia-caps-imex-channels"
CHANNEL_DEVICE = "nvidia-caps-imex-channels"  # its name in /proc/devices
DAEMON = "nvidia-imex"
CONFIG_DIRECTORY = "/etc/nvidia-imex"
NODES_FILE = f"{CONFIG_DIRECTORY}/nodes_config.cfg"
SLURM_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


@fact
def imex_domain_size(root: Root) -> int:
    """Return how many nodes the daemon's config lists."""
    config = root.text(f"{CONFIG_DIRECTORY}/config.cfg") or ""
    paths = re.findall(r"^IMEX_NODE_CONFIG_FILE=(/\S+)", config, re.MULTILINE) or [NODES_FILE]
    return len(re.findall(r"^[ \t]*[^#\s]", root.text(paths[-1]) or "", re.MULTILINE))


@fact
def slurm_makes_channels(root: Root) -> bool:
    """Tell whether Slurm creates a channel for each job."""
    plugin = re.compile(r"^[ \t]*SwitchType=switch/nvidia_imex", re.MULTILINE | re.IGNORECASE)
    return any(plugin.search(root.text(path) or "") for path in SLURM_CONFIGS)

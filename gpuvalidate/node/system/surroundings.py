"""Whether gpuvalidate itself runs in a container."""

import os
from collections.abc import Mapping

CONTAINER_VARIABLES = (
    "container",
    "KUBERNETES_SERVICE_HOST",
    "APPTAINER_CONTAINER",
    "SINGULARITY_CONTAINER",
    "ENROOT_PID",
)
CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")


def inside_a_container(environ: Mapping[str, str]) -> bool:
    """Return whether this process runs in a container."""
    if any(map(environ.get, CONTAINER_VARIABLES)) or any(map(os.path.exists, CONTAINER_FILES)):
        return True
    try:
        with open("/proc/self/mountinfo", errors="replace") as file:
            mounts = [line.split() for line in file]
    except OSError:
        return False
    mount_points = {fields[4] for fields in mounts}
    root_is_overlay = any(fields[4] == "/" and "overlay" in fields for fields in mounts)
    # Engines that leave no marker file still bind these two over the image's own.
    return root_is_overlay and {"/etc/hosts", "/etc/resolv.conf"} <= mount_points

"""Where NVIDIA's GPU Operator keeps its files on a node."""

DRIVER_CONTAINER = "/run/nvidia/driver"
VALIDATIONS = "/run/nvidia/validations"
DRIVER_CONTAINER_READY = f"{VALIDATIONS}/.driver-ctr-ready"
WORKLOAD_TYPE = f"{VALIDATIONS}/workload-type"
TOOLKIT_HOMES = ("/usr/local/nvidia/toolkit", "/home/kubernetes/bin/nvidia/toolkit", "/opt/nvidia/toolkit")

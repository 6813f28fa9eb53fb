"""Turn what `nvidia-smi -q` or `nvidia-smi -q -x` printed into the NVML survey that a live run makes."""

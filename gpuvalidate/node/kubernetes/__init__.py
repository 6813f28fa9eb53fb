"""What the kubelet and the GPU Operator keep on a node."""

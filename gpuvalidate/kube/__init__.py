"""Talk to Kubernetes' API server, and read its Nodes and Pods."""

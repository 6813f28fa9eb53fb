"""Validate the nodes of a Kubernetes cluster, with a Job for each."""

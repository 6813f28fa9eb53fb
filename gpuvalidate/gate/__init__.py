"""Close a broken node, and reopen it only on proof: with a taint on Kubernetes, with a drain on Slurm."""

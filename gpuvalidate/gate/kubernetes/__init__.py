"""The gate's marks on a Node: the condition, the taints and the record."""

"""The machine, its distribution and its processes."""

"""The result of a run, for one node and for a fleet."""

"""The report of one node, as plain data."""

"""What checks learn from the API server, the workload pod included."""

"""The checks of the load test."""

"""The summary of many nodes' reports: like causes grouped, version skew and outliers."""

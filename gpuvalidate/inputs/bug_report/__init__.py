"""Turn nvidia-bug-report.log into the facts that a live run reads."""

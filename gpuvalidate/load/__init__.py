"""The load test: probes that work the GPUs hard, and what they found."""

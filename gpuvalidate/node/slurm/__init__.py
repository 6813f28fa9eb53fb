"""Slurm's config, its numbers for the GPUs, and the job that we run for."""

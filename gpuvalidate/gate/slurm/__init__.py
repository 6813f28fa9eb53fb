"""Slurm's prolog, epilog and health check: drain a broken node, and resume it once it is proven."""

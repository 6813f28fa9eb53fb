"""What a validator is written with. `gpuvalidate.__all__` has the stable names."""

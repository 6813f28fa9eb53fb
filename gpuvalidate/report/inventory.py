ONLY_SOME_LISTED = "nvidia-smi lists only"

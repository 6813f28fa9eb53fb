"""Who has a GPU, or is about to."""

"""Compare like nodes with each other, and find those that stand apart."""

"""The files that stand for a node: tell their kind, and turn each into facts."""

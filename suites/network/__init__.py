"""The checks of the network validator."""

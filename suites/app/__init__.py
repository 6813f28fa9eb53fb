"""The checks of the app validator."""

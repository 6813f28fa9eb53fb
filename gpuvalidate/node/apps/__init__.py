"""An application's Python environment: where it is, and what its files say of its GPU packages."""

"""One module for each kind of input, with a `KIND`: see ../kind.py. A module that is put here is found by itself."""

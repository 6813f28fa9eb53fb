"""The inside of a forked run: the validators as pytest plugins, and their checks as pytest items."""

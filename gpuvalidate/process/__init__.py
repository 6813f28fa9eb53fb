"""Our own process: its logs, its signals, its usage errors and the text that it prints."""

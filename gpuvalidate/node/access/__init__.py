"""The one door to a node: its files, its programs, child processes, and the recording of what they gave."""

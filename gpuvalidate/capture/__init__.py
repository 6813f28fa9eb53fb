"""The capture file, and its anonymizing."""

"""What a command does before it validates: turn the options into Settings, and deal with old reports."""

"""What the commands share: from options to Settings, the files that they name, and what a fleet's commands need."""

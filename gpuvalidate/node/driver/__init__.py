"""Where the driver's user space is, where it came from, and what each root sees of it."""

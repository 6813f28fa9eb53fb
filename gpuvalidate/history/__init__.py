"""What runs remember under --state-dir. Checks read it as a fact, and only the supervisor writes it."""

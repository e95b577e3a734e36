"""What an operator sees of the daemon, and can tell it."""

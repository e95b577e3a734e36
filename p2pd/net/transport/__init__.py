"""From a TCP socket to an encrypted connection with streams."""

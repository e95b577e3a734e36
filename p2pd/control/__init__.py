"""The control socket: its messages, its client and its server."""

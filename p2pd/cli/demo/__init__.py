"""A real swarm on this machine, beside one node alone."""

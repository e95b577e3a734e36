"""A real swarm on this machine, with a death and a late arrival on the way."""

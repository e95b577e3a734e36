"""Whether a swarm learns faster than one node. See docs/measurements.md."""

"""Whether a swarm learns faster than one node. See docs/learning.md."""

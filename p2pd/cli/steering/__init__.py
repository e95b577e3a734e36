"""Changing a run, or a node, while it goes on."""

"""Queueing runs for the same members, and comparing them."""

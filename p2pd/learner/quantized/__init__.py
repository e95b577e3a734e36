"""Frozen 4-bit linear layers, and the checkpoints that hold them."""

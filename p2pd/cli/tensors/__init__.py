"""Inspecting, converting and merging tensor files."""

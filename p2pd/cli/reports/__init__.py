"""Showing what a node is doing: once, live, or as a page."""

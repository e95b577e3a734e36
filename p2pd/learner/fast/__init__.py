"""Faster ways to the same numbers. Each is compared with the plain way on its device before it is used."""

"""Inviting, listing and revoking members."""

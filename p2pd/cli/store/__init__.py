"""Pinning, verifying and exporting what a home stores."""

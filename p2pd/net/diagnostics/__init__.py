"""Measuring links and testing addresses, for `p2pd doctor` and `p2pd ping`."""

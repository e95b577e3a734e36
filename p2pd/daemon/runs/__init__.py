"""Going on from one run to the next, with the same members."""

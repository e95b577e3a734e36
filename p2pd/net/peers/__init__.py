"""Finding, dialling and admitting members."""

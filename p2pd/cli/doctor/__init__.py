"""Finding out why a node does not train or connect."""

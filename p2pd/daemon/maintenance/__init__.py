"""Looking after the store: pruning it, repairing it and watching its disk."""

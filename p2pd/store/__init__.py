"""What a node keeps on disk: artifact files and the ledger."""

"""A node's data: from files in any format to rows of tokens. Nothing here imports torch."""

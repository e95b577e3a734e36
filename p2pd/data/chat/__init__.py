"""A conversation as the text that its chat template writes, and the spans of that text that are answers."""

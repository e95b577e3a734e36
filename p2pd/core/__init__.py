"""Ids, keys, records, tokens, configuration and errors: what every other package shares."""

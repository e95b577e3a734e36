"""Moving artifacts between neighbours, chunk by chunk."""

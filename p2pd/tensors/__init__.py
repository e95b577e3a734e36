"""Tensors as numpy arrays: inventory, storage layouts, files, codecs and the merge. Never loads torch."""

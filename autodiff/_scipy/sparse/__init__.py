"""Sparse matrices whose stored values are tracked. Nothing here makes one dense."""

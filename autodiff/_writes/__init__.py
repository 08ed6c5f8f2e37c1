"""Writes and views with the semantics of the library's arrays."""

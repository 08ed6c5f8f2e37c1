"""Declaring, calling and recording an op, and running backward."""

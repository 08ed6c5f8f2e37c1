"""`trace`, and the report that it fills."""

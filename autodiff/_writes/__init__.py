"""Assignment to Tensors, and views that share it. Start with `memory.py`, and then `assign.py`."""

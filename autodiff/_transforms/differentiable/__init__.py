"""`differentiable`: code is run from rewritten source, whose hooks see what NumPy never asks."""

"""NumPy's, SciPy's and CuPy's own functions, on Tensors. Importing a family fills the table."""

from gradbridge.autodiff._numpy import dispatch, numerics, shapes, statistics

__all__ = ["dispatch", "numerics", "shapes", "statistics"]

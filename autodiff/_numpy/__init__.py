"""NumPy's, SciPy's and CuPy's own functions, on Tensors. Importing a family fills the table."""

from gradbridge.autodiff._numpy import (
    dispatch,
    histograms,
    index_tricks,
    linalg,
    numerics,
    ordering,
    pointwise,
    polynomials,
    reductions,
    shapes,
    signals,
    statistics,
)

__all__ = [
    "dispatch",
    "histograms",
    "index_tricks",
    "linalg",
    "numerics",
    "ordering",
    "pointwise",
    "polynomials",
    "reductions",
    "shapes",
    "signals",
    "statistics",
]

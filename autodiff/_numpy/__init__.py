"""NumPy's functions, and the ufuncs of SciPy and CuPy, on Tensors. Start with `dispatch.py`.

Each other file implements a family of them with ops, and registers those in `table.py` on import.
"""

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

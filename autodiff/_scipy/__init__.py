"""SciPy's functions, with derivatives. SciPy computes the values, and a rule adds the rest.

`gb.differentiable` sends SciPy's calls and operators here. Nothing here imports a part of SciPy
that the caller has not loaded.
"""

from gradbridge.autodiff._scipy.dense_matrix import DenseMatrix
from gradbridge.autodiff._scipy.dispatch import (
    belongs,
    functions_with_rules,
    lacks_rule,
    replacement,
)

__all__ = ["DenseMatrix", "belongs", "functions_with_rules", "lacks_rule", "replacement"]

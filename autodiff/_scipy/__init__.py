"""SciPy's functions, with derivatives. SciPy computes the values, and a rule adds the rest.

`gb.differentiable` sends SciPy's calls and operators here. Nothing here imports a part of SciPy
that the caller has not loaded.
"""

from gradbridge.autodiff._scipy.dispatch import belongs, functions_with_rules, replacement

__all__ = ["belongs", "functions_with_rules", "replacement"]

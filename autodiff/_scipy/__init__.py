"""SciPy's functions, with derivatives. SciPy computes the values, and a rule adds the derivative.

`gb.differentiable` sends SciPy's calls and operators to `dispatch.py`. Read `registry.py` for how a
rule is declared, and `mechanisms.py` for what rules are built from. Nothing here imports a part of
SciPy that the caller has not loaded.
"""

from gradbridge.autodiff._scipy.dispatch import (
    belongs,
    functions_with_rules,
    lacks_rule,
    replacement,
)
from gradbridge.autodiff._scipy.values import MatrixResult, StandIn

__all__ = [
    "MatrixResult",
    "StandIn",
    "belongs",
    "functions_with_rules",
    "lacks_rule",
    "replacement",
]

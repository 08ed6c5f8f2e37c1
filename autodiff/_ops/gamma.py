"""The gamma and beta functions. Sums of `gammaln` would cancel, so each has its own kernel."""

from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._ops.arrays import paired
from gradbridge.autodiff._ops.elementary import expm1, log1p
from gradbridge.autodiff._ops.logic import where
from gradbridge.autodiff._ops.special import digamma, kernel
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped

# The series of `log(x) - digamma(x)`: the coefficient of `x ** -power`, by power. It is exact to
# float64's precision for an `x` of `_SERIES_FROM` or more.
_SERIES = {1: 1 / 2, 2: 1 / 12, 4: -1 / 120, 6: 1 / 252, 8: -1 / 240, 10: 1 / 132}
_SERIES |= {12: -691 / 32760, 14: 1 / 12}
_SERIES_FROM = 10


def _betaln_slope(x: Operand, y: Operand) -> Shaped:
    """`digamma(x) - digamma(x + y)`, accurate also where `y` is tiny beside `x`.

    Both arguments are raised by the recurrence of digamma (`head`), until its series holds
    (`tail`). In each sum, the terms that would cancel are subtracted analytically.
    """
    x, y = paired(x, y)
    positive = (x > 0) & (x + y > 0)
    direct = digamma(where(positive, 1, x)) - digamma(where(positive, 1, x + y))
    x, y = where(positive, x, 1), where(positive, y, 1)
    growth, inverse = log1p(y / (x + _SERIES_FROM)), 1 / (x + _SERIES_FROM)
    tail = sum(c * inverse**power * expm1(-power * growth) for power, c in _SERIES.items())
    head = sum(y / (x + y + step) / (x + step) for step in range(_SERIES_FROM))
    return where(positive, tail - growth - head, direct)


@op(x=lambda x, out: (out, digamma(x)), memory_bound=True, wide=True)
def gamma(xp: Namespace, x: Array, /) -> Result:
    """The gamma function of a real `x`."""
    return kernel("gamma", x)


@op(x=_betaln_slope, y=lambda x, y: _betaln_slope(y, x), memory_bound=True, wide=True)
def betaln(xp: Namespace, x: Array, y: Array, /) -> Result:
    """`log(abs(beta(x, y)))`"""
    x, y = paired(x, y)
    return kernel("betaln", y, x)


@op(
    x=lambda x, y, out: (out, _betaln_slope(x, y)),
    y=lambda x, y, out: (out, _betaln_slope(y, x)),
    memory_bound=True,
    wide=True,
)
def beta(xp: Namespace, x: Array, y: Array, /) -> Result:
    """`gamma(x) * gamma(y) / gamma(x + y)`"""
    x, y = paired(x, y)
    return kernel("beta", y, x)

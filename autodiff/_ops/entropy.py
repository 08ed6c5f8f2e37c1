"""Logarithms of probabilities, with SciPy's values and the true slopes where one of them is 0."""

import math

import numpy as np

from gradbridge.adapters._contract.types import Array, Function, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._ops.activations import log_sigmoid, sigmoid
from gradbridge.autodiff._ops.arrays import floating, is_array, paired
from gradbridge.autodiff._ops.dtypes import finfo
from gradbridge.autodiff._ops.elementary import log, log1p
from gradbridge.autodiff._ops.logic import isnan, quotient_or_zero, where
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped

_quiet = np.errstate(all="ignore")  # SciPy's functions give no warnings, so neither do these


def _times_logarithm(logarithm: Function, x: Array, y: Array) -> Array:
    """`x * logarithm(y)`, and 0 where `x` is 0, unless `y` is NaN."""
    x, y = paired(x, y)
    return where((x == 0) & ~isnan(y), 0, x * logarithm(y))


def _log_of_operand(logarithm: Function, y: Operand) -> Shaped | float:
    """`logarithm(y)`.

    A Python number stays one, so that it does not promote the gradient's dtype.
    """
    return logarithm(y) if is_array(y) else logarithm(np.asarray(y)).item()


@op(
    x=lambda y: _log_of_operand(log, y),
    y=lambda x, y: quotient_or_zero(x, y),
    memory_bound=True,
    wide=True,
)
@_quiet
def xlogy(xp: Namespace, x: Array, y: Array, /) -> Result:
    """`x * log(y)`, and 0 where `x` is."""
    return _times_logarithm(log, x, y)


@op(
    x=lambda y: _log_of_operand(log1p, y),
    y=lambda x, y: quotient_or_zero(x, 1 + y),
    memory_bound=True,
    wide=True,
)
@_quiet
def xlog1py(xp: Namespace, x: Array, y: Array, /) -> Result:
    """`x * log1p(y)`, and 0 where `x` is."""
    return _times_logarithm(log1p, x, y)


@op(x=lambda x: -1 - log(x), memory_bound=True, wide=True)
def entr(xp: Namespace, x: Array, /) -> Result:
    """`-x * log(x)`, which is 0 at 0 and `-inf` below."""
    x = floating(x)
    return where(x < 0, -math.inf, 0 - xlogy(x, x))


def _log_ratio(x: Operand, y: Operand) -> Shaped:
    """`log(x / y)`, also where the quotient is near 1, or would overflow."""
    x, y = paired(x, y)
    near = (x > y / 2) & (y > x / 2)
    extreme = ~(x / y > float(finfo(x).tiny)) | (x / y == math.inf)
    apart = log(where(extreme, x, x / where(extreme, 1, y))) - log(where(extreme, y, 1))
    return where(near, log1p(where(near, x - y, 0) / where(near, y, 1)), apart)


@op(
    x=lambda x, y: where((x == 0) & (y == 0), math.inf, _log_ratio(x, y) + 1),
    y=lambda x, y: -quotient_or_zero(x, y),
    memory_bound=True,
    wide=True,
)
@_quiet
def rel_entr(xp: Namespace, x: Array, y: Array, /) -> Result:
    """`x * log(x / y)`, which is 0 where `x` is, and `inf` for a negative `x` or `y`."""
    x, y = paired(x, y)
    outside = where((x == 0) & (y >= 0), xp.zeros_like(x), math.inf)
    return where(((x > 0) & (y > 0)) | isnan(x) | isnan(y), x * _log_ratio(x, y), outside)


@op(x=lambda x: 1 / (x * (1 - x)), memory_bound=True, wide=True)
@_quiet
def logit(xp: Namespace, x: Array, /) -> Result:
    """`log(x / (1 - x))`, the inverse of `sigmoid`."""
    x = floating(x)
    middle = 2 * xp.atanh(2 * x - 1)
    return where((x > 0.25) & (x < 0.75), middle, xp.log(x) - xp.log1p(-x))


def _expit_slope(x: Shaped, out: Shaped) -> tuple[Shaped, Shaped]:
    """The factors `1 - out` and `out`.

    The first cancels for a large `x`, and is then computed as `expit(-x)`. In float64 and below 8,
    the subtraction still has 12 digits, and saves an exponential.
    """
    moderate = type(x) is np.ndarray and x.dtype == np.float64 and x.max(initial=0) < 8
    return 1 - out if moderate else expit(-x), out


@op(x=_expit_slope, memory_bound=True, wide=True)
def expit(xp: Namespace, x: Array, /) -> Result:
    """`sigmoid`, with a slope that stays accurate where the result has rounded to 1."""
    return sigmoid(x)


@op(x=lambda x: expit(-x), memory_bound=True, wide=True)
def log_expit(xp: Namespace, x: Array, /) -> Result:
    return log_sigmoid(x)

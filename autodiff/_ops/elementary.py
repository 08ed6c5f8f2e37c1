"""Powers, logarithms, and the trigonometric and hyperbolic functions."""

import math

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.autodiff._engine.declare import Binary, Unary, elementwise, op
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._ops.arithmetic import abs, imag, real
from gradbridge.autodiff._ops.arrays import floating, is_complex
from gradbridge.autodiff._ops.logic import nonzero_or_one, where
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped

_Slope = Shaped | tuple[Shaped, Shaped | complex] | None  # a tuple has factors to apply in turn


def _one_minus_square(out: Shaped) -> Shaped:
    """The slope of `tanh`, with one temporary array where it can be."""
    square = out * out
    # NumPy would reuse the memory of `square` by itself only on the left of a subtraction.
    return np.subtract(1, square, square) if type(square) is np.ndarray else 1 - square


exp = elementwise("exp", x=lambda out: out)
expm1 = elementwise("expm1", x=lambda x: exp(x))  # out + 1 would cancel
log = elementwise("log", x=lambda x: 1 / x)
log1p = elementwise("log1p", x=lambda x: 1 / (1 + x))
log2 = elementwise("log2", x=lambda x: (1 / math.log(2)) / x)
log10 = elementwise("log10", x=lambda x: (1 / math.log(10)) / x)
sqrt = elementwise("sqrt", x=lambda out: 0.5 / out)


def _pow_base_slope(x: Shaped, y: Tensor | Array) -> _Slope:
    """`y * x ** (y - 1)`, but 0 where `y` is 0, even at `x == 0`."""
    if type(y) in SCALARS:
        return (x, 2) if y == 2 else (x ** (y - 1), y) if y else None
    y = y if dtype_of(y) in INEXACT else cast(y, dtype_of(x))
    return y * x ** where((x == 0) & (y == 0), 1, y - 1)


def _pow_exponent_slope(x: Tensor | Array, out: Shaped) -> _Slope:
    """`out * log(x)`, but 0 where `x` is 0 and the power is finite."""
    if type(x) in SCALARS:
        with np.errstate(invalid="ignore"):  # a negative base gives NaN, as an array's would
            return out, np.log(complex(x or 1) if is_complex(out) else float(x or 1)).item()
    x = cast(x, dtype_of(out))
    return out, log(where((x == 0) & (abs(out) <= 1), 1, x))


def _sqrt_one_minus_square(x: Shaped) -> Shaped:
    """`sqrt(1 - x * x)`, factored so that it does not cancel near 1."""
    return sqrt((1 - x) * (1 + x))


pow = elementwise("pow", x=_pow_base_slope, y=_pow_exponent_slope)

sin = elementwise("sin", x=lambda x: cos(x))
cos: Unary = elementwise("cos", x=lambda x: -sin(x))
tan = elementwise("tan", x=lambda out: 1 + out * out)
# On a branch cut, only the result shows which side was taken. So a complex slope is computed from
# the result.
asin: Unary = elementwise(
    "asin", x=lambda x: 1 / (cos(asin(x)) if is_complex(x) else _sqrt_one_minus_square(x))
)
acos: Unary = elementwise(
    "acos", x=lambda x: -1 / (sin(acos(x)) if is_complex(x) else _sqrt_one_minus_square(x))
)
atan = elementwise("atan", x=lambda x: 1 / (1 + x * x))
sinh = elementwise("sinh", x=lambda x: cosh(x))
cosh: Unary = elementwise("cosh", x=lambda x: sinh(x))
tanh = elementwise("tanh", x=_one_minus_square)
asinh: Unary = elementwise(
    "asinh", x=lambda x: 1 / (cosh(asinh(x)) if is_complex(x) else hypot(x, 1.0))
)
acosh: Unary = elementwise(
    "acosh", x=lambda x: 1 / (sinh(acosh(x)) if is_complex(x) else sqrt(x - 1) * sqrt(x + 1))
)
atanh = elementwise("atanh", x=lambda x: 1 / ((1 - x) * (1 + x)))

hypot: Binary = elementwise(
    "hypot", x=lambda x, out: x / nonzero_or_one(out), y=lambda y, out: y / nonzero_or_one(out)
)


def _over_squared_radius(side: Operand, x: Operand, y: Operand) -> Shaped:
    """`side / (x * x + y * y)`, without overflow, and 0 at the origin."""
    radius = nonzero_or_one(hypot(x, y))
    return side / radius / radius


atan2 = elementwise(
    "atan2",
    x=lambda x, y: _over_squared_radius(y, x, y),
    y=lambda x, y: _over_squared_radius(-x, x, y),
)


def _logaddexp_slope(x: Shaped, y: Shaped | float) -> Shaped:
    """exp(x) / (exp(x) + exp(y)), which is a half where both are the same infinity."""
    same = (x == y) & ((x == math.inf) | (x == -math.inf))
    with np.errstate(invalid="ignore"):
        return exp(-logaddexp(where(same, 0, y - x), 0.0))


logaddexp = elementwise(
    "logaddexp", x=lambda x, y: _logaddexp_slope(x, y), y=lambda x, y: _logaddexp_slope(y, x)
)


def angle(z: Operand, /) -> Result:
    z = floating(z)
    return atan2(imag(z), real(z))


@op(x=lambda out: 1 / (3 * out * out), memory_bound=True, wide=True)
def cbrt(xp: Namespace, x: Array, /) -> Result:
    if native := owner_of(x := floating(x)).kernel("cbrt"):
        return native(x)
    return xp.sign(x) * xp.abs(x) ** (1 / 3)

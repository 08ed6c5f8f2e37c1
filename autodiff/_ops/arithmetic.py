"""Arithmetic, the parts of complex numbers, rounding, and the functions with kinks."""

from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.autodiff._engine.declare import elementwise, op
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import is_complex, library, raw
from gradbridge.autodiff._ops.logic import isnan, masked, nonzero_or_one, signbit, where
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped

add = elementwise("add", x=1, y=1, wide=False)
subtract = elementwise("subtract", x=1, y=-1, wide=False)
positive = elementwise("positive", x=1, wide=False)
negative = elementwise("negative", x=-1, wide=False)
multiply = elementwise("multiply", x=lambda y: y, y=lambda x: x, wide=False)
divide = elementwise(
    "divide",
    x=lambda grad, y: grad / conj(y),
    y=lambda grad, out, y: -(grad * conj(out)) / conj(y),
    fresh=True,
)
square = elementwise("square", x=lambda x: (x, 2))
# The gradient is multiplied by one factor at a time, since `-out * out` alone may overflow.
reciprocal = elementwise("reciprocal", x=lambda out: (-out, out))

# Complex numbers

_conj = elementwise("conj", x=lambda grad: conj(grad), wide=False)
_real = elementwise("real", x=lambda grad: grad, wide=False, view=True)
_imag = elementwise("imag", x=lambda grad: grad * 1j, wide=False, view=True)


def conj(x: Tensor | Array, /) -> Result:
    """The complex conjugate.

    A real `x` is returned uncopied, so the caller must not write to it.
    """
    if type(x) in SCALARS:
        return x.conjugate()
    x = array_of(x)
    return _conj(x) if is_complex(x) else x


def real(x: Operand, /) -> Result:
    """The real part. A real `x` is returned itself."""
    x = array_of(x)
    return _real(x) if is_complex(x) else x


def imag(x: Operand, /) -> Result:
    """The imaginary part, which for a real `x` is zeros."""
    x = array_of(x)
    if is_complex(x):
        return _imag(x)
    zeros = library(x).xp.zeros_like(raw(x))
    return Tensor(zeros, x._adapter) if type(x) is Tensor else zeros


def squared_magnitude(x: Operand) -> Result:
    """`abs(x) ** 2`, smooth at zero."""
    return square(real(x)) + square(imag(x)) if is_complex(x) else square(x)


abs = elementwise("abs", x=lambda grad, x: grad * sign(x), wide=False, fresh=True)
_sign = elementwise("sign", x=0, wide=False)


def sign(x: Operand, /) -> Result:
    """`x / abs(x)`, and 0 where `x` is 0."""
    x = array_of(x)
    return where(x == 0, 0, x / nonzero_or_one(abs(x))) if is_complex(x) else _sign(x)


# Functions with jumps

ceil = elementwise("ceil", x=0, wide=False)
floor = elementwise("floor", x=0, wide=False)
trunc = elementwise("trunc", x=0, wide=False)
round = elementwise("round", x=0, wide=False)
floor_divide = elementwise("floor_divide", x=0, y=0, wide=False)
remainder = elementwise("remainder", x=1, y=lambda x, y: -floor_divide(x, y))
nextafter = elementwise("nextafter", x=1, y=0, wide=False)
copysign = elementwise(
    "copysign", x=lambda grad, x, out: where(signbit(out), -grad, grad) * sign(x), y=0, wide=False
)

# Functions with kinks


def _extremum_grad(grad: Shaped, lost: Array, tied: Array) -> Shaped:
    """One operand's gradient in `maximum` or `minimum`: 0 where it lost, and half at a tie."""
    return masked(where(tied, grad / 2, grad), ~lost)


maximum = elementwise(
    "maximum",
    x=lambda grad, x, y: _extremum_grad(grad, x < y, x == y),
    y=lambda grad, x, y: _extremum_grad(grad, y < x, x == y),
    wide=False,
    fresh=True,
    sparsity="selection",
)
minimum = elementwise(
    "minimum",
    x=lambda grad, x, y: _extremum_grad(grad, x > y, x == y),
    y=lambda grad, x, y: _extremum_grad(grad, y > x, x == y),
    wide=False,
    fresh=True,
    sparsity="selection",
)


def fmax(x: Shaped | float, y: Shaped | float, /) -> Result:
    """`maximum`, except that a NaN loses to any number. At a tie, `x` gets the gradient."""
    return where(isnan(array_of(y)), x, where(x >= y, x, y))


def fmin(x: Shaped | float, y: Shaped | float, /) -> Result:
    """`minimum`, except that a NaN loses to any number. At a tie, `x` gets the gradient."""
    return where(isnan(array_of(y)), x, where(x <= y, x, y))


# The rules of `clip`. An operand that is NaN becomes the result, and so gets the gradient.


def _clip_x_grad(
    grad: Shaped, x: Shaped, low: Shaped | float | None, high: Shaped | float | None
) -> Shaped:
    grad = grad if low is None else masked(grad, ~(x < low))
    return grad if high is None else masked(grad, ~(x > high))


def _clip_low_grad(grad: Shaped, x: Shaped, low: Shaped, high: Shaped | float | None) -> Shaped:
    return where((x < low if high is None else (x < low) & (low <= high)) | isnan(low), grad, 0)


def _clip_high_grad(grad: Shaped, x: Shaped, low: Shaped | float | None, high: Shaped) -> Shaped:
    return where((x > high if low is None else (x > high) | (low > high)) | isnan(high), grad, 0)


@op(
    x=_clip_x_grad,
    low=_clip_low_grad,
    high=_clip_high_grad,
    memory_bound=True,
    sparsity="selection",
)
def _clip(xp: Namespace, x: Array, low: Array, high: Array, /) -> Result:
    if low is None and high is None:
        return library(x).clone(x)
    x = x if low is None else xp.maximum(x, low)
    return x if high is None else xp.minimum(x, high)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Result:
    """`x` limited to the range from `min` to `max`. On a bound, `x` gets the gradient."""
    return _clip(x, min, max)

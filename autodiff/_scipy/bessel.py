"""The Bessel functions of `scipy.special`. Their slopes follow from the neighbouring orders."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating, raw
from gradbridge.autodiff._scipy.elementwise import ELEMENTWISE, elementwise
from gradbridge.autodiff._scipy.mechanisms import formula, host_op
from gradbridge.autodiff._scipy.registry import SciPyCall
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._types import Operand

# Where x exceeds both this and the square of the order, 14 terms of the asymptotic series are
# exact.
_FAR = 40


def _slope_by_recurrence(function: Function, v: Dense | int, x: Operand, sign: int) -> Dense:
    """`(f(v - 1, x) + sign * f(v + 1, x)) / 2`, a Bessel function's slope up to its sign."""
    return (function(v - 1.0, x) + sign * function(v + 1.0, x)) * 0.5


def _scaled_slope(v: Operand, x: Operand, out: Dense, sign: int, near_slope: Function) -> Dense:
    """The slope of `ive`, for a `sign` of -1, or of `kve`, for +1.

    `near_slope(x)` is the slope by the recurrence, which cancels for a large x. There the function
    is a series in `1 / x`, over `sqrt(x)`, and the series is differentiated term by term.
    """
    if not np.any(far := abs(raw(x)) > np.maximum(_FAR, np.square(raw(v), dtype=float))):
        return near_slope(x)
    near, x, v = xp.where(far, 1.0, x), xp.where(far, x, _FAR), np.where(far, raw(v), 0.0)
    step = 1 / x if sign > 0 else -1 / abs(x)
    term: Dense | float = 1.0
    total, weighted = term, term / 2
    for k in range(1, 15):
        term = term * step * ((4 * v * v - (2 * k - 1) ** 2) / (8 * k))
        total, weighted = total + term, weighted + (k + 0.5) * term
    return xp.where(far, -out * (weighted / total / x), near_slope(near))


def _ive_slope(v: Dense | int, x: Operand, out: Dense) -> Dense:
    return _scaled_slope(
        v, x, out, -1, lambda x: _slope_by_recurrence(ive, v, x, 1) - xp.sign(x) * out
    )


def _kve_slope(v: Dense | int, x: Operand, out: Dense) -> Dense:
    return _scaled_slope(v, x, out, 1, lambda x: out - _slope_by_recurrence(kve, v, x, 1))


def _i0e_slope(x: Operand, out: Dense) -> Dense:
    return _scaled_slope(0, x, out, -1, lambda x: i1e(x) - xp.sign(x) * out)


def _k0e_slope(x: Operand, out: Dense) -> Dense:
    return _scaled_slope(0, x, out, 1, lambda x: out - k1e(x))


jv: Function = elementwise("jv", v=None, x=lambda v, x: _slope_by_recurrence(jv, v, x, -1))
yv: Function = elementwise("yv", v=None, x=lambda v, x: _slope_by_recurrence(yv, v, x, -1))
iv: Function = elementwise("iv", v=None, x=lambda v, x: _slope_by_recurrence(iv, v, x, 1))
kv: Function = elementwise("kv", v=None, x=lambda v, x: -_slope_by_recurrence(kv, v, x, 1))
kve: Function = elementwise("kve", v=None, x=_kve_slope)
ive: Function = elementwise("ive", holomorphic=False, v=None, x=_ive_slope)
hankel1: Function = elementwise(
    "hankel1", v=None, x=lambda v, x: _slope_by_recurrence(hankel1, v, x, -1)
)
hankel2: Function = elementwise(
    "hankel2", v=None, x=lambda v, x: _slope_by_recurrence(hankel2, v, x, -1)
)
elementwise("yn", n=None, x=lambda n, x: _slope_by_recurrence(yv, xp.trunc(n * 1.0), x, -1))
elementwise("kn", n=None, x=lambda n, x: -_slope_by_recurrence(kv, xp.trunc(n * 1.0), x, 1))
j0: Function = elementwise("j0", x=lambda x: -j1(x))
y0: Function = elementwise("y0", x=lambda x: -y1(x))
i0: Function = elementwise("i0", x=lambda x: i1(x))
k0: Function = elementwise("k0", x=lambda x: -k1(x))
j1 = elementwise("j1", x=lambda x: _slope_by_recurrence(jv, 1, x, -1))
y1 = elementwise("y1", x=lambda x: _slope_by_recurrence(yv, 1, x, -1))
i1 = elementwise("i1", x=lambda x: _slope_by_recurrence(iv, 1, x, 1))
k1 = elementwise("k1", x=lambda x: -_slope_by_recurrence(kv, 1, x, 1))
i0e: Function = elementwise("i0e", x=_i0e_slope)
k0e: Function = elementwise("k0e", x=_k0e_slope)
i1e = elementwise("i1e", x=lambda x, out: _ive_slope(1, x, out))
k1e = elementwise("k1e", x=lambda x, out: _kve_slope(1, x, out))


# The signs in the slope of f(n), which is (n * f(n - 1) + (n + 1) * f(n + 1)) / (2 n + 1).
_SPHERICAL = {"jn": (1, -1), "yn": (1, -1), "in": (1, 1), "kn": (-1, -1)}


def _spherical_slope(n: Dense, z: Operand, kind: str) -> Dense:
    below, above = (_spherical(order, z, kind=kind) for order in (abs(n - 1), n + 1))
    signs = _SPHERICAL[kind]
    return (signs[0] * n * below + signs[1] * (n + 1) * above) / (2 * n + 1)


@host_op(n=None, z=_spherical_slope)
def _spherical(n: np.ndarray, z: np.ndarray, /, kind: str) -> np.ndarray:
    return getattr(special, f"spherical_{kind}")(n, z)


@formula("special", "spherical_jn spherical_yn spherical_in spherical_kn")
def _spherical_bessel(call: SciPyCall, z: Operand, /, n: ArrayLike, derivative: bool) -> Dense:
    """The last two letters of the function's name, such as "jn", say which kind it is."""
    function = _spherical_slope if derivative else _spherical
    return function(np.asarray(n, int), floating(z), kind=call.function.__name__[-2:])


@formula("special", "jvp yvp ivp kvp")
def _bessel_derivative(call: SciPyCall, z: Operand, /, v: ArrayLike, n: int) -> Dense | float:
    """The `n`th derivative of a Bessel function: the recurrence, applied `n` times."""
    kind = call.function.__name__[:2]
    overall, sign = {"jv": (1, -1), "yv": (1, -1), "iv": (1, 1), "kv": (-1, 1)}[kind]
    terms = (
        math.comb(n, k) * sign**k * ELEMENTWISE[kind](np.add(v, 2.0 * k - n), floating(z))
        for k in range(n + 1)
    )
    return sum(terms) * (overall / 2) ** n

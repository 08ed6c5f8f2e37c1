"""`scipy.special`, beyond the Bessel functions and the ufuncs that the tape has on every device."""

import math

import numpy as np

from gradbridge.adapters._contract.types import Axes, Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import floating, is_complex, raw
from gradbridge.autodiff._ops.entropy import log_expit
from gradbridge.autodiff._ops.special import FAR, bell_tail
from gradbridge.autodiff._scipy import densities
from gradbridge.autodiff._scipy.elementwise import elementwise
from gradbridge.autodiff._scipy.mechanisms import formula
from gradbridge.autodiff._scipy.registry import SciPyCall
from gradbridge.autodiff._scipy.values import Dense, plain
from gradbridge.autodiff._types import Operand

_ROOT_PI = math.sqrt(math.pi)


def _gamma_density(a: Operand, x: Operand) -> Dense:
    infinite = np.isinf(raw(x))
    return xp.where(infinite, 0.0, densities.gamma(xp.where(infinite, 1.0, x), a).value())


def _beta_density(a: Operand, b: Operand, x: Operand) -> Dense:
    return densities.beta(x, a, b).value()


def _student_density(df: Operand, t: Operand) -> Dense:
    infinite = np.isinf(raw(t))
    return xp.where(infinite, 0.0, densities.student(xp.where(infinite, 0.0, t), df).value())


def _beta_quantile_slope(a: Operand, b: Operand, p: Operand, out: Dense, other: Function) -> Dense:
    """One over the density at the quantile `out`.

    Near 1, the quantile has lost the digits of `1 - out`. That difference is then computed
    directly, by the complementary inverse `other` with `a` and `b` swapped.
    """
    if not np.any(high := raw(out) > 0.999):
        return 1 / _beta_density(a, b, out)
    a, b = np.where(high, raw(b), raw(a)), np.where(high, raw(a), raw(b))
    return 1 / _beta_density(a, b, xp.where(high, other(a, b, xp.where(high, p, 0.5)), out))


def _bell_slope(z: Operand, far: np.ndarray, weight: np.ndarray) -> Dense:
    """`weight` times the slope of `exp(-z * z)` in the `far` elements, unless that underflows."""
    matters = far & (weight != 0) & (abs(np.imag(raw(z))) > abs(np.real(raw(z))) - 30)
    z = xp.where(matters, z, 0.0)
    return -2 * weight * z * xp.exp(-z * z)


def _side_of_axis(z: Operand) -> np.ndarray:
    """-1 below the real axis, 1 above it, and 0 so near it that `exp(-z * z)` is negligible."""
    return np.trunc(np.clip(np.imag(raw(z)), -1, 1))


def _wofz_slope(z: Operand, out: Dense) -> Dense:
    far = abs(raw(z)) > FAR
    direct = 2j / _ROOT_PI - 2 * xp.where(far, 0.0, z) * out
    if not np.any(far):
        return direct
    series = bell_tail((1 / xp.where(far, z, FAR)) ** 2) * (-2j / _ROOT_PI)
    return xp.where(far, series + _bell_slope(z, far, 1 - _side_of_axis(z)), direct)


def _dawsn_slope(x: Operand, out: Dense) -> Dense:
    far = abs(raw(x)) > FAR
    direct = 1 - 2 * xp.where(far, 0.0, x) * out
    if not np.any(far):
        return direct
    series = -bell_tail((1 / xp.where(far, x, FAR)) ** 2)
    if is_complex(x):
        series = series + _bell_slope(x, far, 0.5j * _ROOT_PI * _side_of_axis(x))
    return xp.where(far, series, direct)


def _rgamma_slope(x: Dense, out: Dense) -> Dense:
    """Below a half by reflection, since digamma has poles where the function has zeros."""
    low = x < 0.5
    mirrored, angle = xp.where(low, 1 - x, x), math.pi * x
    digamma = xp.digamma(mirrored)
    reflected = (xp.cos(angle) - xp.sin(angle) * digamma / math.pi) / rgamma(mirrored)
    return xp.where(low, reflected, -out * digamma)


# A slope of None refuses that gradient, and a tuple is a product of factors.
elementwise("gammainc", a=None, x=_gamma_density)
elementwise("gammaincc", a=None, x=lambda a, x: -_gamma_density(a, x))
elementwise("betainc", a=None, b=None, x=_beta_density)
elementwise("betaincc", a=None, b=None, x=lambda a, b, x: -_beta_density(a, b, x))
elementwise("stdtr", df=None, t=_student_density)
elementwise("gammaincinv", a=None, p=lambda a, out: 1 / _gamma_density(a, out))
elementwise("gammainccinv", a=None, p=lambda a, out: -1 / _gamma_density(a, out))
betaincinv: Function = elementwise(
    "betaincinv",
    a=None,
    b=None,
    p=lambda a, b, p, out: _beta_quantile_slope(a, b, p, out, betainccinv),
)
betainccinv: Function = elementwise(
    "betainccinv",
    a=None,
    b=None,
    p=lambda a, b, p, out: -_beta_quantile_slope(a, b, p, out, betaincinv),
)

rgamma: Function = elementwise("rgamma", holomorphic=False, x=_rgamma_slope)
elementwise("gammasgn", x=0)
elementwise("loggamma", holomorphic=False, x=lambda x: xp.digamma(x))
elementwise("erfcinv", p=lambda out: (xp.exp(out * out), -_ROOT_PI / 2))
elementwise("erfi", x=lambda x: (xp.exp(x * x), 2 / _ROOT_PI))
elementwise("dawsn", x=_dawsn_slope)
elementwise("wofz", z=_wofz_slope)
elementwise("exp1", x=lambda x: -xp.exp(-x) / x)
elementwise("expi", x=lambda x: xp.exp(x) / x)
elementwise("expm1", x=lambda x: xp.exp(x))
elementwise("log1p", x=lambda x: 1 / (1 + x))
hyp1f1: Function = elementwise(
    "hyp1f1", a=None, b=None, x=lambda a, b, x: (hyp1f1(a + 1, b + 1, x), a / b)
)
hyp2f1: Function = elementwise(
    "hyp2f1",
    a=None,
    b=None,
    c=None,
    z=lambda a, b, c, z: (hyp2f1(a + 1, b + 1, c + 1, z), a * b / c),
)
polygamma: Function = elementwise("polygamma", n=None, x=lambda n, x: polygamma(n + 1, x))


@formula("special")
def logsumexp(
    call: SciPyCall, a: Operand, b: Operand | None, /, axis: Axes, keepdims: bool, return_sign: bool
) -> Dense | tuple[Dense, None]:
    a = floating(a)
    a = a if a.ndim else a[None]
    if return_sign and (is_complex(a) or (b is not None and is_complex(array_of(b)))):
        raise call.refusal("of complex numbers with return_sign=")
    if b is None:
        out = xp.logsumexp(a, axis, keepdims=keepdims)
    else:
        a, b = xp.broadcast_arrays(a, array_of(b))
        peak = np.where(plain(b) == 0, -np.inf, plain(a).real).max(axis, keepdims=True)
        peak = np.where(np.isfinite(peak), peak, 0)
        shifted = a - peak
        hidden = (b == 0) & xp.isinf(xp.exp(shifted))  # a weight of 0 removes even an overflow
        total = xp.sum(b * xp.exp(xp.where(hidden, 0.0, shifted)), axis, keepdims=True)
        out = xp.log(abs(total) if return_sign else total) + peak
    return (out, None) if return_sign else out


@formula("special")
def softmax(call: SciPyCall, x: Operand, /, axis: Axes) -> Dense:
    return xp.softmax(array_of(x), axis)


@formula("special")
def log_softmax(call: SciPyCall, x: Operand, /, axis: Axes) -> Dense:
    return xp.log_softmax(array_of(x), axis)


@formula("special")
def multigammaln(call: SciPyCall, a: Operand, /, d: int) -> Dense | float:
    terms = sum(xp.gammaln(array_of(a) - j / 2) for j in range(int(d)))
    return terms + d * (d - 1) / 4 * math.log(math.pi)


@formula("special")
def softplus(call: SciPyCall, x: Operand, /) -> Dense:
    return -log_expit(-floating(x))

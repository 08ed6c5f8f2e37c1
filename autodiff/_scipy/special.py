"""`scipy.special`, beyond the ufuncs that the tape has on every device."""

import contextlib
import inspect
import math
from collections.abc import Iterable

import numpy as np
from scipy import special

from gradbridge.adapters._contract.types import Axes, Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.declare import Slope
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import floating, is_complex, unsupported
from gradbridge.autodiff._ops.gamma import betaln
from gradbridge.autodiff._scipy.mechanisms import formula, host_op
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Argument, is_tracked, plain
from gradbridge.autodiff._tensor import Operand

_ROOT_PI = math.sqrt(math.pi)

ELEMENTWISE: dict[str, Function] = {}


def _elementwise(name: str, *, holomorphic: bool = True, **slopes: Slope) -> Function:
    """SciPy's function as an op, with a slope for each argument in turn, or None to refuse it."""
    function, path = getattr(special, name), f"scipy.special.{name}"

    def forward(*operands: Operand) -> np.ndarray:
        return function(*operands)

    def run(*operands: Operand) -> Operand:
        for (key, slope), each in zip(slopes.items(), operands, strict=True):
            if slope is None and is_tracked(each):
                raise unsupported(f"{path} with a tracked {key}", "Detach it")
        if not holomorphic and any(is_complex(array_of(each)) for each in operands):
            raise unsupported(f"{path} of a complex number", "Pass a real one")
        return declared(*operands)

    def body(call: SciPyCall, *operands: Operand) -> Operand:
        return run(*operands)

    forward.__name__ = name
    declared = host_op(joint=None, **slopes)(_taking(slopes, forward))
    names: Iterable[str] = slopes
    with contextlib.suppress(ValueError):  # before NumPy 2.4, a ufunc has no signature
        names = list(inspect.signature(function).parameters)[: len(slopes)]
    rule("special", name)(_taking(["call", *names], body))
    ELEMENTWISE[name] = run
    return run


def _taking(names: Iterable[str], function: Function) -> Function:
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _of_order(function: Function, v: Operand, x: Operand, sign: int) -> Operand:
    """The recurrence that gives the slope of every Bessel function."""
    return (function(v - 1.0, x) + sign * function(v + 1.0, x)) * 0.5


def power_log(exponent: Operand, x: Operand) -> Operand:
    """`exponent * log(x)`, which is 0 with a slope of 0 in x where both are 0."""
    return exponent * xp.log(xp.where((array_of(exponent) == 0) & (array_of(x) == 0), 1.0, x))


def _gamma_density(a: Operand, x: Operand) -> Operand:
    endless = xp.isinf(array_of(x))
    x = xp.where(endless, 1.0, x)
    return xp.where(endless, 0.0, xp.exp(power_log(a - 1, x) - x - xp.gammaln(array_of(a))))


def _beta_density(a: Operand, b: Operand, x: Operand) -> Operand:
    return xp.exp(power_log(a - 1, x) + power_log(b - 1, 1 - x) - betaln(a, b))


def t_log_density(t: Operand, df: Operand) -> Operand:
    return -(df + 1) / 2 * xp.log1p(t * t / df) - betaln(df / 2, 0.5) - xp.log(df) / 2


def _rgamma_slope(x: Operand, out: Operand) -> Operand:
    """Below a half by reflection, since digamma has poles where the function has zeros."""
    low = x < 0.5
    mirrored, angle = xp.where(low, 1 - x, x), math.pi * x
    digamma = xp.digamma(mirrored)
    reflected = (xp.cos(angle) - xp.sin(angle) * digamma / math.pi) / rgamma(mirrored)
    return xp.where(low, reflected, -out * digamma)


jv: Function = _elementwise("jv", v=None, x=lambda v, x: _of_order(jv, v, x, -1))
yv: Function = _elementwise("yv", v=None, x=lambda v, x: _of_order(yv, v, x, -1))
iv: Function = _elementwise("iv", v=None, x=lambda v, x: _of_order(iv, v, x, 1))
kv: Function = _elementwise("kv", v=None, x=lambda v, x: -_of_order(kv, v, x, 1))
kve: Function = _elementwise("kve", v=None, x=lambda v, x, out: out - _of_order(kve, v, x, 1))
ive: Function = _elementwise(
    "ive", holomorphic=False, v=None, x=lambda v, x, out: _of_order(ive, v, x, 1) - xp.sign(x) * out
)
hankel1: Function = _elementwise("hankel1", v=None, x=lambda v, x: _of_order(hankel1, v, x, -1))
hankel2: Function = _elementwise("hankel2", v=None, x=lambda v, x: _of_order(hankel2, v, x, -1))
_elementwise("yn", n=None, x=lambda n, x: _of_order(yv, xp.trunc(n * 1.0), x, -1))
_elementwise("kn", n=None, x=lambda n, x: -_of_order(kv, xp.trunc(n * 1.0), x, 1))
j0: Function = _elementwise("j0", x=lambda x: -j1(x))
y0: Function = _elementwise("y0", x=lambda x: -y1(x))
i0: Function = _elementwise("i0", x=lambda x: i1(x))
k0: Function = _elementwise("k0", x=lambda x: -k1(x))
j1 = _elementwise("j1", x=lambda x: _of_order(jv, 1, x, -1))
y1 = _elementwise("y1", x=lambda x: _of_order(yv, 1, x, -1))
i1 = _elementwise("i1", x=lambda x: _of_order(iv, 1, x, 1))
k1 = _elementwise("k1", x=lambda x: -_of_order(kv, 1, x, 1))
i0e: Function = _elementwise("i0e", x=lambda x, out: i1e(x) - xp.sign(x) * out)
k0e: Function = _elementwise("k0e", x=lambda x, out: out - k1e(x))
i1e = _elementwise("i1e", x=lambda x, out: _of_order(ive, 1, x, 1) - xp.sign(x) * out)
k1e = _elementwise("k1e", x=lambda x, out: out - _of_order(kve, 1, x, 1))

gammainc = _elementwise("gammainc", a=None, x=_gamma_density)
gammaincc = _elementwise("gammaincc", a=None, x=lambda a, x: -_gamma_density(a, x))
betainc = _elementwise("betainc", a=None, b=None, x=_beta_density)
betaincc = _elementwise("betaincc", a=None, b=None, x=lambda a, b, x: -_beta_density(a, b, x))
stdtr = _elementwise("stdtr", df=None, t=lambda df, t: xp.exp(t_log_density(t, df)))
_elementwise("gammaincinv", a=None, p=lambda a, out: 1 / _gamma_density(a, out))
_elementwise("gammainccinv", a=None, p=lambda a, out: -1 / _gamma_density(a, out))
_elementwise("betaincinv", a=None, b=None, p=lambda a, b, out: 1 / _beta_density(a, b, out))

rgamma: Function = _elementwise("rgamma", holomorphic=False, x=_rgamma_slope)
_elementwise("gammasgn", x=0)
_elementwise("loggamma", holomorphic=False, x=lambda x: xp.digamma(x))
_elementwise("erfcinv", p=lambda out: (xp.exp(out * out), -_ROOT_PI / 2))
_elementwise("erfi", x=lambda x: (xp.exp(x * x), 2 / _ROOT_PI))
_elementwise("dawsn", x=lambda x, out: 1 - 2 * x * out)
_elementwise("wofz", z=lambda z, out: 2j / _ROOT_PI - 2 * z * out)
_elementwise("exp1", x=lambda x: -xp.exp(-x) / x)
_elementwise("expi", x=lambda x: xp.exp(x) / x)
_elementwise("expm1", x=lambda x: xp.exp(x))
_elementwise("log1p", x=lambda x: 1 / (1 + x))
polygamma: Function = _elementwise("polygamma", n=None, x=lambda n, x: polygamma(n + 1, x))


# The signs in the slope of f(n), which is (n * f(n - 1) + (n + 1) * f(n + 1)) / (2 n + 1).
_SPHERICAL = {"jn": (1, -1), "yn": (1, -1), "in": (1, 1), "kn": (-1, -1)}


def _spherical_slope(n: Operand, z: Operand, kind: str) -> Operand:
    below, above = (_spherical(order, z, kind=kind) for order in (abs(n - 1), n + 1))
    signs = _SPHERICAL[kind]
    return (signs[0] * n * below + signs[1] * (n + 1) * above) / (2 * n + 1)


@host_op(n=None, z=_spherical_slope)
def _spherical(n: np.ndarray, z: np.ndarray, /, kind: str) -> np.ndarray:
    return getattr(special, f"spherical_{kind}")(n, z)


@formula("special", "spherical_jn spherical_yn spherical_in spherical_kn")
def _spherical_bessel(call: SciPyCall, z: Operand, /, n: Argument, derivative: bool) -> Operand:
    function = _spherical_slope if derivative else _spherical
    return function(np.asarray(n, int), floating(z), kind=call.function.__name__[-2:])


@formula("special", "jvp yvp ivp kvp")
def _bessel_derivative(call: SciPyCall, z: Operand, /, v: Argument, n: int) -> Operand:
    kind = call.function.__name__[:2]
    overall, sign = {"jv": (1, -1), "yv": (1, -1), "iv": (1, 1), "kv": (-1, 1)}[kind]
    terms = (
        math.comb(n, k) * sign**k * ELEMENTWISE[kind](np.add(v, 2.0 * k - n), floating(z))
        for k in range(n + 1)
    )
    return sum(terms) * (overall / 2) ** n


@formula("special")
def logsumexp(
    call: SciPyCall, a: Operand, b: Operand, /, axis: Axes, keepdims: bool, return_sign: bool
) -> Argument:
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
def softmax(call: SciPyCall, x: Operand, /, axis: Axes) -> Operand:
    return xp.softmax(array_of(x), axis)


@formula("special")
def log_softmax(call: SciPyCall, x: Operand, /, axis: Axes) -> Operand:
    return xp.log_softmax(array_of(x), axis)


@formula("special")
def multigammaln(call: SciPyCall, a: Operand, /, d: int) -> Operand:
    terms = sum(xp.gammaln(array_of(a) - j / 2) for j in range(int(d)))
    return terms + d * (d - 1) / 4 * math.log(math.pi)


@formula("special")
def softplus(call: SciPyCall, x: Operand, /) -> Operand:
    return xp.softplus(x)

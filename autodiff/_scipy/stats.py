"""The distributions of one variable in `scipy.stats`, frozen or not.

Each is given once, in its standard form. Location, scale, support and inverses follow from that.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating, unsupported
from gradbridge.autodiff._ops.gamma import betaln
from gradbridge.autodiff._scipy.dispatch import replacement
from gradbridge.autodiff._scipy.mechanisms import host_op, valued
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import PATHS, SciPyCall, register
from gradbridge.autodiff._scipy.special import power_log, t_log_density
from gradbridge.autodiff._scipy.values import Argument, SciPyObject, is_tracked, plain
from gradbridge.autodiff._tensor import Operand

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def _normal(z: Operand) -> Operand:
    return -z * z / 2 - _LOG_ROOT_2PI


def _gamma(z: Operand, a: Operand) -> Operand:
    return power_log(a - 1, z) - z - xp.gammaln(a)


def _binomial(k: Operand, n: Operand, p: Operand) -> Operand:
    ways = -xp.log(n + 1) - betaln(n - k + 1, k + 1)
    return ways + power_log(k, p) + power_log(n - k, 1 - p)


# The logarithm of the density, at a point of the support and with the shape parameters.
DENSITIES: dict[str, Function] = {
    "norm": _normal,
    "t": t_log_density,
    "gamma": _gamma,
    "beta": lambda z, a, b: power_log(a - 1, z) + power_log(b - 1, 1 - z) - betaln(a, b),
    "chi2": lambda z, df: _gamma(z / 2, df / 2) - math.log(2),
    "expon": lambda z: -z,
    "lognorm": lambda z, s: _normal(xp.log(z) / s) - xp.log(s * z),
    "uniform": lambda z: 0 * z,
    "laplace": lambda z: -abs(z) - math.log(2),
    "logistic": lambda z: xp.log_sigmoid(z) + xp.log_sigmoid(-z),
    "cauchy": lambda z: -xp.log1p(z * z) - math.log(math.pi),
    "halfnorm": lambda z: _normal(z) + math.log(2),
    "invgamma": lambda z, a: _gamma(1 / z, a) - 2 * xp.log(z),
    "weibull_min": lambda z, c: xp.log(c) + power_log(c - 1, z) - z**c,
    "poisson": lambda k, mu: power_log(k, mu) - mu - xp.gammaln(k + 1),
    "binom": _binomial,
    "bernoulli": lambda k, p: power_log(k, p) + power_log(1 - k, 1 - p),
    "nbinom": lambda k, n, p: (
        -xp.log(n + k) - betaln(n, k + 1) + power_log(n, p) + power_log(k, 1 - p)
    ),
}

# The slope of the distribution function in the last shape parameter, over the density.
_BY_SHAPE: dict[str, Function] = {
    "lognorm": lambda z, s: -z * xp.log(z) / s,
    "weibull_min": lambda z, c: z * xp.log(z) / c,
    "poisson": lambda k, mu: -1.0,
    "binom": lambda k, n, p: (k - n) / xp.where(k == n, 1.0, 1 - p),
    "bernoulli": lambda k, p: (k - 1) / xp.where(k == 1, 1.0, 1 - p),
    "nbinom": lambda k, n, p: (n + k) / p,
}

_DENSITY, _TAILS = ("pdf", "logpdf", "pmf", "logpmf"), ("cdf", "logcdf", "sf", "logsf")
_METHODS = (*_DENSITY, *_TAILS, "ppf", "isf")


def _inside(dist: SciPyObject, z: Operand, shapes: Sequence[Operand]) -> tuple[Operand, Operand]:
    """Where the log density is finite, and `z` with a harmless point in place of the others."""
    inside = np.isfinite(_log_density(dist)(plain(z), *plain(shapes)))
    return inside, xp.where(inside, z, 0.0 if isinstance(dist, stats.rv_discrete) else 0.5)


def _log_density(dist: SciPyObject) -> Function:
    return dist.logpmf if isinstance(dist, stats.rv_discrete) else dist.logpdf


def _slopes(
    grad: Operand, ghosts: Argument, operands: Argument, out: Operand, dist: SciPyObject, kind: str
) -> list[Operand]:
    """Every distribution function and quantile function has its slopes from the density."""
    at, *shapes = operands
    inverse, upper = kind in ("ppf", "isf"), "sf" in kind
    with np.errstate(all="ignore"):
        inside, z = _inside(dist, out if inverse else at, shapes)
        log_density = DENSITIES[dist.name](z, *shapes)
        if kind.startswith("log"):  # a ratio, which stays finite far into a tail
            inside = inside & np.isfinite(plain(out))
            log_density = log_density - xp.where(inside, out, 0.0)
    slope = xp.exp(xp.where(inside, -log_density if inverse else log_density, -np.inf))
    to_point = (-grad if upper else grad) * slope
    grads = [to_point, *[None] * len(shapes)]
    if shapes and ghosts[-1] is not None:
        shapes = [xp.where(inside, each, 0.5) for each in shapes]
        weight = xp.where(inside, -grad, 0.0) if inverse else to_point
        grads[-1] = weight * _BY_SHAPE[dist.name](z, *shapes)
    return grads


@host_op(joint=_slopes)
def _distribution_function(*operands: np.ndarray, dist: SciPyObject, kind: str) -> np.ndarray:
    return getattr(dist, kind)(*operands)


def _parameters(
    call: SciPyCall, dist: SciPyObject, args: Argument, kwds: Argument
) -> dict[str, Operand]:
    """The shape parameters, the location and the scale, by name."""
    if dist.name not in DENSITIES or type(dist) is not type(getattr(stats, dist.name)):
        raise unsupported(call.name, "Write out its density")
    names = [*(dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    given = {"loc": 0.0, "scale": 1.0} | dict(zip(names, args, strict=False)) | kwds
    return {name: floating(given[name]) for name in names}


def _evaluate(
    call: SciPyCall, dist: SciPyObject, x: Operand, args: Argument, kwds: Argument
) -> Operand:
    value, kind = call(), call.function.__name__
    call.name = f"scipy.stats.{dist.name}.{kind}"
    parameters = _parameters(call, dist, args, kwds)
    *shapes, loc, scale = parameters.values()
    discrete, x = isinstance(dist, stats.rv_discrete), floating(x)

    refused = list(parameters)[: len(shapes) - (dist.name in _BY_SHAPE)] * (kind not in _DENSITY)
    if discrete:
        refused += ["loc", *(parameters if kind in ("ppf", "isf") else ())]
        x, shift = plain((x, loc))  # it is flat between its steps
        x = x if kind in _DENSITY else np.floor(x - shift) + shift
    for name in refused:
        if is_tracked(parameters[name]):
            raise call.refusal(f"with a tracked {name}", "Detach it")

    with np.errstate(all="ignore"):
        if kind in ("ppf", "isf"):
            z = _distribution_function(x, *shapes, dist=dist, kind=kind)
            out = loc + scale * xp.where(np.isfinite(plain(z)), z, 0.0)
        elif kind in _TAILS:
            out = _distribution_function(_standard(x, loc, scale), *shapes, dist=dist, kind=kind)
        else:
            inside, z = _inside(dist, _standard(x, loc, scale), shapes)
            shapes = [xp.where(inside, each, 0.5) for each in shapes]
            out = xp.where(inside, DENSITIES[dist.name](z, *shapes) - xp.log(scale), -np.inf)
            out = out if kind.startswith("log") else xp.exp(out)
        return valued(call, value, out)


def _standard(x: Operand, loc: Operand, scale: Operand) -> Operand:
    """A missing point, or the edge of an open bin, sends no gradient to the scale."""
    endless = ~np.isfinite(plain(x))
    if not endless.any():
        return (x - loc) / scale
    return xp.where(endless, plain(x), (xp.where(endless, 0.0, x) - loc) / scale)


def _unfrozen(
    call: SciPyCall,
    self: SciPyObject,
    x: Operand,
    k: Operand,
    q: Operand,
    args: Argument,
    kwds: Argument,
    /,
) -> Operand:
    """SciPy calls the point x, k or q, by the method."""
    (point,) = (each for each in (x, k, q) if each is not None)
    return _evaluate(call, self, point, args, kwds)


def _freeze(call: SciPyCall, self: SciPyObject, args: Argument, kwds: Argument, /) -> TrackedObject:
    """As in SciPy, it sees later writes to its parameters."""
    return TrackedObject(call(), "dist", args=args, kwds=kwds)


def _frozen(call: SciPyCall, self: SciPyObject, x: Operand, k: Operand, q: Operand, /) -> Operand:
    (point,) = (each for each in (x, k, q) if each is not None)
    return replacement(getattr(self.dist, call.function.__name__))(point, *self.args, **self.kwds)


for _family, _example in (stats.rv_continuous, stats.norm()), (stats.rv_discrete, stats.poisson(1)):
    register("scipy.stats", _family.__call__, _freeze)
    register("scipy.stats", _family.freeze, _freeze)
    for _name in _METHODS:
        if hasattr(_family, _name):
            register(f"scipy.stats's {_name}", getattr(_family, _name), _unfrozen)
            register(f"scipy.stats's {_name}", getattr(type(_example), _name), _frozen)
PATHS.extend(("stats", name) for name in DENSITIES)

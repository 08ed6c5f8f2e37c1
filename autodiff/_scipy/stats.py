"""The methods of the distributions of one variable in `scipy.stats`, frozen or not.

SciPy computes each value. Its derivatives come from the formulas in `families.py`, which are for
location 0 and scale 1. This file adds the location, the scale, the edges of the support, and
quantiles. Throughout, `kind` is the method's name, such as "logcdf", and `z` is `(x - loc) /
scale`.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._ops.arrays import floating, unsupported
from gradbridge.autodiff._scipy.dispatch import replacement
from gradbridge.autodiff._scipy.families import FAMILIES, Family
from gradbridge.autodiff._scipy.mechanisms import host_op, with_value
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import PATHS, SciPyCall, register
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, is_tracked, plain
from gradbridge.autodiff._types import Operand

_DENSITY, _TAILS = ("pdf", "logpdf", "pmf", "logpmf"), ("cdf", "logcdf", "sf", "logsf")
_QUANTILES = "ppf", "isf"
_METHODS = (*_DENSITY, *_TAILS, *_QUANTILES)


def _only_where(chosen: np.ndarray, *operands: Dense) -> list[Dense]:
    """The operands, with a constant 0.5 outside `chosen`. That is valid for every parameter."""
    return [each if chosen.all() else xp.where(chosen, each, 0.5) for each in operands]


def _tail_slope(family: Family, kind: str, operands: Sequence[Dense], out: Dense) -> Dense:
    """The slope of a distribution function, or of its logarithm, whose value is `out`."""
    density = family.cdf_density or family.density
    if not kind.startswith("log"):
        slope = density(*operands).value()
    else:  # the density over the probability, in logarithms where both may underflow
        small = np.asarray(plain(out) < -1)
        *far, far_out = _only_where(small, *operands, out)
        *near, near_out = _only_where(~small, *operands, out)
        ratio = xp.exp(density(*far).log() - far_out)
        slope = xp.where(small, ratio, density(*near).value() / xp.exp(near_out))
    return -slope if "sf" in kind else slope


def _scipy_method_vjp(
    grad: Dense,
    ghosts: Sequence[Ghost | None],
    operands: Sequence[Dense],
    out: Dense,
    dist: SciPyObject,
    kind: str,
) -> list[Dense | None]:
    """The gradients of the point and of the last shape parameter. No other may be tracked."""
    family, (point, *shapes) = FAMILIES[dist.name], operands
    by_shape = family.by_shape if ghosts[-1] is not None else None
    grads: list[Dense | None] = [None] * len(operands)
    with np.errstate(all="ignore"):
        if kind in _TAILS:
            slope = _tail_slope(family, kind, operands, out)
            if ghosts[0] is not None:
                grads[0] = grad * slope
            if by_shape:
                grads[-1] = grad * (slope * by_shape(point, *shapes))
            return grads
        if ghosts[0] is not None:  # a quantile's slope is the reciprocal of the density there
            finite = np.isfinite(plain(out))
            density = family.density(*_only_where(finite, out, *shapes)).value()
            grads[0] = (grad if kind == "ppf" else -grad) / xp.where(finite, density, 0.0)
        if by_shape:  # the support's edges stay where they are
            moves = (plain(out) > dist.a) & (plain(out) < dist.b)
            grads[-1] = -grad * xp.where(moves, by_shape(*_only_where(moves, out, *shapes)), 0.0)
    return grads


@host_op(joint=_scipy_method_vjp, sparsity="elementwise")
def _scipy_method(*operands: np.ndarray, dist: SciPyObject, kind: str) -> np.ndarray:
    """SciPy's own distribution or quantile function, of a point and the shape parameters."""
    return getattr(dist, kind)(*operands)


def _in_standard_form(
    dist: SciPyObject,
    kind: str,
    z: Dense,
    shapes: Sequence[Dense],
    value: np.ndarray,
    finite: np.ndarray,
) -> tuple[np.ndarray, Dense]:
    """A density or a distribution function at `z`: where it is not flat, and its formula."""
    family, discrete = FAMILIES[dist.name], isinstance(dist, stats.rv_discrete)
    if discrete:
        (low, high), z, exact = dist.support(*plain(shapes)), plain(xp.floor(z)), plain(z)
        last = (z <= high) & (z == exact) if kind in _DENSITY else z < high
        inside = (z >= low) & last
    elif np.isfinite(dist.a):  # on the tape, so that an ODE's solver sees a density jump here
        inside = plain((z >= dist.a) & (z <= dist.b))
    else:
        inside = True
    inside = inside & finite & np.isfinite(plain(z))
    if kind.startswith("log"):  # it is flat at -inf, except at the end of a parameter's range
        inside = inside & ((value > -np.inf) | (discrete and kind in _DENSITY))
    if kind in _TAILS and not discrete and np.any(edge := np.isin(plain(z), (dist.a, dist.b))):
        inside = inside & ~(edge & np.isinf(dist.pdf(*plain((z, *shapes)))))  # take the flat side
    if discrete:
        z, shapes = np.where(inside, z, 0), _only_where(inside, *shapes)
    else:
        z, *shapes = _only_where(inside, z, *shapes)
    if kind in _DENSITY:
        density = family.density(z, *shapes)
        return inside, density.log() if kind.startswith("log") else density.value()
    if closed_form := family.closed_forms.get(kind):
        return inside, closed_form(z, *shapes)
    return inside, _scipy_method(z, *shapes, dist=dist, kind=kind)


def _parameters(
    call: SciPyCall, dist: SciPyObject, args: Sequence[Operand], kwds: dict[str, Operand]
) -> dict[str, Dense]:
    """The shape parameters, the location and the scale, by name."""
    if dist.name not in FAMILIES or type(dist) is not type(getattr(stats, dist.name)):
        raise unsupported(call.name, "Write out its density")
    names = [*(dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    given = {"loc": 0.0, "scale": 1.0} | dict(zip(names, args, strict=False)) | kwds
    return {name: floating(given[name]) for name in names}


def _evaluate(
    call: SciPyCall,
    dist: SciPyObject,
    x: Operand,
    args: Sequence[Operand],
    kwds: dict[str, Operand],
) -> Dense:
    """The rule for every method: SciPy's value, with the derivatives of the family's formulas."""
    value, kind = np.asarray(call()), call.function.__name__
    call.name = f"scipy.stats.{dist.name}.{kind}"
    parameters = _parameters(call, dist, args, kwds)
    family, discrete = FAMILIES[dist.name], isinstance(dist, stats.rv_discrete)
    refused = list(parameters)[: -2 - bool(family.by_shape)] * (kind not in _DENSITY)
    if discrete:
        refused += ["loc", *(parameters if kind in _QUANTILES else ())]
    for name in refused:
        if is_tracked(parameters[name]):
            raise call.refusal(f"with a tracked {name}", "Detach it")
    if discrete and kind in _QUANTILES:  # it is flat between its steps
        return call.decision(value[()])

    given = [floating(x), *parameters.values()]
    defined = ~np.isnan(value)
    with np.errstate(all="ignore"):
        if kind in _QUANTILES:
            q, *shapes, loc, scale = _only_where(defined, *given)
            closed_form = family.closed_forms.get(kind)
            z = (
                closed_form(q, *shapes)
                if closed_form
                else _scipy_method(q, *shapes, dist=dist, kind=kind)
            )
            out = loc + scale * z
        else:
            x, *shapes, loc, scale = given
            finite = defined & np.isfinite(plain(x) - plain(loc))  # not the edge of an open bin
            x, loc, scale = _only_where(finite, x, loc, scale)
            inside, out = _in_standard_form(dist, kind, (x - loc) / scale, shapes, value, finite)
            if kind in _DENSITY:
                out = out - xp.log(scale) if kind.startswith("log") else out / scale
            (out,) = _only_where(inside, out)
        if not defined.all():  # a NaN has a NaN gradient, for every argument
            out = out + sum(_only_where(~defined, *given)) * np.where(defined, 0, np.nan)
        return with_value(value[()], out)


def _unfrozen(
    call: SciPyCall,
    self: SciPyObject,
    x: Operand | None,
    k: Operand | None,
    q: Operand | None,
    args: Sequence[Operand],
    kwds: dict[str, Operand],
    /,
) -> Dense:
    """The rule for a method such as `norm.pdf`. SciPy names the point x, k or q, by the method."""
    (point,) = (each for each in (x, k, q) if each is not None)
    return _evaluate(call, self, point, args, kwds)


def _freeze(
    call: SciPyCall, self: SciPyObject, args: Sequence[Operand], kwds: dict[str, Operand], /
) -> TrackedObject:
    """A frozen distribution.

    It keeps its parameters uncopied, so it sees later writes, as SciPy's.
    """
    return TrackedObject(call(), "dist", args=args, kwds=kwds)


def _frozen(
    call: SciPyCall, self: SciPyObject, x: Operand | None, k: Operand | None, q: Operand | None, /
) -> Dense:
    """The rule for a frozen distribution's method, which calls the unfrozen one."""
    (point,) = (each for each in (x, k, q) if each is not None)
    return replacement(getattr(self.dist, call.function.__name__))(point, *self.args, **self.kwds)


for _family, _example in (stats.rv_continuous, stats.norm()), (stats.rv_discrete, stats.poisson(1)):
    register("scipy.stats", _family.__call__, _freeze)
    register("scipy.stats", _family.freeze, _freeze)
    for _name in _METHODS:
        if hasattr(_family, _name):
            register(f"scipy.stats's {_name}", getattr(_family, _name), _unfrozen)
            register(f"scipy.stats's {_name}", getattr(type(_example), _name), _frozen)
PATHS.extend(("stats", name) for name in FAMILIES)

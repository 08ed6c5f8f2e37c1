"""`interp1d` and `RegularGridInterpolator` of `scipy.interpolate`."""

import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np
from scipy import interpolate

from gradbridge.adapters._contract.types import Index
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._ops.shapes import along
from gradbridge.autodiff._scipy.mechanisms import formula
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.splines import cubic_pieces, evaluated, placed
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, copied, plain
from gradbridge.autodiff._types import Operand


@rule("interpolate")
def interp1d(
    call: SciPyCall,
    x: Operand,
    y: Operand,
    fill_value: object,
    /,
    axis: int,
    assume_sorted: bool,
    **_: object,
) -> TrackedObject:
    x, y, fill_value = floating(x), floating(y), copied(fill_value)
    original, order = call(copy=True, fill_value=fill_value), np.argsort(plain(x), kind="stable")
    if assume_sorted and np.any(np.diff(plain(x)) < 0):
        raise call.refusal("with assume_sorted=True and knots that are not sorted", "Leave it out")
    x, y = xp.take(x, order), xp.take(y, order, axis)
    return TrackedObject(original, "axis bounds_error", x=x, y=y, fill_value=fill_value)


@formula("interpolate", "interp1d.__call__")
def _interp1d_call(call: SciPyCall, self: SciPyObject, x: Operand, /) -> Dense:
    original = plain(self)
    if not isinstance(original, interpolate.interp1d):  # its relatives share this method
        raise call.refusal(f"for a {type(original).__name__}", "Use a CubicSpline")
    x, knots, y = floating(x), floating(self.x), xp.moveaxis(floating(self.y), self.axis, 0)
    points = xp.reshape(x, -1)
    # SciPy has no public attribute for the kind.
    kind = original._spline.k if original._kind == "spline" else original._kind
    if kind in ("linear", 1):
        steps = xp.diff(knots)  # a knot may repeat, and no point falls between the two
        slopes = xp.diff(y, axis=0) / along(xp.where(steps == 0, 1.0, steps), 0, y.ndim)
        distinct = bool(plain(steps).all())
        out = evaluated(xp.stack([slopes, y[:-1]]), knots, points, continuous=distinct)
    elif kind == 3:
        out = evaluated(cubic_pieces(knots, y, "not-a-knot"), knots, points)
    elif isinstance(kind, str) or kind == 0:  # each point takes the value at one knot
        out = xp.take(y, _nearest_knot(knots, points, kind), 0)
    else:
        raise call.refusal(f"with kind={kind}", 'Pass "linear" or "cubic"')
    if not isinstance(fill := self.fill_value, str):
        below, above = fill if isinstance(fill, tuple) and len(fill) == 2 else (fill, fill)
        out = xp.where(along(points < knots[0], 0, y.ndim), floating(below), out)
        out = xp.where(along(points > knots[-1], 0, y.ndim), floating(above), out)
    return placed(out, x.shape, self.axis)


def _nearest_knot(knots: Dense, points: Operand, kind: str | int) -> Dense:
    """The index of each point's knot. It is found on the tape, so an ODE's rule sees each jump."""
    if kind == "next":
        return xp.searchsorted(knots[:-1], points, "left")
    if kind in ("previous", 0):
        return xp.searchsorted(knots[1:], points, "right")
    middles = knots[:-1] / 2 + knots[1:] / 2
    return xp.searchsorted(middles, points, "left" if kind == "nearest" else "right")


def _ascending(points: Sequence[Operand], values: Operand) -> tuple[tuple[Dense, ...], Dense]:
    """The grid and its values, flipped along each axis whose points descend."""
    grid = [floating(each) for each in points]
    falling = tuple(axis for axis, each in enumerate(grid) if each[0] > each[-1])
    grid = [xp.flip(each) if axis in falling else each for axis, each in enumerate(grid)]
    return tuple(grid), xp.flip(floating(values), falling)


def _interpolate_on_grid(
    call: SciPyCall,
    grid: Sequence[Dense],
    values: Dense,
    xi: Operand,
    method: str,
    fill_value: Operand | None,
) -> Dense:
    """Each point's value: a weighted sum over the corners of its cell, or the nearest corner's."""
    if method not in ("linear", "nearest"):
        raise call.refusal(f"with method={method!r}", 'Pass "linear" or "nearest"')
    if isinstance(xi, tuple):
        xi = xp.stack(xp.broadcast_arrays(*map(floating, xi)), -1) if len(xi) > 1 else xi[0]
    points = xp.reshape(floating(xi), (-1, len(grid)))
    corners: list[list[tuple[Index, Dense]]] = []
    outside = np.zeros(len(points), bool)
    for axis, knots in enumerate(grid):
        at, edges = points[:, axis], plain(knots)
        if fill_value is not None:  # compared on the tape, so an ODE's rule sees the jump
            outside |= plain((at < knots[0]) | (at > knots[-1]))
        low = np.searchsorted(edges[1:-1], plain(at), "right")
        share = (at - knots[low]) / (knots[low + 1] - knots[low]) if len(edges) > 1 else 0 * at
        if method == "linear" and len(edges) > 1:
            corners.append([(low, 1 - share), (low + 1, share)])
        else:
            corners.append([(_nearest_knot(knots, at, "nearest"), 1 + 0 * share)])
    trailing = values.ndim - len(grid)

    def weighted_corner(corner: Sequence[tuple[Index, Dense]]) -> Dense:
        places, shares = zip(*corner, strict=True)
        return values[places] * along(functools.reduce(operator.mul, shares), 0, 1 + trailing)

    out = functools.reduce(operator.add, map(weighted_corner, itertools.product(*corners)))
    if not outside.any():
        return out
    return xp.where(along(outside, 0, 1 + trailing), fill_value, out)


@rule("interpolate")
def RegularGridInterpolator(
    call: SciPyCall,
    points: Sequence[Operand],
    values: Operand,
    fill_value: Operand | None,
    /,
    **_: object,
) -> TrackedObject:
    points, fill_value = copied((points, fill_value))
    original = call(points=points, values=copied(values), fill_value=fill_value)
    grid, values = _ascending(points, values)
    tracked = {"grid": grid, "values": values, "fill_value": fill_value}
    return TrackedObject(original, "method bounds_error", **tracked)._built_on(values)


@formula("interpolate", "RegularGridInterpolator.__call__")
def _grid_interpolator_call(
    call: SciPyCall, self: SciPyObject, xi: Operand, /, method: str | None
) -> Dense:
    return _interpolate_on_grid(
        call, self.grid, self.values, xi, method or self.method, self.fill_value
    )


@formula("interpolate")
def interpn(
    call: SciPyCall,
    points: Sequence[Operand],
    values: Operand,
    xi: Operand,
    fill_value: Operand | None,
    /,
    method: str,
    bounds_error: bool,
) -> Dense:
    return _interpolate_on_grid(call, *_ascending(points, values), xi, method, fill_value)

"""`CubicSpline`, and every piecewise polynomial of `scipy.interpolate` at tracked points."""

import math

import numpy as np
from scipy import interpolate
from scipy.sparse import linalg

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._ops.polynomials import horner
from gradbridge.autodiff._ops.shapes import along
from gradbridge.autodiff._scipy.dispatch import replacement
from gradbridge.autodiff._scipy.mechanisms import formula, with_checked_value
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.sparse.entries import Entries, Pattern
from gradbridge.autodiff._scipy.sparse.matrix import SparseTensor
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, SciPyValue, copied, plain
from gradbridge.autodiff._types import Operand

# Each is the order of a derivative, and its value at the end.
_NAMED_END_CONDITIONS = {"clamped": (1, 0.0), "natural": (2, 0.0)}


def cubic_pieces(x: Dense, y: Dense, ends: SciPyValue) -> Dense:
    """The coefficients of the cubic spline through `y`, which runs along its first axis.

    The unknowns are the second derivatives at the knots. Each equation is a list of columns, their
    coefficients and a right-hand side.
    """
    count, steps = len(x), xp.diff(x)
    spans = along(steps, 0, y.ndim)
    chords = xp.diff(y, axis=0) / spans
    left, right = (ends, ends) if isinstance(ends, str) else ends
    first, last = (
        _end_equation(left, steps, chords, right),
        _end_equation(right, -xp.flip(steps), xp.flip(chords, 0), left),
    )
    if isinstance(ends, str) and ends == "periodic":
        first = (
            [0, 1, count - 2],
            [2 * (steps[0] + steps[-1]), steps[0], steps[-1]],
            6 * (chords[0] - chords[-1]),
        )
        last = [0, count - 1], [1.0, -1.0], 0 * chords[0]

    inner = np.arange(1, count - 1)
    rows: list[SciPyValue] = [[0] * len(first[0]), np.tile(inner, 3), [count - 1] * len(last[0])]
    columns = [first[0], inner - 1, inner, inner + 1, count - 1 - np.array(last[0])]
    values = [first[1], steps[:-1], 2 * (steps[:-1] + steps[1:]), steps[1:], last[1]]
    pattern = Pattern((np.concatenate(rows), np.concatenate(columns)), (count, count))
    matrix = SparseTensor(
        Entries(xp.concat(map(floating, values)), pattern), "csc", is_spmatrix=False
    )
    sides = xp.concat([first[2][None], 6 * xp.diff(chords, axis=0), last[2][None]])
    bends = xp.reshape(replacement(linalg.spsolve)(matrix, xp.reshape(sides, (count, -1))), y.shape)

    low, high = bends[:-1], bends[1:]
    slopes = chords - spans * (2 * low + high) / 6
    return xp.stack([(high - low) / (6 * spans), low / 2, slopes, y[:-1]])


def _end_equation(condition: SciPyValue, steps: Dense, chords: Dense, other: object) -> SciPyValue:
    """The equation for the boundary `condition` at one end. `other` is that of the other end.

    Its columns count the knots from this end, and `steps` and `chords` start there too.
    """
    zero = 0 * chords[0]
    if isinstance(condition, str) and condition not in _NAMED_END_CONDITIONS:  # "not-a-knot"
        both = isinstance(other, str) and other == condition
        if len(steps) == 1:
            condition = 1, chords[0]
        elif len(steps) == 2 and both:  # one parabola
            return [0, 1], [1.0, -1.0], zero
        else:
            return [0, 1, 2], [steps[1], -steps[0] - steps[1], steps[0]], zero
    order, given = _NAMED_END_CONDITIONS[condition] if isinstance(condition, str) else condition
    if order == 1:
        return [0, 1], [2 * steps[0], steps[0]], 6 * (chords[0] - floating(given))
    return [0], [1.0], zero + floating(given)


def _tracked(call: SciPyCall, spline: SciPyObject, c: Operand, x: Operand) -> TrackedObject:
    """SciPy's piecewise polynomial, with the derivatives of coefficients `c` and knots `x`."""
    return TrackedObject(
        spline, "axis extrapolate", c=with_checked_value(call, spline.c.copy(), c), x=x
    )


@rule("interpolate")
def CubicSpline(
    call: SciPyCall, x: Operand, y: Operand, bc_type: object, /, axis: int, **_: object
) -> TrackedObject:
    x, y = copied(floating(x)), xp.moveaxis(floating(y), axis, 0)
    return _tracked(call, call(x=x), cubic_pieces(x, y, bc_type), x)


def _derivative_coefficients(c: Dense, order: int) -> Dense:
    """The coefficients of each piece's derivative of this order."""
    if order >= len(c):
        return 0 * c[:1]
    factors = [float(math.perm(power, order)) for power in range(len(c) - 1, order - 1, -1)]
    return c[: len(c) - order] * along(np.array(factors), 0, c.ndim) if order else c


def _integral_coefficients(c: Dense, knots: Operand) -> Dense:
    """The coefficients of the integral from the first knot."""
    c = c / along(np.arange(len(c), 0.0, -1), 0, c.ndim)
    spans = along(xp.diff(knots), 0, c.ndim - 1)
    areas = xp.cumulative_sum(horner(c, spans) * spans, 0, include_initial=True)
    return xp.concat([c, areas[None, :-1]])


def evaluated(c: Dense, knots: Dense, x: Dense, *, continuous: bool = True) -> Dense:
    """The piecewise polynomial at a vector of points. The first and last pieces extrapolate."""
    edges, points = knots[1:-1], x
    if continuous:  # no jump, so hide the choice of a piece from an enclosing ODE's rule
        edges, points = plain((edges, points))
    if plain(knots)[-1] < plain(knots)[0]:
        edges, points = -edges, -points
    pieces = xp.searchsorted(edges, points, "right")
    return horner(xp.take(c, pieces, 1), along(x - xp.take(knots, pieces), 0, c.ndim - 1))


def placed(values: Operand, shape: tuple[int, ...], axis: int) -> Dense:
    """Values at flattened points, with the points' own axes in the place of `axis`."""
    values = xp.moveaxis(values, 0, axis)
    return xp.reshape(values, (*values.shape[:axis], *shape, *values.shape[axis + 1 :]))


@formula("interpolate", "PPoly.__call__")
def _piecewise_call(
    call: SciPyCall, self: SciPyObject, x: Operand, /, nu: int, extrapolate: bool | str | None
) -> Dense:
    x, knots = floating(x), self.x
    points = xp.reshape(x, -1)
    if (self.extrapolate if extrapolate is None else extrapolate) == "periodic":
        points = knots[0] + (points - knots[0]) % (knots[-1] - knots[0])
    continuous = nu == 0 and isinstance(self, interpolate.CubicHermiteSpline) and len(self.c) > 3
    values = evaluated(_derivative_coefficients(self.c, nu), knots, points, continuous=continuous)
    return placed(values, x.shape, self.axis)


@rule("interpolate", "PPoly.derivative PPoly.antiderivative")
def _derivative_or_antiderivative(call: SciPyCall, self: SciPyObject, /, nu: int) -> TrackedObject:
    c, order = self.c, nu if call.function is interpolate.PPoly.derivative else -nu
    for _ in range(-order):
        c = _integral_coefficients(c, self.x)
    return _tracked(call, call(), _derivative_coefficients(c, max(order, 0)), self.x)


@formula("interpolate", "PPoly.integrate")
def _integrate(
    call: SciPyCall, self: SciPyObject, a: Operand, b: Operand, /, extrapolate: bool | str | None
) -> Dense:
    c, knots, limits = _integral_coefficients(self.c, self.x), self.x, floating([a, b])
    if (self.extrapolate if extrapolate is None else extrapolate) != "periodic":
        return xp.diff(evaluated(c, knots, limits), axis=0)[0]
    turns = np.floor(plain((limits - knots[0]) / (knots[-1] - knots[0])))
    totals = evaluated(c, knots, xp.concat([limits - turns * (knots[-1] - knots[0]), knots[-1:]]))
    return totals[1] - totals[0] + (turns[1] - turns[0]) * totals[2]

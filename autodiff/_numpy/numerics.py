"""NumPy's elementwise composites, products, calculus and interpolation."""

import functools
import math
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Axes, DTypeLike
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.fit import dtype_of
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._numpy.table import FUNCTIONS, numpy
from gradbridge.autodiff._ops import elementary, indexing
from gradbridge.autodiff._ops.arithmetic import squared_magnitude
from gradbridge.autodiff._ops.arrays import axes_of, floating, is_complex, to_dtype, unsupported
from gradbridge.autodiff._ops.indexing import index_axis
from gradbridge.autodiff._ops.logic import nonzero_or_one
from gradbridge.autodiff._ops.products import convolve_valid
from gradbridge.autodiff._ops.shapes import along, ravel
from gradbridge.autodiff._tensor import Operand

_HEAD, _TAIL = slice(None, -1), slice(1, None)


@numpy
def clip(
    a: Operand,
    a_min: Operand = None,
    a_max: Operand = None,
    min: Operand = None,
    max: Operand = None,
) -> Operand:
    return xp.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


@numpy
def round(a: Operand, decimals: int = 0) -> Operand:
    if not decimals:
        return xp.round(a)
    return to_dtype(xp.round(a * 10.0**decimals) / 10.0**decimals, a.dtype)


@numpy
def angle(z: Operand, deg: bool = False) -> Operand:
    return elementary.angle(z) * (180 / math.pi) if deg else elementary.angle(z)


@numpy
def sinc(x: Operand) -> Operand:
    y = floating(x) * math.pi
    near = abs(y) < 0.1  # where the quotient's derivatives would cancel, its series serves
    far, square = xp.where(near, 1, y), xp.square(xp.where(near, y, 0))
    series = polyval([(-1) ** n / math.factorial(2 * n + 1) for n in range(5, -1, -1)], square)
    return xp.where(near, series, xp.sin(far) / far)


@numpy
def nan_to_num(x: Operand, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Operand:
    if dtype_of(x) not in INEXACT:
        return x
    if is_complex(x):
        real, imag = (nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag))
        return real + imag * 1j
    largest = float(xp.finfo(x).max)
    out = xp.where(x == math.inf, largest if posinf is None else posinf, x)
    out = xp.where(x == -math.inf, -largest if neginf is None else neginf, out)
    return xp.where(xp.isnan(x), nan, out)


@numpy
def polyval(p: Operand, x: Operand) -> Operand:
    x = array_of(x)
    terms = p if isinstance(p, list | tuple) else xp.unstack(getattr(p, "coeffs", p))
    return functools.reduce(lambda total, term: total * x + term, terms, xp.zeros_like(x))


@numpy
def vander(x: Operand, N: int | None = None, increasing: bool = False) -> Operand:
    powers = range(x.shape[0] if N is None else N)
    return xp.stack([x**power for power in (powers if increasing else reversed(powers))], 1)


@numpy
def polyfit(x: Operand, y: Operand, deg: int) -> Operand:
    powers = vander(floating(x), deg + 1)
    scale = xp.linalg.vector_norm(powers, axis=0)  # columns of one length are better conditioned
    fitted = xp.linalg.pinv(powers / scale) @ floating(y)
    return fitted / along(scale, 0, fitted.ndim)


@numpy
def logspace(
    start: Operand, stop: Operand, num: int = 50, endpoint: bool = True, base: Operand = 10.0
) -> Operand:
    if np.ndim(base):
        raise unsupported("np.logspace with several bases", "Raise them to np.linspace")
    return base ** xp.linspace(start, stop, num, endpoint=endpoint)


@numpy
def inner(a: Operand, b: Operand) -> Operand:
    return xp.tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else xp.multiply(a, b)


@numpy
def kron(a: Operand, b: Operand) -> Operand:
    a, b = array_of(a), array_of(b)
    left, right = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + tuple(x.shape) for x in (a, b))
    a = xp.reshape(a, [each for size in left for each in (size, 1)])
    b = xp.reshape(b, [each for size in right for each in (1, size)])
    return xp.reshape(a * b, [m * n for m, n in zip(left, right, strict=True)])


@numpy
def trace(
    a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None
) -> Operand:
    return xp.sum(indexing.diagonal(a, offset, axis1, axis2), -1, dtype)


def _svd(a: Operand, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return xp.linalg.svd(a, full_matrices) if compute_uv else xp.linalg.svdvals(a)


def _pinv(a: Operand, rcond: Any = None, rtol: Any = 1e-15) -> Operand:
    return xp.linalg.pinv(a, rtol=rtol if rcond is None else rcond)


def _lstsq(a: Operand, b: Operand, rcond: Any = None) -> Any:
    a, b = floating(a), floating(b)
    if rcond is not None and rcond < 0:
        rcond = float(xp.finfo(a).eps)
    solution = xp.linalg.pinv(a, rtol=rcond) @ b
    rank = int(xp.linalg.matrix_rank(a, rtol=rcond))
    residuals = ravel(xp.sum(squared_magnitude(a @ solution - b), 0))
    determined = a.shape[0] > a.shape[1] == rank
    return solution, residuals if determined else residuals[:0], rank, xp.linalg.svdvals(a)


def _cond(x: Operand, p: float | str | None = None) -> Operand:
    if p is not None and p not in (2, -2):
        return xp.linalg.matrix_norm(x, ord=p) * xp.linalg.matrix_norm(xp.linalg.inv(x), ord=p)
    values = xp.linalg.svdvals(x)
    return (values[..., 0] / values[..., -1]) ** (-1 if p == -2 else 1)


def _multi_dot(arrays: Operand) -> Operand:
    """As an einsum, which finds a good order."""
    terms = [(array_of(x), [at, at + 1]) for at, x in enumerate(arrays)]
    (first, left), (last, right) = terms[0], terms[-1]
    terms[0], terms[-1] = (first, left[2 - first.ndim :]), (last, right[: last.ndim])
    return xp.einsum(*(part for term in terms for part in term))


FUNCTIONS.update(
    {
        "around": round,
        "cross": lambda a, b, axis=None: xp.linalg.cross(a, b, axis=-1 if axis is None else axis),
        "ediff1d": lambda ary: xp.diff(ravel(ary)),
        "fix": xp.trunc,
        "vdot": lambda a, b: xp.vecdot(ravel(a), ravel(b)),
        "linalg.cond": _cond,
        "linalg.lstsq": _lstsq,
        "linalg.multi_dot": _multi_dot,
        "linalg.pinv": _pinv,
        "linalg.svd": _svd,
    }
)


def _convolved(long: Operand, short: Operand, mode: str) -> Operand:
    count = short.shape[0]
    widths = {"full": count - 1, "same": (count // 2, (count - 1) // 2), "valid": 0}
    if mode not in widths or (long.ndim, short.ndim) != (1, 1) or not count:
        raise BridgeValueError(
            f"Cannot convolve shapes {long.shape} and {short.shape} in mode {mode!r}. Pass two "
            'vectors that are not empty, and "full", "same" or "valid".'
        )
    return convolve_valid(xp.pad(long, widths[mode]), short)


@numpy
def convolve(a: Operand, v: Operand, mode: str = "full") -> Operand:
    a, v = array_of(a), array_of(v)
    return _convolved(v, a, mode) if len(v) > len(a) else _convolved(a, v, mode)


@numpy
def correlate(a: Operand, v: Operand, mode: str = "valid") -> Operand:
    a, v = array_of(a), xp.conj(v)
    if len(v) > len(a):
        return xp.flip(_convolved(v, xp.flip(a), mode))
    return _convolved(a, xp.flip(v), mode)


@numpy
def trapezoid(y: Operand, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Operand:
    y = array_of(y)
    if x is not None:
        x = array_of(x)
        dx = along(xp.diff(x), axis, y.ndim) if x.ndim == 1 else xp.diff(x, axis=axis)
    return xp.sum(dx * (index_axis(y, _HEAD, axis) + index_axis(y, _TAIL, axis)), axis) / 2


@numpy
def gradient(f: Operand, *spacings: Operand, axis: Axes = None, edge_order: int = 1) -> Any:
    f = floating(f)
    axes = axes_of(axis, f.ndim)
    if len(spacings) < 2:
        spacings = (spacings or (1.0,)) * len(axes)
    pairs = zip(axes, spacings, strict=True)
    slopes = [_slopes(xp.moveaxis(f, at, -1), spacing, edge_order) for at, spacing in pairs]
    results = tuple(xp.moveaxis(each, -1, at) for each, at in zip(slopes, axes, strict=True))
    return results[0] if len(results) == 1 else results


def _slopes(f: Operand, spacing: Operand, edge_order: int) -> Operand:
    """Along the last axis, the slopes of the parabolas through three neighbours."""
    if edge_order not in (1, 2) or f.shape[-1] <= edge_order:
        raise BridgeValueError(
            f"There is no gradient of {f.shape[-1]} points with edge_order={edge_order}. Pass an "
            "order of 1 or 2, and more points than that."
        )
    steps = xp.diff(floating(spacing)) if np.ndim(spacing) else spacing
    if np.ndim(spacing) and dtype_of(array_of(spacing)) not in INEXACT:
        steps = to_dtype(steps, dtype_of(f))
    chords = xp.diff(f) / steps
    share = steps[:-1] / (steps[:-1] + steps[1:]) if np.ndim(spacing) else 0.5
    bends = xp.diff(chords)
    before, first, last = bends * share, chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - before[..., :1], last + (bends - before)[..., -1:]
    return xp.concat([first, chords[..., :-1] + before, last], -1)


def _interp(
    x: Operand, knots: Operand, values: Operand, left: Operand = None, right: Operand = None
) -> Operand:
    x, knots, values = floating(x), floating(knots), floating(values)
    if knots.ndim != 1 or knots.shape != values.shape:
        raise BridgeValueError(
            f"interp was given points of shape {knots.shape} and values of shape {values.shape}. "
            "Pass two vectors of the same length."
        )
    above = xp.clip(xp.searchsorted(knots, x, "right"), 1, len(knots) - 1)
    start, end, low, high = (xp.take(y, at) for y in (knots, values) for at in (above - 1, above))
    start = xp.where(start == -xp.inf, end, start)  # an endless first piece is flat, as in NumPy
    share = (xp.clip(x, start, end) - start) / nonzero_or_one(end - start)
    out = xp.where(start == end, high, low + share * (high - low))
    out = xp.where(x < knots[0], values[0] if left is None else left, out)
    return xp.where(x > knots[-1], values[-1] if right is None else right, out)


FUNCTIONS["interp"] = _interp

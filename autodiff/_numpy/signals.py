"""NumPy's functions of sampled signals: convolution, differences, integrals and interpolation."""

import math

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array, Axes
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.decisions import OBSERVER
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._numpy.table import FUNCTIONS, numpy
from gradbridge.autodiff._ops.arrays import (
    axes_of,
    constant,
    floating,
    library,
    on_host,
    raw,
    to_dtype,
)
from gradbridge.autodiff._ops.indexing import ALL_BUT_FIRST, ALL_BUT_LAST, index_axis
from gradbridge.autodiff._ops.logic import nonzero_or_one
from gradbridge.autodiff._ops.products import convolve_valid
from gradbridge.autodiff._ops.shapes import along, ravel
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped


def _convolved(long: Shaped, short: Shaped, mode: str) -> Shaped:
    """`np.convolve`, as the "valid" convolution of the longer vector, padded for the mode."""
    count = short.shape[0]
    widths = {"full": (count - 1,) * 2, "same": (count // 2, (count - 1) // 2), "valid": (0, 0)}
    if mode not in widths or (long.ndim, short.ndim) != (1, 1) or not count:
        raise BridgeValueError(
            f"Cannot convolve shapes {long.shape} and {short.shape} in mode {mode!r}. Pass two "
            'vectors that are not empty, and "full", "same" or "valid".'
        )
    if mode == "valid":
        return convolve_valid(long, short)
    padded, values = xp.pad(long, widths[mode]), raw(short)
    on_cpu = library(values).device_of(values) == "cpu"  # where a look at the values is free
    if not on_cpu or (finite := np.isfinite(on_host(values))).all():
        return convolve_valid(padded, short)
    # The padding times an infinity would be NaN, so each such term is padded after its product.
    total = convolve_valid(padded, xp.where(constant(finite, short), short, 0))
    for index in np.flatnonzero(~finite).tolist():
        term = xp.pad(long * short[index], widths[mode])
        total = total + term[count - 1 - index : len(term) - index]
    return total


@numpy
def convolve(a: Operand, v: Operand, mode: str = "full") -> Shaped:
    a, v = array_of(a), array_of(v)
    return _convolved(v, a, mode) if len(v) > len(a) else _convolved(a, v, mode)


@numpy
def correlate(a: Operand, v: Operand, mode: str = "valid") -> Shaped:
    a, v = array_of(a), xp.conj(v)
    if len(v) > len(a):
        return xp.flip(_convolved(v, xp.flip(a), mode))
    return _convolved(a, xp.flip(v), mode)


@numpy
def ediff1d(ary: Operand, to_end: Operand | None = None, to_begin: Operand | None = None) -> Shaped:
    parts = to_begin, xp.diff(ravel(ary)), to_end
    return xp.concat([each for each in parts if each is not None], None)


@numpy
def unwrap(
    p: Operand, discont: Operand | None = None, axis: int = -1, period: Shaped | float = 2 * math.pi
) -> Shaped:
    steps, half = xp.diff(p := array_of(p), axis=axis), period / 2
    wrapped = (steps + half) % period - half
    wrapped = xp.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = xp.where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    out = p + xp.cumulative_sum(jumps, axis, include_initial=True)
    return to_dtype(out, dtype_of(p)) if isinstance(period, int) else out


@numpy
def trapezoid(y: Operand, x: Operand | None = None, dx: Operand = 1.0, axis: int = -1) -> Shaped:
    y = array_of(y)
    if x is not None:
        x = array_of(x)
        dx = along(xp.diff(x), axis, y.ndim) if x.ndim == 1 else xp.diff(x, axis=axis)
    return (
        xp.sum(dx * (index_axis(y, ALL_BUT_LAST, axis) + index_axis(y, ALL_BUT_FIRST, axis)), axis)
        / 2
    )


@numpy
def gradient(
    f: Operand, *spacings: Operand, axis: Axes = None, edge_order: int = 1
) -> Shaped | tuple[Shaped, ...]:
    f = floating(f)
    axes = axes_of(axis, f.ndim)
    if len(spacings) < 2:
        spacings = (spacings or (1.0,)) * len(axes)
    pairs = zip(axes, spacings, strict=True)
    slopes = [
        _slopes_along_last_axis(xp.moveaxis(f, at, -1), spacing, edge_order)
        for at, spacing in pairs
    ]
    results = tuple(xp.moveaxis(each, -1, at) for each, at in zip(slopes, axes, strict=True))
    return results[0] if len(results) == 1 else results


def _slopes_along_last_axis(f: Shaped, spacing: Tensor | Array, edge_order: int) -> Shaped:
    """`np.gradient` along the last axis: the slope of the parabola through three neighbours."""
    if edge_order not in (1, 2) or f.shape[-1] <= edge_order:
        raise BridgeValueError(
            f"There is no gradient of {f.shape[-1]} points with edge_order={edge_order}. Pass an "
            "order of 1 or 2, and more points than that."
        )
    steps = spacing if not array_of(spacing).ndim else _spacings(array_of(spacing), f)
    chords = xp.diff(f) / steps
    share = steps[:-1] / (steps[:-1] + steps[1:]) if np.ndim(steps) else 0.5
    bends = xp.diff(chords)
    before, first, last = bends * share, chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - before[..., :1], last + (bends - before)[..., -1:]
    # With even steps a point has no part in its own slope, even if it is NaN.
    inner = (
        chords[..., :-1] + before if np.ndim(steps) else (f[..., 2:] - f[..., :-2]) / (2 * steps)
    )
    return xp.concat([first, inner, last], -1)


def _spacings(points: Shaped, f: Shaped) -> Result:
    """The steps between the points, or one number if they are untracked and all alike."""
    if len(points) != f.shape[-1]:
        raise BridgeValueError(
            f"gradient was given {len(points)} points for {f.shape[-1]} values. Pass one for each."
        )
    steps = xp.diff(floating(points))
    if not getattr(steps, "requires_grad", False) and xp.all(steps == steps[0]):
        return steps[0].item()
    return steps if dtype_of(points) in INEXACT else to_dtype(steps, dtype_of(f))


def _interp(
    x: Operand,
    knots: Operand,
    values: Operand,
    left: Operand | None = None,
    right: Operand | None = None,
    period: Tensor | Array = None,
) -> Shaped:
    x, knots, values = floating(x), floating(knots), floating(values)
    if knots.ndim != 1 or knots.shape != values.shape:
        raise BridgeValueError(
            f"interp was given points of shape {knots.shape} and values of shape {values.shape}. "
            "Pass two vectors of the same length."
        )
    if period is not None:
        period = abs(period)
        order = xp.argsort(knots := knots % period)
        x, knots, values = x % period, xp.take(knots, order), xp.take(values, order)
        knots = xp.concat([knots[-1:] - period, knots, knots[:1] + period])
        values = xp.pad(values, 1, "wrap")
    # An ODE's rule looks for a jump wherever a decision on Tensors changes. With distinct knots
    # there is no jump, so the piece is then chosen on raw arrays, which that rule does not see.
    is_continuous = OBSERVER.get() is not None and xp.all(xp.diff(raw(knots)) != 0)
    ordered, sought = (raw(knots), raw(x)) if is_continuous else (knots, x)
    above = xp.clip(xp.searchsorted(ordered, sought, "right"), 1, len(knots) - 1)
    start, end, low, high = (xp.take(y, at) for y in (knots, values) for at in (above - 1, above))
    start = xp.where(start == -xp.inf, end, start)  # an endless first piece is flat, as in NumPy
    share = (xp.clip(x, start, end) - start) / nonzero_or_one(end - start)
    out = xp.where(start == end, high, low + share * (high - low))
    out = xp.where(x < knots[0], values[0] if left is None else left, out)
    return xp.where(x > knots[-1], values[-1] if right is None else right, out)


FUNCTIONS["interp"] = _interp

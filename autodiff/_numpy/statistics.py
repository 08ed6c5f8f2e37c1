"""NumPy's reductions and statistics, where they are not simply those of `gb.xp`."""

import math
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Axes, DTypeLike
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.fit import dtype_of
from gradbridge.autodiff._engine.operands import array_of, unwrap
from gradbridge.autodiff._numpy.table import FUNCTIONS, numpy
from gradbridge.autodiff._ops.arithmetic import squared_magnitude
from gradbridge.autodiff._ops.arrays import axes_of, constant, floating, on_host, to_dtype
from gradbridge.autodiff._ops.indexing import scatter_add
from gradbridge.autodiff._ops.reductions import kept
from gradbridge.autodiff._ops.shapes import along, merge_last
from gradbridge.autodiff._tensor import Operand

FUNCTIONS.update(max=xp.max, amax=xp.max, min=xp.min, amin=xp.min)


@numpy
def var(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike = None,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0,
) -> Operand:
    return xp.var(to_dtype(a, dtype), axis, correction=ddof or correction, keepdims=keepdims)


@numpy
def std(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike = None,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0,
) -> Operand:
    return xp.std(to_dtype(a, dtype), axis, correction=ddof or correction, keepdims=keepdims)


@numpy
def ptp(a: Operand, axis: Axes = None, keepdims: bool = False) -> Operand:
    return xp.max(a, axis, keepdims=keepdims) - xp.min(a, axis, keepdims=keepdims)


@numpy
def average(
    a: Operand, axis: Axes = None, weights: Operand = None, keepdims: bool = False
) -> Operand:
    if weights is None:
        return xp.mean(a, axis, keepdims=keepdims)
    a, weights = array_of(a), array_of(weights)
    if weights.shape != a.shape:
        if axis is None or weights.shape != tuple(a.shape[at] for at in axes_of(axis, a.ndim)):
            raise BridgeValueError(
                f"Weights of shape {weights.shape} do not fit shape {a.shape} with axis={axis}. "
                "Give them the shape of the array, or of the axes that are averaged."
            )
        rest = range(weights.ndim, a.ndim)
        weights = xp.moveaxis(xp.expand_dims(weights, tuple(rest)), range(weights.ndim), axis)
    return xp.sum(a * weights, axis, keepdims=keepdims) / xp.sum(weights, axis, keepdims=keepdims)


@numpy
def sort(a: Operand, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Operand:
    return xp.sort(a, axis)


@numpy
def argsort(a: Operand, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Operand:
    return xp.argsort(a, axis)


@numpy
def quantile(a: Operand, q: Operand, axis: Axes = None, keepdims: bool = False) -> Operand:
    a, q = floating(a), on_host(unwrap(q, "quantile"))
    if not np.all((q >= 0) & (q <= 1)):
        raise BridgeValueError(f"There is no quantile {q}. Pass values from 0 to 1.")
    ordered = xp.moveaxis(xp.sort(merge_last(a, axes_of(axis, a.ndim))), -1, 0)
    places = q.ravel() * (ordered.shape[0] - 1)
    below, above = (xp.take(ordered, edge(places).astype(int), 0) for edge in (np.floor, np.ceil))
    out = below + (above - below) * along(constant(places % 1, a, dtype_of(a)), 0, below.ndim)
    out = xp.where(xp.isnan(largest := ordered[-1, ...]), largest, out)
    rest = kept(largest, a.shape, axis).shape if keepdims else largest.shape
    return xp.reshape(out, (*q.shape, *rest))


@numpy
def percentile(a: Operand, q: Operand, axis: Axes = None, keepdims: bool = False) -> Operand:
    return quantile(a, array_of(q) / 100, axis, keepdims)


@numpy
def median(a: Operand, axis: Axes = None, keepdims: bool = False) -> Operand:
    return quantile(a, 0.5, axis, keepdims)


@numpy
def cov(
    m: Operand, y: Operand = None, rowvar: bool = True, bias: bool = False, ddof: Any = None
) -> Operand:
    def rows(x: Operand) -> Operand:
        return x[None, :] if x.ndim == 1 else x if rowvar else x.mT

    x = xp.concat([rows(floating(each)) for each in (m, y) if each is not None])
    x = x - xp.mean(x, 1, keepdims=True)
    return xp.squeeze(x @ xp.conj(x).mT / (x.shape[1] - (int(not bias) if ddof is None else ddof)))


@numpy
def corrcoef(x: Operand, y: Operand = None, rowvar: bool = True) -> Operand:
    c = cov(x, y, rowvar)
    if not c.ndim:
        return c / c
    spread = xp.sqrt(xp.real(xp.linalg.diagonal(c)))
    return c / spread[:, None] / spread


@numpy
def bincount(x: Operand, weights: Operand = None, minlength: int = 0) -> Operand:
    counts = np.bincount(on_host(x), minlength=minlength)
    if weights is None:
        return counts
    weights = floating(weights)
    return scatter_add(weights, (constant(on_host(x).astype(int), weights),), counts.shape)


# Those that pass over NaN. What they pass over gets the gradient zero.


def _without_nan(a: Operand, neutral: float) -> Operand:
    return xp.where(xp.isnan(a), neutral, a) if dtype_of(a) in INEXACT else a


def _count(a: Operand, axis: Axes, keepdims: bool) -> Operand:
    counts = xp.count_nonzero(~xp.isnan(a), axis, keepdims=keepdims)
    return to_dtype(counts, dtype_of(xp.real(floating(a))))


@numpy
def nansum(
    a: Operand, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Operand:
    return xp.sum(_without_nan(a, 0), axis, dtype, keepdims=keepdims)


@numpy
def nanprod(
    a: Operand, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Operand:
    return xp.prod(_without_nan(a, 1), axis, dtype, keepdims=keepdims)


@numpy
def nancumsum(a: Operand, axis: int | None = None, dtype: DTypeLike = None) -> Operand:
    return xp.cumulative_sum(_without_nan(a, 0), axis, dtype)


@numpy
def nanmean(a: Operand, axis: Axes = None, keepdims: bool = False) -> Operand:
    return nansum(a, axis, keepdims=keepdims) / _count(a, axis, keepdims)


@numpy
def nanvar(a: Operand, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Operand:
    squares = squared_magnitude(xp.where(xp.isnan(a), 0, a - nanmean(a, axis, True)))
    return xp.sum(squares, axis, keepdims=keepdims) / xp.clip(_count(a, axis, keepdims) - ddof, 0)


@numpy
def nanstd(a: Operand, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Operand:
    return xp.sqrt(nanvar(a, axis, ddof, keepdims))


@numpy
def nanmax(a: Operand, axis: Axes = None, keepdims: bool = False) -> Operand:
    largest = xp.max(_without_nan(floating(a), -math.inf), axis, keepdims=keepdims)
    return xp.where(_count(a, axis, keepdims) == 0, math.nan, largest)


@numpy
def nanmin(a: Operand, axis: Axes = None, keepdims: bool = False) -> Operand:
    return -nanmax(-a, axis, keepdims)

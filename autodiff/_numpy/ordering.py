"""NumPy's sorts, partitions and quantiles. Each selects elements, or a point between two."""

import functools

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Axes
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.operands import array_of, holds_tensor, unwrap
from gradbridge.autodiff._numpy.table import FUNCTIONS, numpy
from gradbridge.autodiff._ops.arrays import (
    axes_of,
    constant_like,
    floating,
    on_host,
    to_dtype,
)
from gradbridge.autodiff._ops.reductions import with_reduced_axes
from gradbridge.autodiff._ops.shapes import along, merge_last, ravel
from gradbridge.autodiff._types import Operand, Shaped


@numpy
def sort(a: Operand, axis: int | None = -1, kind: object = None, stable: object = None) -> Shaped:
    return xp.sort(a, axis)


@numpy
def argsort(
    a: Operand, axis: int | None = -1, kind: object = None, stable: object = None
) -> Shaped:
    return xp.argsort(a, axis)


@numpy
def partition(a: Operand, kth: Operand, axis: int | None = -1) -> Shaped:
    """The elements stand exactly as in NumPy's result, which `np.argpartition` need not match."""
    values = on_host(a)
    arranged = np.partition(values, on_host(kth), axis)
    ranks = np.argsort(np.argsort(arranged, axis, stable=True), axis)
    sources = np.take_along_axis(np.argsort(values, axis, stable=True), ranks, axis)
    return xp.take_along_axis(a, sources, axis)


def _quantile_positions(counts: np.ndarray, q: np.ndarray, method: str) -> np.ndarray:
    """The fractional index of each quantile `q` in a sorted lane of each of these lengths."""
    last = np.maximum(counts - 1, 0)
    if method == "linear":
        return q.reshape(-1, *[1] * counts.ndim) * last
    distinct, which = np.unique(last, return_inverse=True)
    places = [np.quantile(np.arange(n + 1.0), q.ravel(), method=method) for n in distinct]  # type: ignore[call-overload]
    return np.transpose(places)[:, which]


def _quantile(
    a: Operand,
    q: Operand,
    axis: Axes = None,
    method: str = "linear",
    keepdims: bool = False,
    *,
    skips_nan: bool,
    is_median: bool = False,
) -> Shaped:
    """Every quantile, percentile and median: sort, and interpolate between two neighbours."""
    a, q = floating(a), array_of(q if method == "linear" else unwrap(q, f"quantile by {method}"))
    if not np.all((0 <= (levels := on_host(q))) & (levels <= 1)):  # noqa: SIM300
        raise BridgeValueError(f"There is no quantile {levels}. Pass values from 0 to 1.")
    ordered = xp.moveaxis(xp.sort(merge_last(a, axes_of(axis, a.ndim))), -1, 0)  # NaN comes last
    if not len(ordered):
        ordered = xp.concat([ordered, xp.sum(ordered, 0, keepdims=True) + np.nan])
    largest, counts = ordered[-1, ...], np.full([1] * (a.ndim and ordered.ndim - 1), len(ordered))
    if skips_nan:
        counts = on_host(xp.count_nonzero(~xp.isnan(ordered), 0))
    places = _quantile_positions(counts, levels, method)
    below, above = (
        xp.take_along_axis(ordered, f(places).astype(int), 0) for f in (np.floor, np.ceil)
    )
    share = constant_like(places % 1, a)
    if holds_tensor(q) and q.requires_grad:  # on a data point, take the next piece's slope
        last = np.maximum(counts - 1, 0)
        start = np.minimum(places.astype(int), np.maximum(last - 1, 0))
        below, above = (xp.take_along_axis(ordered, at, 0) for at in (start, start + (last > 0)))
        share = to_dtype(along(ravel(q), 0, ordered.ndim) * last - start, dtype_of(a))
    out = below / 2 + above / 2 if is_median else below + (above - below) * share
    if method != "linear":
        out = xp.where(share == 0, below, out)
    out = out if skips_nan else xp.where(xp.isnan(largest), largest, out)
    rest = with_reduced_axes(largest, a.shape, axis).shape if keepdims else largest.shape
    return xp.reshape(out, (*q.shape, *rest))


def _percentile(
    a: Operand,
    q: Operand,
    axis: Axes = None,
    method: str = "linear",
    keepdims: bool = False,
    *,
    skips_nan: bool,
) -> Shaped:
    return _quantile(a, array_of(q) / 100, axis, method, keepdims, skips_nan=skips_nan)


def _median(a: Operand, axis: Axes = None, keepdims: bool = False, *, skips_nan: bool) -> Shaped:
    return _quantile(a, 0.5, axis, "linear", keepdims, skips_nan=skips_nan, is_median=True)


FUNCTIONS.update(
    (prefix + function.__name__[1:], functools.partial(function, skips_nan=bool(prefix)))
    for function in (_quantile, _percentile, _median)
    for prefix in ("", "nan")
)

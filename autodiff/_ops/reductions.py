"""Reductions over axes, and their running forms."""

import math
from typing import Any

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.fit import cast, dtype_of
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arithmetic import conj, squared_magnitude
from gradbridge.autodiff._ops.arrays import axes_of, floating, to_dtype
from gradbridge.autodiff._ops.indexing import index_axis
from gradbridge.autodiff._ops.joining import arrays_of, concat, pad
from gradbridge.autodiff._ops.logic import isnan, nonzero_or_one, where
from gradbridge.autodiff._ops.shapes import (
    broadcast_to,
    flip,
    merge_last,
    moveaxis,
    ravel,
    reshape,
)

_HEAD, _TAIL = slice(None, -1), slice(1, None)


def kept(reduced: Any, shape: tuple[int, ...], axis: Any) -> Any:
    """What was reduced from `shape`, with the reduced axes back at length 1."""
    if reduced.ndim == len(shape):
        return reduced
    axes = axes_of(axis, len(shape))
    return reshape(reduced, [1 if at in axes else size for at, size in enumerate(shape)])


def count_of(shape: tuple[int, ...], axis: Any) -> int:
    """How many elements go into each element of a reduction."""
    return math.prod(shape[at] for at in axes_of(axis, len(shape)))


def _spread(grad: Any, ghost: Any, axis: Any) -> Any:
    grad = cast(grad, ghost.dtype_name)  # while it is still small
    return broadcast_to(grad if axis is None else kept(grad, ghost.shape, axis), ghost.shape)


def _in_dtype(function: Function, x: Any, dtype: Any, *args: Any) -> Any:
    if dtype is None:
        return function(x, *args)
    return to_dtype(function(to_dtype(array_of(x), dtype), *args), dtype)


@op(x=_spread, wide=True, autocast="full")
def _sum(xp: Any, x: Any, /, axis: Any, keepdims: bool) -> Any:
    return xp.sum(x, axis=axis, keepdims=keepdims)


def sum(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _in_dtype(_sum, x, dtype, axis, keepdims)


def _share(grad: Any, ghost: Any, axis: Any) -> Any:
    return _spread(grad / (count_of(ghost.shape, axis) or 1), ghost, axis)


@op(x=_share, wide=True, autocast="full")
def _mean(xp: Any, x: Any, /, axis: Any, keepdims: bool) -> Any:
    return xp.mean(x, axis=axis, keepdims=keepdims)


def mean(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _in_dtype(_mean, floating(x), dtype, axis, keepdims)


def _to_extremes(grad: Any, x: Any, out: Any, axis: Any) -> Any:
    """Equal shares for the elements that tie for the result."""
    winners = (x == kept(out, x.shape, axis)) | isnan(x)
    count = _sum(cast(winners, "float32"), axis, True)
    return where(winners, kept(grad, x.shape, axis) / cast(count, dtype_of(grad)), 0)


@op(x=_to_extremes, wide=True, fresh=True)
def max(xp: Any, x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.max(x, axis=axis, keepdims=keepdims)


@op(x=_to_extremes, wide=True, fresh=True)
def min(xp: Any, x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.min(x, axis=axis, keepdims=keepdims)


def _freedom(x: Any, axis: Any, correction: float) -> float:
    """One over the degrees of freedom."""
    left = count_of(x.shape, axis) - correction
    return 1 / left if left > 0 else math.inf


def _to_deviations(grad: Any, x: Any, axis: Any, correction: float) -> Any:
    scale = kept(grad, x.shape, axis) * (2 * _freedom(x, axis, correction))
    return scale * (x - _mean(x, axis, True))


def _variance(x: Any, axis: Any, correction: float, keepdims: bool) -> Any:
    squares = squared_magnitude(x - _mean(x, axis, True))
    return _sum(squares, axis, keepdims) * _freedom(x, axis, correction)


@op(x=_to_deviations, wide=True, fresh=True, autocast="full")
def _var(xp: Any, x: Any, /, axis: Any, correction: float, keepdims: bool) -> Any:
    return _variance(x, axis, correction, keepdims)


def var(x: Any, /, axis: Any = None, *, correction: float = 0, keepdims: bool = False) -> Any:
    return _var(floating(x), axis, correction, keepdims)


@op(
    x=lambda grad, x, out, axis, correction: _to_deviations(
        where(out == 0, 0, grad / (2 * nonzero_or_one(out))), x, axis, correction
    ),
    wide=True,
    fresh=True,
    autocast="full",
)
def _std(xp: Any, x: Any, /, axis: Any, correction: float, keepdims: bool) -> Any:
    return xp.sqrt(_variance(x, axis, correction, keepdims))


def std(x: Any, /, axis: Any = None, *, correction: float = 0, keepdims: bool = False) -> Any:
    return _std(floating(x), axis, correction, keepdims)


@op()
def all(xp: Any, x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.all(x, axis=axis, keepdims=keepdims)


@op()
def any(xp: Any, x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.any(x, axis=axis, keepdims=keepdims)


# Products. Their rules do not divide by an element that could be zero.


def products_of_others(x: Any) -> Any:
    """For each element, the product of all the others along the last axis."""
    if not x.shape[-1]:
        return x

    def before(x: Any) -> Any:
        return _with_initial(_cumulative_prod(index_axis(x, _HEAD, -1), -1), -1, 1)

    return before(x) * flip(before(flip(x, -1)), -1)


def _to_factors(grad: Any, x: Any, axis: Any) -> Any:
    axes = axes_of(axis, x.ndim)
    last = range(x.ndim - len(axes), x.ndim)
    others = reshape(products_of_others(merge_last(x, axes)), moveaxis(x, axes, last).shape)
    return kept(grad, x.shape, axis) * conj(moveaxis(others, last, axes))


@op(x=_to_factors, wide=True, fresh=True, autocast="full")
def _prod(xp: Any, x: Any, /, axis: Any, keepdims: bool) -> Any:
    return xp.prod(x, axis=axis, keepdims=keepdims)


def prod(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _in_dtype(_prod, x, dtype, axis, keepdims)


# Running forms


def _sums_from_end(grad: Any, axis: int) -> Any:
    return flip(_cumulative_sum(flip(grad, axis), axis), axis)


@op(x=_sums_from_end, wide=True, autocast="full")
def _cumulative_sum(xp: Any, x: Any, /, axis: int) -> Any:
    return xp.cumulative_sum(x, axis=axis)


def _to_running_factors(grad: Any, x: Any, out: Any, axis: int) -> Any:
    x, out = conj(x), conj(out)
    if not any(out == 0):
        return _sums_from_end(grad * out, axis) / x

    def ahead(y: Any, steps: int) -> Any:
        return _padded(index_axis(y, slice(steps, None), axis), axis, (0, steps), 0)

    # Solve later[i] = grad[i] + x[i + 1] * later[i + 1] by doubling the reach at each step.
    later, factors, reach = grad, ahead(x, 1), 1
    while reach < x.shape[axis]:
        later, factors = later + factors * ahead(later, reach), factors * ahead(factors, reach)
        reach *= 2
    return later * _with_initial(index_axis(out, _HEAD, axis), axis, 1)


@op(x=_to_running_factors, wide=True, autocast="full")
def _cumulative_prod(xp: Any, x: Any, /, axis: int) -> Any:
    return xp.cumulative_prod(x, axis=axis)


def _padded(x: Any, axis: int, pair: tuple[int, int], fill: int) -> Any:
    widths = [(0, 0)] * x.ndim
    widths[axis] = pair
    return pad(x, widths, constant_values=fill)


def _with_initial(x: Any, axis: int, initial: int) -> Any:
    return _padded(x, axis, (1, 0), initial)


def _running(function: Function, x: Any, axis: int | None, dtype: Any, initial: int | None) -> Any:
    if axis is None:
        x, axis = ravel(x), 0
    out = _in_dtype(function, x, dtype, axis)
    return out if initial is None else _with_initial(out, axis, initial)


def cumulative_sum(
    x: Any, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Any:
    return _running(_cumulative_sum, x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Any, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Any:
    return _running(_cumulative_prod, x, axis, dtype, 1 if include_initial else None)


def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise BridgeValueError(f"There is no difference of order {n}. Pass n=0 or more.")
    x = array_of(x)
    if n and (prepend is not None or append is not None):
        edge = list(x.shape)
        edge[axis] = 1
        parts = arrays_of(each for each in (prepend, x, append) if each is not None)
        x = concat([each if each.ndim else broadcast_to(each, edge) for each in parts], axis)
    for _ in range(n):
        later, earlier = index_axis(x, _TAIL, axis), index_axis(x, _HEAD, axis)
        x = later != earlier if dtype_of(x) == "bool" else later - earlier
    return x

"""Reductions over axes, and their running forms."""

import math

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array, Axes, DTypeLike, Function, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.usage import MaskedGrad
from gradbridge.autodiff._ops.arithmetic import conj, squared_magnitude
from gradbridge.autodiff._ops.arrays import axes_of, floating, to_dtype
from gradbridge.autodiff._ops.indexing import ALL_BUT_FIRST, ALL_BUT_LAST, index_axis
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
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped


def with_reduced_axes(reduced: Shaped, shape: tuple[int, ...], axis: Axes) -> Result:
    """What was reduced from `shape`, with the reduced axes back at length 1."""
    if reduced.ndim == len(shape):
        return reduced
    axes = axes_of(axis, len(shape))
    return reshape(reduced, [1 if at in axes else size for at, size in enumerate(shape)])


def count_of(shape: tuple[int, ...], axis: Axes) -> int:
    """How many elements go into each element of a reduction."""
    return math.prod(shape[at] for at in axes_of(axis, len(shape)))


def _sum_vjp(grad: Shaped, ghost: Ghost, axis: Axes) -> Shaped:
    """The gradient of a sum: that of the result, broadcast over the axes that were reduced."""
    if axis is None and isinstance(grad, np.ndarray | np.generic) and grad.dtype is ghost.dtype:
        # Nearly every backward starts here, and np.broadcast_to takes ten times as long.
        return np.ndarray(ghost.shape, grad.dtype, grad.tobytes(), 0, (0,) * ghost.ndim)
    grad = cast(grad, ghost.dtype_name)  # while it is still small
    return broadcast_to(
        grad if axis is None else with_reduced_axes(grad, ghost.shape, axis), ghost.shape
    )


def _in_dtype(function: Function, x: Operand, dtype: DTypeLike, *args: object) -> Shaped:
    """Run a reduction with NumPy's `dtype=`, which casts both its operand and its result."""
    if dtype is None:
        return function(x, *args)
    return to_dtype(function(to_dtype(array_of(x), dtype), *args), dtype)


@op(x=_sum_vjp, wide=True)
def _sum(xp: Namespace, x: Array, /, axis: Axes, keepdims: bool) -> Result:
    return xp.sum(x, axis=axis, keepdims=keepdims)


def sum(
    x: Operand, /, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False
) -> Result:
    """The sum over `axis`, or of all elements. Half precision is added up in float32."""
    return _in_dtype(_sum, x, dtype, axis, keepdims)


def _mean_vjp(grad: Shaped, ghost: Ghost, axis: Axes) -> Shaped:
    return _sum_vjp(grad / (count_of(ghost.shape, axis) or 1), ghost, axis)


@op(x=_mean_vjp, wide=True)
def _mean(xp: Namespace, x: Array, /, axis: Axes, keepdims: bool) -> Result:
    return xp.mean(x, axis=axis, keepdims=keepdims)


def mean(
    x: Operand, /, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False
) -> Result:
    """The mean over `axis`, or of all elements."""
    return _in_dtype(_mean, floating(x), dtype, axis, keepdims)


def _extremum_vjp(grad: Shaped, x: Shaped, out: Shaped, axis: Axes) -> Shaped:
    """The elements that tie for a maximum or minimum get equal shares of its gradient."""
    winners = (x == with_reduced_axes(out, x.shape, axis)) | isnan(x)
    count = _sum(cast(winners, "float32"), axis, True)
    return where(winners, with_reduced_axes(grad, x.shape, axis) / cast(count, dtype_of(grad)), 0)


@op(x=_extremum_vjp, wide=True, fresh=True, sparsity="selection")
def max(xp: Namespace, x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """The largest element over `axis`, or of all. Elements that tie share the gradient."""
    return xp.max(x, axis=axis, keepdims=keepdims)


@op(x=_extremum_vjp, wide=True, fresh=True, sparsity="selection")
def min(xp: Namespace, x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """The smallest element over `axis`, or of all. Elements that tie share the gradient."""
    return xp.min(x, axis=axis, keepdims=keepdims)


def _inverse_degrees_of_freedom(x: Shaped, axis: Axes, correction: float) -> float:
    """`1 / (count - correction)`, or infinity if too few elements are left."""
    left = count_of(x.shape, axis) - correction
    return 1 / left if left > 0 else math.inf


def _var_vjp(grad: Shaped, x: Shaped, axis: Axes, correction: float) -> Shaped:
    scale = with_reduced_axes(grad, x.shape, axis) * (
        2 * _inverse_degrees_of_freedom(x, axis, correction)
    )
    return scale * (x - _mean(x, axis, True))


def _variance(x: Shaped, axis: Axes, correction: float, keepdims: bool) -> Shaped:
    squares = squared_magnitude(x - _mean(x, axis, True))
    return _sum(squares, axis, keepdims) * _inverse_degrees_of_freedom(x, axis, correction)


@op(x=_var_vjp, wide=True, fresh=True, sparsity="lanes")
def _var(xp: Namespace, x: Array, /, axis: Axes, correction: float, keepdims: bool) -> Result:
    return _variance(x, axis, correction, keepdims)


def var(
    x: Operand, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Result:
    """The variance over `axis`: the squared deviations, over their count less `correction`."""
    return _var(floating(x), axis, correction, keepdims)


@op(
    x=lambda grad, x, out, axis, correction: _var_vjp(
        where(out == 0, 0, grad / (2 * nonzero_or_one(out))), x, axis, correction
    ),
    wide=True,
    fresh=True,
    sparsity="lanes",
)
def _std(xp: Namespace, x: Array, /, axis: Axes, correction: float, keepdims: bool) -> Result:
    return xp.sqrt(_variance(x, axis, correction, keepdims))


def std(
    x: Operand, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Result:
    """The square root of `var`. Where it is 0, so is its gradient."""
    return _std(floating(x), axis, correction, keepdims)


@op()
def all(xp: Namespace, x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """Whether every element over `axis` is true."""
    return xp.all(x, axis=axis, keepdims=keepdims)


@op()
def any(xp: Namespace, x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """Whether some element over `axis` is true."""
    return xp.any(x, axis=axis, keepdims=keepdims)


# Products. Their rules do not divide by an element that could be zero.


def products_of_others(x: Shaped) -> Result:
    """For each element, the product of all the others along the last axis."""
    if not x.shape[-1]:
        return x

    def before(x: Shaped) -> Result:
        return _with_initial(_cumulative_prod(index_axis(x, ALL_BUT_LAST, -1), -1), -1, 1)

    return before(x) * flip(before(flip(x, -1)), -1)


def _prod_vjp(grad: Shaped, x: Shaped, axis: Axes) -> Shaped:
    axes = axes_of(axis, x.ndim)
    last = range(x.ndim - len(axes), x.ndim)
    others = reshape(products_of_others(merge_last(x, axes)), moveaxis(x, axes, last).shape)
    return with_reduced_axes(grad, x.shape, axis) * conj(moveaxis(others, last, axes))


@op(x=_prod_vjp, wide=True, fresh=True, sparsity="lanes")
def _prod(xp: Namespace, x: Array, /, axis: Axes, keepdims: bool) -> Result:
    return xp.prod(x, axis=axis, keepdims=keepdims)


def prod(
    x: Operand, /, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False
) -> Result:
    """The product over `axis`, or of all elements. Its gradient is exact also at zeros."""
    return _in_dtype(_prod, x, dtype, axis, keepdims)


# Cumulative sums and products


def _sums_from_end(grad: Shaped, axis: int) -> Shaped:
    return flip(_cumulative_sum(flip(grad, axis), axis), axis)


@op(x=_sums_from_end, wide=True)
def _cumulative_sum(xp: Namespace, x: Array, /, axis: int) -> Result:
    return xp.cumulative_sum(x, axis=axis)


def _cumulative_prod_vjp(
    grad: Shaped, x: Operand, out: Shaped, axis: int, used: Array
) -> Shaped | MaskedGrad:
    """`used` marks the results that the loss uses, or is None. Factors of no such result get 0."""
    if used is None:
        return _cumulative_prod_grad(grad, x, out, axis)
    used = _sums_from_end(cast(used, "int32"), axis) > 0  # a factor goes into every later product
    return MaskedGrad(
        _cumulative_prod_grad(grad, where(used, x, 1), where(used, out, 1), axis), used
    )


def _cumulative_prod_grad(grad: Shaped, x: Operand, out: Shaped, axis: int) -> Shaped:
    """The gradient of every factor. It divides by `x` only if no product is 0."""
    x, out = conj(x), conj(out)
    if not any(out == 0):
        return _sums_from_end(grad * out, axis) / x

    def ahead(y: Shaped, steps: int) -> Result:
        return _padded(index_axis(y, slice(steps, None), axis), axis, (0, steps), 0)

    # Solve later[i] = grad[i] + x[i + 1] * later[i + 1] by doubling the reach at each step.
    later, factors, reach = grad, ahead(x, 1), 1
    while reach < x.shape[axis]:
        later, factors = later + factors * ahead(later, reach), factors * ahead(factors, reach)
        reach *= 2
    return later * _with_initial(index_axis(out, ALL_BUT_LAST, axis), axis, 1)


@op(x=_cumulative_prod_vjp, wide=True)
def _cumulative_prod(xp: Namespace, x: Array, /, axis: int) -> Result:
    return xp.cumulative_prod(x, axis=axis)


def _padded(x: Shaped, axis: int, pair: tuple[int, int], fill: int) -> Shaped:
    widths = [(0, 0)] * x.ndim
    widths[axis] = pair
    return pad(x, widths, constant_values=fill)


def _with_initial(x: Shaped, axis: int, initial: int) -> Shaped:
    """`x` with the number `initial` put before it along `axis`."""
    return _padded(x, axis, (1, 0), initial)


def _accumulate(
    function: Function, x: Operand, axis: int | None, dtype: DTypeLike, initial: int | None
) -> Shaped:
    """Call a cumulative op with the standard's options. An `axis` of None flattens `x`."""
    if axis is None:
        x, axis = ravel(x), 0
    out = _in_dtype(function, x, dtype, axis)
    return out if initial is None else _with_initial(out, axis, initial)


def cumulative_sum(
    x: Operand,
    /,
    axis: int | None = None,
    dtype: DTypeLike = None,
    *,
    include_initial: bool = False,
) -> Result:
    """The running sums along `axis`. With `include_initial`, they start with 0."""
    return _accumulate(_cumulative_sum, x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Operand,
    /,
    axis: int | None = None,
    dtype: DTypeLike = None,
    *,
    include_initial: bool = False,
) -> Result:
    """The running products along `axis`. With `include_initial`, they start with 1."""
    return _accumulate(_cumulative_prod, x, axis, dtype, 1 if include_initial else None)


def diff(
    x: Operand,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Result:
    """The differences of neighbours along `axis`, taken `n` times, after joining on any ends."""
    if n < 0:
        raise BridgeValueError(f"There is no difference of order {n}. Pass n=0 or more.")
    x = array_of(x)
    if n and (prepend is not None or append is not None):
        edge = list(x.shape)
        edge[axis] = 1
        parts = arrays_of(each for each in (prepend, x, append) if each is not None)
        x = concat([each if each.ndim else broadcast_to(each, edge) for each in parts], axis)
    for _ in range(n):
        later, earlier = index_axis(x, ALL_BUT_FIRST, axis), index_axis(x, ALL_BUT_LAST, axis)
        x = later != earlier if dtype_of(x) == "bool" else later - earlier
    return x

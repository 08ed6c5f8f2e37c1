"""NumPy's reductions, with their `where=` and `initial=`, and those that ignore NaN.

An element that a reduction leaves out gets the gradient zero.
"""

import math

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Axes, DTypeLike, Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._numpy.table import FUNCTIONS, numpy
from gradbridge.autodiff._ops.arithmetic import squared_magnitude
from gradbridge.autodiff._ops.arrays import floating, to_dtype, zero_of
from gradbridge.autodiff._ops.logic import nonzero_or_one
from gradbridge.autodiff._ops.reductions import count_of
from gradbridge.autodiff._types import Operand, Shaped


def _masked(a: Operand, where: Operand, neutral: Operand) -> Operand:
    """`a`, with the reduction's `neutral` element wherever `where=` is false."""
    return a if where is True else xp.where(where, a, neutral)


def _count(a: Operand, where: Operand, axis: Axes, keepdims: bool) -> Shaped:
    """How many elements `where=` lets into each result."""
    return xp.sum(_masked(xp.ones_like(xp.real(a)), where, 0), axis, keepdims=keepdims)


@numpy
def sum(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike = None,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Shaped:
    a = a if where is True else xp.where(where, a, zero_of(array_of(a)))
    total = xp.sum(a, axis, dtype, keepdims=keepdims)
    return total if initial is None else total + initial


@numpy
def prod(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike = None,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Shaped:
    total = xp.prod(_masked(a, where, 1), axis, dtype, keepdims=keepdims)
    return total if initial is None else total * initial


def _with_initial_and_where(reduce: Function, pair: Function) -> Function:
    """Make `np.max` or `np.min` from its reduction, and its elementwise form `pair`."""

    def extreme(
        a: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Operand = True,
    ) -> Shaped:
        if initial is None:
            if where is not True:
                raise BridgeValueError(f"{reduce.__name__} with where= needs initial=. Pass one.")
            return reduce(a, axis, keepdims=keepdims)
        if not count_of((a := array_of(a)).shape, axis):
            return xp.sum(a, axis, keepdims=keepdims) + initial
        return pair(reduce(_masked(a, where, initial), axis, keepdims=keepdims), initial)

    return extreme


max, min = _with_initial_and_where(xp.max, xp.maximum), _with_initial_and_where(xp.min, xp.minimum)
FUNCTIONS.update(max=max, amax=max, min=min, amin=min)


@numpy
def all(a: Operand, axis: Axes = None, keepdims: bool = False, where: Operand = True) -> Shaped:
    return xp.all(_masked(a, where, True), axis, keepdims=keepdims)


@numpy
def any(a: Operand, axis: Axes = None, keepdims: bool = False, where: Operand = True) -> Shaped:
    return xp.any(_masked(a, where, False), axis, keepdims=keepdims)


@numpy
def ptp(a: Operand, axis: Axes = None, keepdims: bool = False) -> Shaped:
    return xp.max(a, axis, keepdims=keepdims) - xp.min(a, axis, keepdims=keepdims)


@numpy
def mean(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike = None,
    keepdims: bool = False,
    where: Operand = True,
) -> Shaped:
    if where is True:
        return xp.mean(a, axis, dtype, keepdims=keepdims)
    a = to_dtype(floating(a), dtype)
    return sum(a, axis, keepdims=keepdims, where=where) / _count(a, where, axis, keepdims)


@numpy
def var(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike = None,
    ddof: float = 0,
    keepdims: bool = False,
    where: Operand = True,
    correction: float = 0,
) -> Shaped:
    a, ddof = to_dtype(floating(a), dtype), ddof or correction
    if where is True:
        return xp.var(a, axis, correction=ddof, keepdims=keepdims)
    squares = squared_magnitude(_masked(a - mean(a, axis, None, True, where), where, 0))
    freedom = xp.clip(_count(a, where, axis, keepdims) - ddof, 0)
    return xp.sum(squares, axis, keepdims=keepdims) / freedom


@numpy
def std(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike = None,
    ddof: float = 0,
    keepdims: bool = False,
    where: Operand = True,
    correction: float = 0,
) -> Shaped:
    if where is True:
        a = to_dtype(floating(a), dtype)
        return xp.std(a, axis, correction=ddof or correction, keepdims=keepdims)
    variance = var(a, axis, dtype, ddof, keepdims, where, correction)
    return xp.where(variance == 0, 0, xp.sqrt(nonzero_or_one(variance)))


def _without_nan(a: Operand, neutral: float) -> Shaped:
    return xp.where(xp.isnan(a), neutral, a) if dtype_of(a := array_of(a)) in INEXACT else a


@numpy
def nansum(
    a: Operand, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Shaped:
    return sum(_without_nan(a, 0), axis, dtype, keepdims)


@numpy
def nanprod(
    a: Operand, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Shaped:
    return prod(_without_nan(a, 1), axis, dtype, keepdims)


@numpy
def nancumsum(a: Operand, axis: int | None = None, dtype: DTypeLike = None) -> Shaped:
    return xp.cumulative_sum(_without_nan(a, 0), axis, dtype)


@numpy
def nancumprod(a: Operand, axis: int | None = None, dtype: DTypeLike = None) -> Shaped:
    return xp.cumulative_prod(_without_nan(a, 1), axis, dtype)


@numpy
def nanmean(
    a: Operand, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Shaped:
    return mean(a, axis, dtype, keepdims, ~xp.isnan(a))


@numpy
def nanvar(a: Operand, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Shaped:
    return var(a, axis, None, ddof, keepdims, ~xp.isnan(a))


@numpy
def nanstd(a: Operand, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Shaped:
    return std(a, axis, None, ddof, keepdims, ~xp.isnan(a))


@numpy
def nanmax(a: Operand, axis: Axes = None, keepdims: bool = False) -> Shaped:
    largest = xp.max(_without_nan(floating(a), -math.inf), axis, keepdims=keepdims)
    return xp.where(xp.all(xp.isnan(a), axis, keepdims=keepdims), math.nan, largest)


@numpy
def nanmin(a: Operand, axis: Axes = None, keepdims: bool = False) -> Shaped:
    return -nanmax(-floating(a), axis, keepdims)

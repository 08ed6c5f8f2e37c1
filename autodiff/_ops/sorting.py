"""Sorting and searching. A sorted array is a selection, so it needs no rule of its own."""

from typing import Any

from gradbridge.adapters._contract.types import Array, Axes, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.fit import cast
from gradbridge.autodiff._engine.operands import array_of, unwrap
from gradbridge.autodiff._ops.arrays import is_array, library, zero_of
from gradbridge.autodiff._ops.indexing import take, take_along_axis
from gradbridge.autodiff._ops.reductions import sum
from gradbridge.autodiff._ops.shapes import ravel
from gradbridge.autodiff._tensor import Operand, Tensor


def _ordered(x: Operand) -> Operand:
    return cast(x, "uint8", only_from=("bool",))  # only NumPy and its like order booleans


@op()
def argmax(
    xp: Namespace, x: Array, /, axis: int | None = None, *, keepdims: bool = False
) -> Operand:
    return xp.argmax(_ordered(x), axis=axis, keepdims=keepdims)


@op()
def argmin(
    xp: Namespace, x: Array, /, axis: int | None = None, *, keepdims: bool = False
) -> Operand:
    return xp.argmin(_ordered(x), axis=axis, keepdims=keepdims)


@op()
def argsort(
    xp: Namespace,
    x: Array,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Operand:
    """Always stable, so that ties are broken alike on every library."""
    x, axis = (ravel(x), 0) if axis is None else (x, axis)
    return xp.argsort(_ordered(x), axis=axis, descending=descending, stable=True)


def sort(
    x: Operand, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Operand:
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


@op()
def nonzero(xp: Namespace, x: Array, /) -> Any:
    return tuple(xp.nonzero(x))


def count_nonzero(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Operand:
    x = array_of(x)
    counter = "int64" if library(x).holds("int64") else "int32"
    return sum(cast(x != zero_of(x), counter), axis, keepdims=keepdims)


@op()
def _searchsorted(xp: Namespace, ordered: Array, x: Array, /, side: str) -> Operand:
    return xp.searchsorted(ordered, x, side=side)


def searchsorted(
    x1: Operand, x2: Operand, /, side: str = "left", sorter: Operand = None
) -> Operand:
    return _searchsorted(x1 if sorter is None else take(x1, sorter), x2, side)


@op()
def isin(xp: Namespace, x: Array, members: Array, /, *, invert: bool = False) -> Operand:
    return xp.isin(x, members, invert=invert)


def _unique(name: str) -> Any:
    def function(x: Operand, /) -> Any:
        """Equal elements merge, and that has no derivative: `x` must not be recording."""
        adapter = library(x := array_of(x))
        found = getattr(adapter.xp, name)(unwrap(x, name))
        if type(x) is not Tensor:
            return found
        if is_array(found):
            return Tensor(found, adapter)
        return type(found)(*(Tensor(each, adapter) for each in found))

    function.__name__ = function.__qualname__ = name
    return function


unique_all = _unique("unique_all")
unique_counts = _unique("unique_counts")
unique_inverse = _unique("unique_inverse")
unique_values = _unique("unique_values")

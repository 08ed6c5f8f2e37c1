"""Sorting and searching. A sorted array is a selection, so it needs no rule of its own."""

from typing import Any

from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.fit import cast
from gradbridge.autodiff._engine.operands import array_of, unwrap
from gradbridge.autodiff._ops.arrays import is_array, library, zero_of
from gradbridge.autodiff._ops.indexing import take, take_along_axis
from gradbridge.autodiff._ops.reductions import sum
from gradbridge.autodiff._ops.shapes import ravel
from gradbridge.autodiff._tensor import Tensor


def _ordered(x: Any) -> Any:
    return cast(x, "uint8", only_from=("bool",))  # only NumPy and its like order booleans


@op()
def argmax(xp: Any, x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return xp.argmax(_ordered(x), axis=axis, keepdims=keepdims)


@op()
def argmin(xp: Any, x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return xp.argmin(_ordered(x), axis=axis, keepdims=keepdims)


@op()
def argsort(
    xp: Any, x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Any:
    """Always stable, so that ties are broken alike on every library."""
    x, axis = (ravel(x), 0) if axis is None else (x, axis)
    return xp.argsort(_ordered(x), axis=axis, descending=descending, stable=True)


def sort(x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Any:
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


@op()
def nonzero(xp: Any, x: Any, /) -> Any:
    return tuple(xp.nonzero(x))


def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = array_of(x)
    counter = "int64" if library(x).holds("int64") else "int32"
    return sum(cast(x != zero_of(x), counter), axis, keepdims=keepdims)


@op()
def _searchsorted(xp: Any, ordered: Any, x: Any, /, side: str) -> Any:
    return xp.searchsorted(ordered, x, side=side)


def searchsorted(x1: Any, x2: Any, /, side: str = "left", sorter: Any = None) -> Any:
    return _searchsorted(x1 if sorter is None else take(x1, sorter), x2, side)


@op()
def isin(xp: Any, x: Any, members: Any, /, *, invert: bool = False) -> Any:
    return xp.isin(x, members, invert=invert)


def _unique(name: str) -> Any:
    def function(x: Any, /) -> Any:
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

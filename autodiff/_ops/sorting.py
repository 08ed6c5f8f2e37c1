"""Sorting and searching. A sorted array is a selection, so it needs no rule of its own."""

from typing import NamedTuple

from gradbridge.adapters._contract.types import Array, Axes, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.generic import cast
from gradbridge.autodiff._engine.operands import array_of, unwrap
from gradbridge.autodiff._ops.arrays import is_array, library, zero_of
from gradbridge.autodiff._ops.indexing import take, take_along_axis
from gradbridge.autodiff._ops.reductions import sum
from gradbridge.autodiff._ops.shapes import ravel
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped


def _sortable(x: Operand) -> Shaped:
    return cast(x, "uint8", only_from=("bool",))  # torch cannot order booleans


@op()
def argmax(
    xp: Namespace, x: Array, /, axis: int | None = None, *, keepdims: bool = False
) -> Result:
    """The index of the first largest element along `axis`, or in the flattened array."""
    return xp.argmax(_sortable(x), axis=axis, keepdims=keepdims)


@op()
def argmin(
    xp: Namespace, x: Array, /, axis: int | None = None, *, keepdims: bool = False
) -> Result:
    """The index of the first smallest element along `axis`, or in the flattened array."""
    return xp.argmin(_sortable(x), axis=axis, keepdims=keepdims)


@op()
def argsort(
    xp: Namespace,
    x: Array,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Result:
    """The indices that sort `x`. Always stable, so that every library breaks ties alike."""
    x, axis = (ravel(x), 0) if axis is None else (x, axis)
    return xp.argsort(_sortable(x), axis=axis, descending=descending, stable=True)


def sort(
    x: Operand, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Result:
    """The elements in order along `axis`. It is always stable, and each keeps its gradient."""
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


@op()
def nonzero(xp: Namespace, x: Array, /) -> tuple[Result, ...]:
    """The indices of the elements that are not zero, as one array for each axis."""
    return tuple(xp.nonzero(x))


def count_nonzero(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """How many elements over `axis` are not zero."""
    x = array_of(x)
    counter = "int64" if library(x).holds("int64") else "int32"
    return sum(cast(x != zero_of(x), counter), axis, keepdims=keepdims)


@op()
def _searchsorted(xp: Namespace, ordered: Array, x: Array, /, side: str) -> Result:
    return xp.searchsorted(ordered, x, side=side)


def searchsorted(
    x1: Operand, x2: Operand, /, side: str = "left", sorter: Operand | None = None
) -> Result:
    """The indices at which to insert `x2` into the ascending `x1`, to keep that in order."""
    return _searchsorted(x1 if sorter is None else take(x1, sorter), x2, side)


@op()
def isin(xp: Namespace, x: Array, members: Array, /, *, invert: bool = False) -> Result:
    """Whether each element of `x` is among `members`, or with `invert` is not."""
    return xp.isin(x, members, invert=invert)


# Equal elements merge, and that has no derivative.


class UniqueAllResult(NamedTuple):
    values: Result
    indices: Result
    inverse_indices: Result
    counts: Result


class UniqueCountsResult(NamedTuple):
    values: Result
    counts: Result


class UniqueInverseResult(NamedTuple):
    values: Result
    inverse_indices: Result


def _unique(name: str, x: Operand) -> list[Shaped]:
    """The results of the library's `unique_*` function of this name, as Tensors if `x` is one."""
    adapter = library(x := array_of(x))
    found = getattr(adapter.xp, name)(unwrap(x, name))
    parts = [found] if is_array(found) else found
    return [Tensor(each, adapter) if type(x) is Tensor else each for each in parts]


def unique_all(x: Operand, /) -> UniqueAllResult:
    """`unique_values`, their first indices, each element's index among them, and the counts."""
    return UniqueAllResult(*_unique("unique_all", x))


def unique_counts(x: Operand, /) -> UniqueCountsResult:
    """`unique_values`, and how often each occurs."""
    return UniqueCountsResult(*_unique("unique_counts", x))


def unique_inverse(x: Operand, /) -> UniqueInverseResult:
    """`unique_values`, and the index among them of each element of `x`."""
    return UniqueInverseResult(*_unique("unique_inverse", x))


def unique_values(x: Operand, /) -> Result:
    """The distinct elements. They have no derivative, so `x` must not be recording."""
    return _unique("unique_values", x)[0]

"""Reducing NumPy's index expressions, or *keys*, to the few forms that every library takes."""

import operator
from typing import Any, NamedTuple

import numpy as np

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._contract.errors import BridgeIndexError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, Index
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import constant, is_array, library, on_host, raw
from gradbridge.autodiff._types import Operand, Shaped

_BASIC = frozenset({int, slice, type(None), type(...)})
_BASIC_IN_NUMPY = _BASIC | {np.int32, np.int64}


class Key(NamedTuple):
    """An index expression as three steps that every library can take: slice, flip, and gather."""

    # An item for every axis. Slices are in bounds, and step forwards.
    basic: tuple[int | slice | None, ...]
    flips: tuple[int, ...]  # the axes of the sliced array to reverse
    arrays: dict[int, Array]  # by axis of the sliced array, the raw integer array that indexes it
    place: int  # where the arrays' broadcast shape stands in the result


def is_basic(key: Index) -> bool:
    """A quick test for a key of only integers and slices. It may miss one with rarer types."""
    if type(key) is tuple:
        return _BASIC_IN_NUMPY.issuperset(map(type, key))
    return type(key) in _BASIC_IN_NUMPY


def leading_indices(key: Index, ndim: int) -> tuple[np.ndarray, ...] | None:
    """The key as a tuple, if it is just NumPy's integer arrays for the leading axes."""
    items = key if type(key) is tuple else (key,)
    plain = all(type(x) is np.ndarray and x.dtype.kind == "i" for x in items)
    return items if plain and len(items) <= ndim else None


def read_key(key: Index, x: Shaped) -> Key:
    """Split any index that NumPy takes for `x` into the steps of a `Key`."""
    items = [_normalized_item(each, x) for each in (key if isinstance(key, tuple) else (key,))]
    advanced = not _BASIC.issuperset(map(type, items))
    # NumPy's rule: once a key has an array, its integers count as arrays too. The axes that the
    # arrays give stand in their place if the arrays are adjacent, and otherwise come first.
    array_positions = [
        at for at, each in enumerate(items) if type(each) is int or type(each) not in _BASIC
    ]
    adjacent = advanced and array_positions[-1] - array_positions[0] == len(array_positions) - 1

    basic: list[int | slice | None] = []
    flips: list[int] = []
    arrays: dict[int, Array] = {}
    axis = out = 0  # the next axis of `x`, and of the result of `basic`
    place = None
    for item in _without_ellipsis(items, x.ndim):
        if place is None and adjacent and (type(item) is int or type(item) not in _BASIC):
            place = out
        if item is None:
            basic.append(None)
        elif type(item) is slice:
            steps = range(*item.indices(x.shape[axis]))
            if steps.step < 0:
                flips.append(out)
                steps = steps[::-1]
            basic.append(slice(steps[0], steps[-1] + 1, steps.step) if steps else slice(0, 0))
        elif type(item) is int:
            _check_bounds(item, item, axis, x)
            basic.append(item)
        else:
            arrays.update(enumerate(_index_arrays(item, axis, x), out))
            basic += [slice(None)] * _axes_consumed(item) if _axes_consumed(item) else [None]
        axis += _axes_consumed(item)
        out += 0 if type(item) is int else _axes_consumed(item) or 1
    return Key(tuple(basic), tuple(flips), arrays, place or 0)


def _normalized_item(item: Index, x: Operand) -> int | slice | Array:
    """One index as an integer, a slice, None, an ellipsis, or a raw array."""
    if type(item) in _BASIC:
        return item
    if not is_array(item) and not isinstance(item, bool) and hasattr(item, "__index__"):
        return operator.index(item)
    array = raw(array_of(item))
    if isinstance(item, list | tuple | range) and 0 in array.shape:
        return np.zeros(array.shape, np.intp)
    numeric = library(array) is not NUMPY or array.dtype.kind in "biu"
    if not numeric or KIND[dtype_of(array)] not in ("bool", "integer"):
        raise BridgeIndexError(
            f"An index of dtype {array.dtype} selects nothing. Use integers, slices or a mask."
        )
    if library(array) is NUMPY and not array.ndim and dtype_of(array) != "bool":
        return int(array)
    return array if library(array) is library(x) else on_host(array)


def _axes_consumed(item: Index) -> int:
    """How many axes an index consumes."""
    if item is None or item is ...:
        return 0
    return item.ndim if type(item) not in _BASIC and dtype_of(item) == "bool" else 1


def _without_ellipsis(items: list[Any], ndim: int) -> list[Any]:
    """The items, with full slices in place of an ellipsis, or for the axes left over."""
    spare = ndim - sum(map(_axes_consumed, items))
    at, *more = [at for at, each in enumerate(items) if each is ...] or [len(items)]
    if spare < 0 or more:
        raise BridgeIndexError(
            f"There are too many indices for an array of {ndim} dimensions. Give at most one for "
            "each axis, and one ellipsis."
        )
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


def _index_arrays(item: Array, axis: int, x: Shaped) -> list[Array]:
    """An index array or a mask, as integer arrays of `x`'s library."""
    owner, target = library(item), library(x)
    if dtype_of(item) == "bool":
        if tuple(item.shape) != tuple(x.shape[axis : axis + item.ndim]):
            raise BridgeIndexError(
                f"A mask of shape {tuple(item.shape)} does not fit shape {tuple(x.shape)} at axis "
                f"{axis}. Give it the shape of the axes that it indexes."
            )
        arrays = list(owner.xp.nonzero(item if item.ndim else item[None]))
    else:
        if owner is not target and item.size:  # not every library checks, and here it is cheap
            _check_bounds(item.min(), item.max(), axis, x)
        arrays = [cast(item, "int64" if owner.holds("int64") else "int32")]
    return arrays if owner is target else [constant(each, x) for each in arrays]


def _check_bounds(low: int, high: int, axis: int, x: Shaped) -> None:
    size = x.shape[axis]
    if low < -size or high >= size:
        raise BridgeIndexError(
            f"Index {high if high >= size else low} is out of bounds for axis {axis}, of length "
            f"{size}. Use one from {-size} to {size - 1}."
        )

"""NumPy's functions that rearrange elements, where they are not simply those of `gb.xp`."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, DeviceLike, DTypeLike, Function, ShapeLike
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.generic import dtype_of, native_device
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.places import is_row_major
from gradbridge.autodiff._numpy.table import FUNCTIONS, numpy
from gradbridge.autodiff._ops import indexing
from gradbridge.autodiff._ops.arrays import is_array, library, on_host, raw, to_dtype, unsupported
from gradbridge.autodiff._ops.shapes import as_shape, clone
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand, Shaped
from gradbridge.autodiff._writes.permissions import is_scalar, is_writable


@numpy
def reshape(a: Operand, shape: Any = None, order: str = "C", copy: bool | None = None) -> Shaped:
    if order == "A":
        order = "F" if _memory_order(array_of(a), order) else "C"
    if order == "F":
        return xp.permute_dims(xp.reshape(xp.permute_dims(a), as_shape(shape)[::-1]))
    if order not in ("C", None):
        raise unsupported(f"order={order!r}", 'Pass "C", "F" or "A"')
    result = xp.reshape(a, shape, copy=copy)
    if result is a and type(a) is Tensor and is_writable(a):
        return a[...]  # a new view, so that setting its `shape` leaves that of `a` alone
    return result


@numpy
def ravel(a: Operand, order: str = "C") -> Shaped:
    a = array_of(a)
    if order == "K":
        a, order = xp.permute_dims(a, _memory_order(a, order) or range(a.ndim)), "C"
    result = reshape(a, math.prod(a.shape), order)
    return result if _is_compact(result) else clone(result)


def _is_compact(x: Operand) -> bool:
    """Whether `x` lies row by row in its memory, as the result of `np.ravel` must."""
    return not library(x).has_views or is_row_major(raw(x), library(x))


def _memory_order(x: Shaped, order: str) -> list[int] | None:
    """The axes from slowest to fastest, for a copy in this order. None stands for row-major."""
    if x.ndim < 2 or order == "C" or library(x) is not NUMPY:
        return None
    flags = raw(x).flags
    if order == "F" or (flags.f_contiguous and not flags.c_contiguous):
        return list(reversed(range(x.ndim)))
    if order == "A" or flags.c_contiguous:
        return None
    return sorted(range(x.ndim), key=lambda axis: -abs(raw(x).strides[axis]))


def _copy_in_order(copier: Function, x: Tensor | Array, order: str) -> Shaped:
    """Copy `x` into the memory layout that NumPy's `order=` asks for. `copier` gives row-major."""
    if (axes := _memory_order(x, order)) is None:
        result = copier(x)
        if type(result) is Tensor and result is not x and is_scalar(x):
            result._data = result._data[()]
        return result
    return xp.permute_dims(copier(xp.permute_dims(x, axes)), np.argsort(axes).tolist())


@numpy
def copy(a: Operand, order: str = "K") -> Shaped:
    return _copy_in_order(clone, array_of(a), order)


@numpy
def astype(x: Shaped, dtype: DTypeLike, *, copy: bool = True, device: DeviceLike = None) -> Shaped:
    result = _copy_in_order(lambda each: xp.astype(each, dtype, copy=copy, device=device), x, "K")
    return x if not copy and result.dtype == x.dtype and device is None else result


def _at_least(ndim: int, x: Operand) -> Shaped:
    """`x` with at least `ndim` axes, which are added where `np.atleast_3d` and its kin add them."""
    x = array_of(x)
    shape = (1,) * (min(ndim, 2) - x.ndim) + tuple(x.shape)
    return xp.reshape(x, shape + (1,) * (ndim - len(shape)))


def _atleast_nd(ndim: int, *arrays: Operand) -> Shaped | tuple[Shaped, ...]:
    results = tuple(_at_least(ndim, each) for each in arrays)
    return results[0] if len(results) == 1 else results


FUNCTIONS.update({f"atleast_{n}d": functools.partial(_atleast_nd, n) for n in (1, 2, 3)})


@numpy
def concatenate(arrays: Iterable[Operand], axis: int | None = 0, dtype: DTypeLike = None) -> Shaped:
    return to_dtype(xp.concat(arrays, axis), dtype)


@numpy
def stack(arrays: Iterable[Operand], axis: int = 0, dtype: DTypeLike = None) -> Shaped:
    return to_dtype(xp.stack(arrays, axis), dtype)


@numpy
def vstack(tup: Iterable[Operand], dtype: DTypeLike = None) -> Shaped:
    return concatenate([_at_least(2, each) for each in tup], 0, dtype)


@numpy
def hstack(tup: Iterable[Operand], dtype: DTypeLike = None) -> Shaped:
    arrays = [_at_least(1, each) for each in tup]
    return concatenate(arrays, 0 if arrays[0].ndim == 1 else 1, dtype)


@numpy
def dstack(tup: Iterable[Operand]) -> Shaped:
    return xp.concat([_at_least(3, each) for each in tup], 2)


@numpy
def column_stack(tup: Iterable[Operand]) -> Shaped:
    arrays = map(array_of, tup)
    return xp.concat([x if x.ndim > 1 else _at_least(2, x).mT for x in arrays], 1)


@numpy
def append(arr: Operand, values: Operand, axis: int | None = None) -> Shaped:
    return xp.concat([arr, values], axis)


@numpy
def array_split(
    ary: Operand, indices_or_sections: int | Sequence[int], axis: int = 0
) -> list[Shaped]:
    x = array_of(ary)
    runs = np.array_split(np.arange(x.shape[axis]), on_host(indices_or_sections).tolist())
    parts = (slice(run[0], run[-1] + 1) if run.size else slice(0, 0) for run in runs)
    return [indexing.index_axis(x, part, axis) for part in parts]


@numpy
def split(ary: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Shaped]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise BridgeValueError(
            f"The axis does not split into {indices_or_sections} equal parts. Use np.array_split."
        )
    return parts


@numpy
def diag(v: Operand, k: int = 0) -> Shaped:
    if (v := array_of(v)).ndim not in (1, 2):
        raise BridgeValueError(f"diag was given {v.ndim} dimensions. Pass a vector or a matrix.")
    return indexing.diagonal_matrix(v, k) if v.ndim == 1 else indexing.diagonal(v, k)


@numpy
def where(condition: Operand, *values: Operand) -> Shaped | tuple[Shaped, ...]:
    return xp.where(condition, *values) if values else xp.nonzero(condition)


@numpy
def select(
    condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0
) -> Operand:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = xp.where(condition, choice, default)
    return default


@numpy
def apply_along_axis(func1d: Function, axis: int, arr: Operand, *args: object) -> Shaped:
    lanes = xp.moveaxis(arr, axis, -1)
    batch, axis = lanes.shape[:-1], axis % lanes.ndim
    results = xp.stack([func1d(lanes[at], *args) for at in np.ndindex(batch)])
    results = xp.reshape(results, batch + results.shape[1:])
    count = results.ndim - len(batch)
    moved = xp.moveaxis(results, range(len(batch), results.ndim), range(axis, axis + count))
    return moved._snapshot() if type(moved) is Tensor else moved  # no view, as in NumPy


@numpy
def full_like(
    a: Operand, fill_value: Operand, dtype: DTypeLike = None, shape: ShapeLike | None = None
) -> Shaped:
    a = array_of(a)
    like = a if shape is None else xp.zeros(shape, a.dtype, device=native_device(a))
    return xp.full_like(like, fill_value, dtype)


def _like(fill: int) -> Function:
    return lambda a, dtype=None, shape=None: full_like(a, fill, dtype, shape)


FUNCTIONS.update(
    zeros_like=_like(0),
    empty_like=_like(0),
    ones_like=_like(1),
    fliplr=lambda m: xp.flip(m, 1),
    flipud=lambda m: xp.flip(m, 0),
    diagflat=lambda v, k=0: indexing.diagonal_matrix(ravel(v), k),
    vsplit=lambda ary, sections: split(ary, sections, 0),
    hsplit=lambda ary, sections: split(ary, sections, min(1, array_of(ary).ndim - 1)),
    dsplit=lambda ary, sections: split(ary, sections, 2),
)


def _rearranged(move: Function, *operands: Operand) -> Shaped:
    """Apply a function that only moves the elements of arrays, or of nested lists of them.

    NumPy runs `move` on arrays of the elements' positions. The result says which elements to take,
    and `take` has the gradient.
    """
    found: list[Any] = []

    def numbered(operand: Tensor | Array) -> Operand:
        if type(operand) is list:
            return [numbered(each) for each in operand]
        start, shape = sum(math.prod(np.shape(each)) for each in found), np.shape(operand)
        found.append(operand)
        return np.arange(start, start + math.prod(shape)).reshape(tuple(shape))

    places = move(*map(numbered, operands))
    return xp.take(xp.concat(found, None), places)


@numpy
def insert(arr: Operand, obj: Operand | slice, values: Operand, axis: int | None = None) -> Shaped:
    arr = array_of(arr)
    joined = _rearranged(
        lambda x, y: np.insert(x, _index_on_host(obj), y, axis), arr, array_of(values)
    )
    return to_dtype(joined, dtype_of(arr) if dtype_of(arr) in INEXACT else None)


@numpy
def delete(arr: Operand, obj: Operand | slice, axis: int | None = None) -> Shaped:
    return _rearranged(lambda x: np.delete(x, _index_on_host(obj), axis), array_of(arr))


def _index_on_host(index: Any) -> Any:
    return on_host(index) if is_array(index) else index


FUNCTIONS.update(
    {
        "block": lambda arrays: _rearranged(np.block, arrays),
        "choose": lambda a, choices: _rearranged(lambda x: np.choose(on_host(a), x), list(choices)),
        "compress": lambda condition, a, axis=None: xp.take(
            a, np.flatnonzero(on_host(condition)), axis
        ),
        "extract": lambda condition, arr: xp.take(arr, np.flatnonzero(on_host(condition))),
        "resize": lambda a, new_shape: _rearranged(lambda x: np.resize(x, new_shape), a),
        "rot90": lambda m, k=1, axes=(0, 1): _rearranged(lambda x: np.rot90(x, k, axes), m),
        "lib.stride_tricks.sliding_window_view": lambda x, window_shape, axis=None: _rearranged(
            lambda each: np.lib.stride_tricks.sliding_window_view(each, window_shape, axis), x
        ),
    }
)

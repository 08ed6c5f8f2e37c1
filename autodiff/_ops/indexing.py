"""Indexing, and updates that return a new array.

There are four ops. `select` and `embed` are each other's derivatives, for *basic* keys, which in
NumPy's sense have only integers and slices. So are `gather` and `scatter_add`, for index arrays.
`keys.py` reduces every other key to those.
"""

import math

import numpy as np

from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array, Index, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.graph import Ghost, Read
from gradbridge.autodiff._engine.operands import array_of, as_operand_of, snapshot
from gradbridge.autodiff._engine.places import Place
from gradbridge.autodiff._engine.sums import Patch
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._ops.arrays import axes_of, constant, library, positions
from gradbridge.autodiff._ops.keys import is_basic, leading_indices, read_key
from gradbridge.autodiff._ops.logic import where
from gradbridge.autodiff._ops.shapes import along, broadcast_to, flip, moveaxis, ravel, reshape
from gradbridge.autodiff._tensor import BORROWED, SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped
from gradbridge.autodiff._writes.memory import is_written, link

_ALL = slice(None)
ALL_BUT_LAST, ALL_BUT_FIRST = slice(None, -1), slice(1, None)


def _select_vjp(grad: Shaped, ghost: Ghost, key: Index) -> Shaped | Patch:
    """A `Patch` has backward add the gradient in place, which saves an array of zeros."""
    if ghost.adapter.writes_in_place:
        return Patch(Place(None, key), grad)
    return embed(grad, key, tuple(ghost.shape))


def _gather_vjp(grad: Shaped, ghost: Ghost, indices: tuple[Array, ...]) -> Shaped | Patch:
    if ghost.adapter.writes_in_place and ghost.dtype_name not in NARROW:  # those sum in float32
        return Patch(Place(None, indices, gathers=True), grad)
    return scatter_add(grad, indices, tuple(ghost.shape))


@op(x=_select_vjp, memory_bound=True, view=True, sparsity="selection")
def select(xp: Namespace, x: Array, /, key: Index) -> Result:
    """`x[key]`, for a basic key that the library takes as it is."""
    return x[key]


@op(x=lambda grad, key: select(grad, key), memory_bound=True)
def embed(xp: Namespace, x: Array, /, key: Index, shape: tuple[int, ...]) -> Result:
    """Zeros of this shape, with `x` at a basic key."""
    key = key if type(key) is tuple else (key,)
    return owner_of(x).set_at(owner_of(x).zeros(shape, x), key, x)


@op(x=_gather_vjp, fresh=True, sparsity="selection")
def gather(xp: Namespace, x: Array, /, indices: tuple[Array, ...]) -> Result:
    """`x[indices]`, for integer arrays that index the leading axes."""
    return owner_of(x).get_at(x, indices)


@op(x=lambda grad, indices: gather(grad, indices), wide=True)
def scatter_add(
    xp: Namespace, x: Array, /, indices: tuple[Array, ...], shape: tuple[int, ...]
) -> Result:
    """Zeros of this shape, with `x` added at the indices, which may repeat."""
    return owner_of(x).add_at(owner_of(x).zeros(shape, x), indices, x)


def getitem(x: Shaped, key: Index) -> Result:
    """`x[key]` as NumPy reads it, on every library."""
    if (x._adapter if type(x) is Tensor else library(x)) is NUMPY:
        if is_basic(key):  # the commonest keys skip `read_key`
            return _select_in_numpy(x, key) if type(x) is Tensor else x[key]
        if indices := leading_indices(key, x.ndim):
            return _gather_without_copy(x, indices)
    basic, flips, arrays, place = read_key(key, x)
    if not arrays or not selects_all(basic, x.shape):
        x = select(x, basic)
    if flips:
        x = flip(x, flips)
    if not arrays:
        return x
    if max(arrays) >= len(arrays):
        x = moveaxis(x, list(arrays), range(len(arrays)))
    picked = _gather_without_copy(x, tuple(arrays.values()))
    count = picked.ndim - x.ndim + len(arrays)
    return moveaxis(picked, range(count), range(place, place + count)) if place else picked


def _select_in_numpy(x: Tensor, key: Index) -> Tensor:
    """A fast path of `select` for a Tensor over NumPy, which records its node directly.

    If the Tensor's memory has been written, the result is a view of that memory, and nothing is
    copied.
    """
    modes, alias = MODES.get(), x._alias
    if alias is not None and alias.memory.written:
        data, whole = x._data[key], alias.memory.node
        node = None
        if whole is not None and modes.grad and alias.tracks:
            place = Place if type(data) is not np.ndarray else alias.memory.places.of
            node = Read(data, whole, place(alias.window_of(x), key))
        result = Tensor(data, NUMPY, node)
        if type(data) is not np.ndarray:
            return result
        result._guards = BORROWED
        return link(result, x)
    if x._guards or modes.balanced or x._node is None or not modes.grad:
        return select(x, key)
    data = x._data[key]
    result = Tensor(data, NUMPY, Read(data, x._node, Place(None, key)))
    return link(result, x) if type(data) is type(x._data) is np.ndarray else result


def _gather_without_copy(x: Operand, indices: tuple[Array, ...]) -> Shaped:
    """`gather`, but an `x` that views written memory is not first copied for backward."""
    if type(x) is not Tensor or not is_written(x) or dtype_of(x) in NARROW:
        return gather(x, indices)
    if x._alias.read_only and x._adapter is not NUMPY:  # its elements may repeat
        return gather(x, indices)
    alias, data = x._alias, x._adapter.get_at(x._data, indices)
    if alias.memory.node is None or not (MODES.get().grad and alias.tracks):
        return Tensor(data, x._adapter)
    place = Place(alias.window_of(x), snapshot(indices), gathers=True)
    return Tensor(data, x._adapter, Read(data, alias.memory.node, place))


def selects_all(basic: tuple[int | slice | None, ...], shape: tuple[int, ...]) -> bool:
    """Whether a basic key takes the whole of an array of this shape."""
    return len(basic) == len(shape) and all(
        each in (_ALL, slice(0, size, 1)) for each, size in zip(basic, shape, strict=True)
    )


def index_axis(x: Shaped, item: Index, axis: int) -> Result:
    """`x` with one axis indexed."""
    return getitem(x, (*[_ALL] * axes_of(axis, x.ndim)[0], item))


def take(x: Operand, indices: Operand, /, axis: int | None = None) -> Result:
    """The elements at `indices` along `axis`, or in the flattened array."""
    x = array_of(x)
    if dtype_of(indices := array_of(indices)) == "bool" or 0 in indices.shape:
        indices = cast(indices, "int32")
    return getitem(ravel(x), indices) if axis is None else index_axis(x, indices, axis)


def take_along_axis(x: Operand, indices: Operand, /, axis: int | None = -1) -> Result:
    """From each lane along `axis`, the elements at the same lane of `indices`."""
    x, indices = array_of(x), array_of(indices)
    if axis is None:
        x, axis = ravel(x), 0
    if indices.ndim != x.ndim:
        raise BridgeValueError(
            f"The indices have {indices.ndim} dimensions and the array has {x.ndim}. Give them "
            "the same number, or use take."
        )
    key = [along(positions(size, x), at, x.ndim) for at, size in enumerate(x.shape)]
    key[axis] = indices
    return getitem(x, tuple(key))


def diagonal(a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Result:
    """As `np.diagonal`. It is a strided slice of the two axes, merged into one."""
    x = moveaxis(a, (axis1, axis2), (-2, -1))
    *batch, rows, columns = x.shape
    start = offset if offset >= 0 else -offset * columns
    count = max(0, min(rows, columns - offset) if offset >= 0 else min(rows + offset, columns))
    steps = slice(start, start + count * (columns + 1), columns + 1)
    return getitem(reshape(x, (*batch, rows * columns)), (..., steps))


def diagonal_matrix(x: Shaped, offset: int = 0) -> Result:
    """Square matrices with the last axis of `x` on a diagonal."""
    *batch, count = x.shape
    size = count + abs(offset)
    start = offset if offset >= 0 else -offset * size
    steps = slice(start, start + (count - 1) * (size + 1) + 1, size + 1) if count else slice(0, 0)
    return reshape(embed(x, (..., steps), (*batch, size * size)), (*batch, size, size))


class At:
    """`x.at[key].set(values)` and `x.at[key].add(values)` return an updated `x`."""

    def __init__(self, x: Tensor, key: Index = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Index) -> "At":
        return At(self._x, key)

    def add(self, values: Operand) -> Result:
        """Add `values` at the key. An element that is named twice gets both."""
        return self._x + self._scattered(self._converted(values), last_only=False)

    def set(self, values: Operand) -> Result:
        """Replace the elements at the key. An element that is named twice gets the last value."""
        written = self._scattered(constant(1, self._x, "float32"), last_only=False)
        return where(written, self._scattered(self._converted(values), last_only=True), self._x)

    def _converted(self, values: Operand) -> Shaped:
        """The values in the array's library and dtype."""
        values = as_operand_of(array_of(values), self._x, "at")
        if type(values) in SCALARS:
            values = constant(values, self._x, dtype_of(self._x))
        return cast(values, dtype_of(self._x))

    def _scattered(self, values: Shaped, *, last_only: bool) -> Shaped:
        """Zeros of the array's shape, with the values added at the key.

        With `last_only`, an element that the key names twice gets only its last value.
        """
        x, size = self._x, math.prod(self._x.shape)
        basic, flips, arrays, _ = read_key(self._key, x)
        if not arrays:
            values = stretched(values, np.broadcast_to(0, x.shape)[basic].shape)
            return embed(flip(values, flips) if flips else values, basic, x.shape)
        targets = getitem(reshape(positions(size, x), x.shape), self._key)
        values, targets = ravel(stretched(values, targets.shape)), ravel(targets)
        if last_only and targets.shape[0] > 1:
            xp = x._adapter.xp
            last = last_of_each(targets, xp)
            values, targets = gather(values, (last,)), xp.take(targets, last)
        return reshape(scatter_add(values, (targets,), (size,)), x.shape)


def last_of_each(numbers: Array, xp: Namespace) -> Array:
    """The index of the last occurrence of each distinct number, in a non-empty raw vector."""
    order = xp.argsort(numbers, stable=True)
    ordered = xp.take(numbers, order)
    return xp.concat([order[:-1][xp.not_equal(ordered[1:], ordered[:-1])], order[-1:]])


def stretched(values: Shaped, shape: tuple[int, ...]) -> Result:
    """Broadcast as an assignment does, which also drops leading axes of length 1."""
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = reshape(values, values.shape[1:])
    return broadcast_to(values, shape)

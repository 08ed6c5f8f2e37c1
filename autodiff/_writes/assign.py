"""Item assignment, `x[key] = values`. Every other kind of write is built on the functions here."""

import math
import warnings
import weakref
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, Index, Shape
from gradbridge.autodiff._engine import operands
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.graph import Write
from gradbridge.autodiff._engine.places import Place
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._ops.arithmetic import real
from gradbridge.autodiff._ops.indexing import gather, last_of_each, select, selects_all, stretched
from gradbridge.autodiff._ops.keys import is_basic, read_key
from gradbridge.autodiff._ops.shapes import broadcast_to, flip, moveaxis, reshape
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes import permissions
from gradbridge.autodiff._writes.memory import alias_of, is_written, overlaps_itself

_ALL = slice(None)
_RANK = {"bool": 0, "integer": 1, "real": 2, "complex": 3}  # a "same_kind" cast never lowers it


def setitem(x: Tensor, key: Index, values: Operand) -> None:
    """`x[key] = values`, as NumPy reads it."""
    permissions.check_writable(x, "item assignment")
    if key is ... or (type(key) is slice and key == _ALL and x.ndim):
        replace(x, values)
    elif x._adapter is NUMPY and is_basic(key):
        target = x._data[key]
        if not _is_at(values, x, target):
            write(x, key, fitted(values, x, target.shape))
    else:
        with on_device(x):
            view, indices, values = locate(x, key, values)
            if indices:
                write(view, *_without_repeats(view, indices, fitted(values, x, None)), gathers=True)
            elif not _is_at(values, x, view._data):
                replace(view, values)


def on_device(x: Tensor) -> AbstractContextManager[object]:
    """A block in which the library's own operators run on the Tensor's device."""
    scope = x._adapter.scope(x._data)
    return NOTHING if scope is None else scope()


def _is_at(values: Operand, x: Tensor, target: Array) -> bool:
    """Whether `values` is `target` itself. Python ends `x[key] += y` with such an assignment."""
    if type(values) is not Tensor or not is_written(values) or not values._alias.tracks:
        return False
    data, adapter = values._data, x._adapter
    return (
        type(target) is type(data)
        and (data.shape, data.dtype) == (target.shape, target.dtype)
        and adapter.strides(data) == adapter.strides(target)
        and adapter.address(data) == adapter.address(target)
        and MODES.get().grad
    )


class Located(NamedTuple):
    """An assignment in one form for all keys: `view[indices] = values`."""

    view: Tensor
    indices: tuple[Array, ...]  # integer arrays of one shape for the leading axes, if any
    values: Result  # a number, or a Tensor of the selection's shape


def locate(x: Tensor, key: Index, values: Operand) -> Located:
    """Turn any key into a view of `x` and integer indices, with the values arranged to match."""
    basic, flips, arrays, place = read_key(key, x)
    open_for_writes(x)
    view = x if arrays and selects_all(basic, x.shape) else select(x, (*basic, ...))
    if not arrays:
        values = operand(values, x)
        if flips and type(values) is Tensor:
            values = flip(stretched(values, view.shape), flips)
        return Located(view, (), values)
    rest = [axis for axis in range(view.ndim) if axis not in arrays]
    if max(arrays) >= len(arrays):
        view = moveaxis(view, list(arrays), range(len(arrays)))
    indices = tuple(arrays.values())
    x._adapter.get_at(view._data, indices)  # the library checks them
    indices = x._adapter.xp.broadcast_arrays(*indices) if len(indices) > 1 else indices
    indices = tuple(map(x._adapter.copy_in_order, indices))
    if type(values := operand(values, x)) is Tensor:
        count, others = indices[0].ndim, view.shape[len(arrays) :]
        values = stretched(values, (*others[:place], *indices[0].shape, *others[place:]))
        values = moveaxis(values, range(place, place + count), range(count)) if place else values
        values = flip(values, [count + rest.index(axis) for axis in flips]) if flips else values
    return Located(view, indices, values)


def flat_indices(view: Tensor, indices: tuple[Array, ...]) -> Array:
    """One number for each element that the indices name, which shows where they repeat."""
    flat = 0
    for index, length in zip(indices, view.shape, strict=False):
        flat = flat * length + view._adapter.xp.reshape(index, (-1,)) % max(length, 1)
    return flat


def some_of(
    indices: tuple[Array, ...], values: Operand, chosen: Array, x: Tensor
) -> tuple[tuple[Array, ...], Result]:
    """The `chosen` ones of the flattened indices, and their values."""
    if type(values) is Tensor:
        shape = (math.prod(indices[0].shape), *values.shape[indices[0].ndim :])
        values = gather(reshape(values, shape), (chosen,))
    return tuple(x._adapter.xp.reshape(each, (-1,))[chosen] for each in indices), values


def _without_repeats(
    view: Tensor, indices: tuple[Array, ...], values: Operand
) -> tuple[tuple[Array, ...], Result]:
    """An element that is named twice gets the last value, and only that gets a gradient."""
    if type(values) is not Tensor:
        return indices, values
    flat = flat_indices(view, indices)
    if (flat[1:] > flat[:-1]).all():
        return indices, values
    last = last_of_each(flat, view._adapter.xp)
    return (indices, values) if last.shape == flat.shape else some_of(indices, values, last, view)


def operand(values: Operand, x: Tensor) -> Result:
    """A number, or a Tensor of `x`'s library."""
    if type(values) is not Tensor and type(values) not in SCALARS:
        values = operands.as_operand_of(
            operands.as_arrays([values], "assignment")[0], x, "assignment"
        )
    if type(values) is Tensor and values._adapter is not x._adapter:
        raise operands.mixed_libraries("assignment", x._adapter, values._adapter)
    return values


def fitted(values: Operand, x: Tensor, shape: Shape | None) -> Result:
    """The values as a number, or as a Tensor with `x`'s library, dtype and device, in `shape`."""
    if type(values := operand(values, x)) is not Tensor:
        return values
    if values._data.dtype != x._data.dtype:
        if KIND[dtype_of(values)] == "complex" != KIND[dtype_of(x)]:
            message = "Casting complex values to real discards the imaginary part"
            warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=3)
            values = real(values)
        values = cast(values, dtype_of(x))
    if (device := x._adapter.device_of(x._data)) != x._adapter.device_of(values._data):
        values = values.to_device(device)
    return values if shape is None or values._data.shape == shape else stretched(values, shape)


def write(
    x: Tensor, key: Index, values: Operand, *, gathers: bool = False, adds: bool = False
) -> None:
    """Write `fitted` values into `x`'s memory, and record a `Write`.

    Args:
        key: A key that `x`'s library takes as it is.
        gathers: The key is a tuple of integer arrays.
        adds: Add the values to what is there.
    """
    if not is_written(x):
        open_for_writes(x)
    alias, adapter = x._alias, x._adapter
    memory, source = alias.memory, None
    if type(values) is Tensor:
        source = values._node if MODES.get().grad else None
        overlaps = values._alias is not None and values._alias.memory is memory
        values = adapter.copy_in_order(values._data) if overlaps else values._checked()
    if memory.ghost.scope is None:
        _put(x, key, values, gathers, adds)
    else:
        with on_device(x):
            _put(x, key, values, gathers, adds)
    window, node = alias.window_of(x), memory.node
    if window is None and key is ... and not adds:
        node = source
    elif source is not None or (node is not None and not adds):
        node = Write(memory.ghost, node, source, Place(window, key, gathers), adds=adds)
        if node.scope is not None:
            node.scope = adapter.scope(x._data)
    memory.changed(node)


def _put(x: Tensor, key: Index, values: Array, gathers: bool, adds: bool) -> None:
    if not adds:
        x._data[key] = values
    elif gathers:
        x._adapter.add_at(x._data, key, values)
    else:
        x._data += values


def open_for_writes(x: Tensor) -> None:
    """Give the Tensor and its views private memory, unless an earlier write has done so."""
    if is_written(x):
        return
    permissions.refuse_overlapping_arguments(x)
    adapter = x._adapter
    if _has_no_views(x) and overlaps_itself(x._data, adapter):
        x._data, x._guards, x._alias = adapter.clone(x._checked()), (), None
    with on_device(x):
        alias_of(x).memory.move(x)


def _has_no_views(x: Tensor) -> bool:
    return x._alias is None or not x._alias.memory.is_shared(x)


def replace(x: Tensor, values: Operand) -> None:
    """`x[...] = values`. If `x` has no views, it adopts the array of `values` without a copy."""
    if not adopts_memory(x, values):
        values = fitted(values, x, x._data.shape)
        if not adopts_memory(x, values):
            write(x, ..., values)


def adopts_memory(x: Tensor, values: Operand) -> bool:
    """Give `x` the memory of `values`, if nobody could tell that from a write."""
    if type(values) is not Tensor or values._guards or (x._alias and not _has_no_views(x)):
        return False
    old, new, adapter = x._data, values._data, x._adapter
    if type(old) is not type(new) or old.shape != new.shape or old.dtype != new.dtype:
        return False
    if adapter is NUMPY:
        if old.strides != new.strides:
            return False
    elif len({(adapter.strides(each), adapter.device_of(each)) for each in (old, new)}) > 1:
        return False
    if x._argument is not None:
        permissions.refuse_overlapping_arguments(x)
    if x._is_leaf:
        x._data, x._guards, x._source, x._alias = new, (), None, None
        return True
    node = values._node if MODES.get().grad else None
    if x._alias is not None:  # a view that has outlived its base
        x._created_at = x._alias.memory.created_at
    x._data, x._known_node, x._guards, x._source, x._alias = new, node, (), values._source, None
    if values._source is not None and getattr(node, "result", None) is not None:
        node.result = weakref.ref(x)  # type: ignore[union-attr]
    return True


def store(x: Tensor, result: Operand, what: str) -> Tensor:
    """Put a result into `x` as `out=` does: it may be broadcast, and cast within its kind."""
    result = operands.array_of(result)
    if result.dtype != x._data.dtype:
        check_cast(dtype_of(result), dtype_of(x), what)
    if result.shape != x._data.shape:
        if np.broadcast_shapes(result.shape, x.shape) != x.shape:
            raise BridgeValueError(
                f"The result of {what} has shape {tuple(result.shape)}, which does not fit into an "
                f"array of shape {x.shape}. Bind a new array, as in x = x + y."
            )
        result = broadcast_to(result, x.shape)
    replace(x, result)
    return x


def is_same_kind(found: str, wanted: str) -> bool:
    return _RANK[KIND[found]] <= _RANK[KIND[wanted]]


def check_cast(found: str, wanted: str, what: str) -> None:
    if not is_same_kind(found, wanted):
        raise BridgeTypeError(
            f"The result of {what} has dtype {found}, which does not fit into an array of dtype "
            f"{wanted}. Bind a new array, as in x = x + y, or cast the array first."
        )


def set_shape(x: Tensor, shape: Shape) -> None:
    """`x.shape = shape`: `x` becomes its own view in that shape."""
    if x._is_leaf:
        raise BridgeValueError("A leaf keeps the shape of its gradient. Use its reshape().")
    if not permissions.is_writable(x):  # a read-only view may still change its shape
        permissions.check_writable(x, "assignment to shape")
    view = reshape(x, shape)
    if view is x:
        return
    if view._alias is None:
        raise BridgeValueError(
            f"The elements are not laid out so that they can take shape {shape} in place. "
            "Use reshape(), which copies them."
        )
    x._data, x._node, x._source, x._alias = view._data, view._node, view._source, view._alias
    x._alias.memory.add_view(x)
    view._alias = None

"""Stand-ins for NumPy's ways to make an array, which have no protocol that a Tensor could use."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradbridge.adapters._contract.types import Function, NativeDType, Shape, ShapeLike
from gradbridge.autodiff import xp
from gradbridge.autodiff._numpy import strides
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import numbers, subclasses
from gradbridge.autodiff._transforms.differentiable.calls import STAND_INS
from gradbridge.autodiff._transforms.differentiable.classes import iterated
from gradbridge.autodiff._transforms.differentiable.destinations import destination, running_session
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import (
    holds_tensor,
    holds_tracked,
    map_nested,
    note_cast,
    over_numpy,
    read_all,
    stacked,
    values_of,
)
from gradbridge.autodiff._writes.buffers import plain_view


def _array(
    object: object,
    dtype: NativeDType = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: object = None,
    device: str | None = None,
) -> Value:
    copy = None if copy is None or copy is np._CopyMode.IF_NEEDED else bool(copy)
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        return _without_gradient(object, np.dtype(dtype), copy, order, ndmin)
    result = stacked(object)
    if type(result) is not Tensor:  # only `like` was one
        return np.array(object, dtype, copy=copy, order=order, ndmin=ndmin)  # type: ignore[arg-type]
    if result is object and over_numpy(result):
        data = result._data  # NumPy says whether it would copy
        if np.array(data, dtype, copy=copy or None, order=order) is not data:  # type: ignore[arg-type]
            if copy is False:
                raise ValueError("Unable to avoid copy while creating an array as requested.")
            result = result.copy(order or "K") if result.ndim else result.copy()[...]
    elif result is object and copy:
        result = result.copy()
    elif order == "F":
        result = result.copy("F")
    if dtype is not None:
        result = result.astype(np.dtype(dtype), copy=False)
    return result if result.ndim >= ndmin else result[(None,) * (ndmin - result.ndim)]


def _without_gradient(
    source: Value, dtype: np.dtype, copy: bool | None, order: Value, ndmin: int
) -> Value:
    """`np.array` for a dtype that is not floating."""
    if dtype.kind == "O":  # its elements stay Tensors
        result = np.array(values_of(source), dtype)
        for index in np.ndindex(result.shape):
            found = functools.reduce(lambda x, i: x[i], index, source)
            is_element = type(found) is Tensor and not found.ndim
            result[index] = numbers.item(found) if is_element else found
        return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result
    if dtype.kind == "V" and holds_tracked(source):
        raise unsupported("A structured array", "Keep an array for each field")
    if type(source) is Tensor and source.dtype == dtype and not copy:
        return source
    return note_cast(source, np.array(values_of(source), dtype, order=order, ndmin=ndmin))


def _asarray(
    a: object, dtype: NativeDType = None, order: str | None = None, **more: Value
) -> Value:
    return _array(a, dtype, order=order, copy=more.pop("copy", None), **more)


def _checked_finite(a: object, *args: Value, **kwargs: Value) -> Value:
    np.asarray_chkfinite(values_of(a))
    return _asarray(a, *args, **kwargs)


def _require(a: object, dtype: NativeDType = None, requirements: Value = None) -> Value:
    values = np.require(old := values_of(a), dtype, [x for x in requirements or () if x[0] != "W"])
    order = "F" if values.flags.f_contiguous and not values.flags.c_contiguous else "C"
    return a if values is old else _array(a, dtype, order=order)


def _full(
    shape: ShapeLike, fill_value: object, dtype: NativeDType = None, order: str = "C"
) -> Value:
    return _array(np.broadcast_to(stacked(fill_value), values_of(shape)), dtype, order=order)


def _full_like(a: Value, fill_value: Value, *args: Value, **kwargs: Value) -> Value:
    if type(a) is Tensor and not over_numpy(a):
        return np.full_like(a, fill_value, *args, **kwargs)
    result = np.full_like(values_of(a), values_of(fill_value), *args, **kwargs)
    if type(target := destination(result, fill_value)) is Tensor:
        target[...] = stacked(fill_value)
    return target


def _arange(*args: Value, dtype: NativeDType = None, **named: Value) -> Value:
    """`np.arange`, with a gradient for the start and the step. The stop only sets the length."""
    values = np.arange(*values_of(args), dtype=dtype, **values_of(named))
    names = ["stop"] if len(args) == 1 and "stop" not in named else ["start", "stop", "step"]
    given = dict(zip(names, args, strict=False)) | named
    start, step = given.get("start", 0), given.get("step", 1)
    if values.dtype.kind not in "fc" or not holds_tracked((start, step)):
        return values
    return xp.astype(start + step * np.arange(len(values)), values.dtype)


def _enumerated(arr: object) -> Iterator[tuple[Shape, Value]]:
    array = _asarray(arr)
    return ((index, array[index]) for index in np.ndindex(array.shape))


def _iterator(op: Value, *args: Value, **kwargs: Value) -> np.nditer:
    """`np.nditer` gives views of its operands' memory, so each Tensor is passed as a buffer."""

    def operand(x: object) -> Value:
        return plain_view(_asarray(x)[...], running_session().buffers) if type(x) is Tensor else x

    return np.nditer(map_nested(operand, op), *args, **kwargs)


def _broadcast(*args: Value) -> np.broadcast:
    buffers = running_session().buffers
    return np.broadcast(
        *(plain_view(_asarray(x)[...], buffers) if holds_tensor(x) else x for x in args)
    )


def grid(key: Value, *, sparse: bool) -> Value:
    """`np.mgrid[key]`, or `np.ogrid[key]` if it is sparse."""
    if type(key) is slice:
        start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
        if isinstance(step, complex):
            return np.linspace(start, key.stop, int(abs(step)))
        return _arange(start, key.stop, step)
    axes = [_asarray(grid(each, sparse=sparse), float) for each in key]
    grids = np.meshgrid(*axes, indexing="ij", sparse=sparse)
    return grids if sparse else np.stack(grids)


def cast(kind: type[np.generic], value: object) -> Value:
    result = _array(value, kind)
    return result if result.ndim else result[()]


CONSTRUCTORS: dict[Function, Function] = {
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.asarray_chkfinite: _checked_finite,
    np.ascontiguousarray: lambda a, dtype=None: _asarray(a, dtype, "C", ndmin=1),
    np.asfortranarray: lambda a, dtype=None: _asarray(a, dtype, "F", ndmin=1),
    np.require: _require,
    np.full: _full,
    np.full_like: _full_like,
    np.arange: _arange,
    np.ndenumerate: _enumerated,
    np.nditer: _iterator,
    np.broadcast: _broadcast,
    as_strided: lambda x, *args, **kwargs: strides.as_strided(_asarray(x), *args, **kwargs),
}


def _fromiter(iter: object, dtype: NativeDType, count: int = -1) -> Value:
    items = list(itertools.islice(iterated(iter), count if count >= 0 else None))
    if (kind := np.dtype(dtype).kind) in "fc":
        items = subclasses.as_numbers(items, kind)
    values = np.fromiter(values_of(items), dtype, count)
    return _array(read_all(items), dtype) if holds_tracked(read_all(items)) else values


STAND_INS[np.fromiter] = _fromiter

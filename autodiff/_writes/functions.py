"""NumPy's functions and methods that write to an array, such as `copyto`, `out=` and `add.at`.

Each takes NumPy's own arguments, and comes down to assignments.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, Function, Index
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops import products, shapes
from gradbridge.autodiff._ops.arrays import constant, is_array, is_complex, on_host
from gradbridge.autodiff._ops.indexing import getitem, take
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes import assign, flat
from gradbridge.autodiff._writes.permissions import check_writable, is_writable

WRITERS: dict[Function, Function] = {}  # by NumPy's function, which changes its first argument


def _writer(function: Function) -> Function:
    """Register a function as our version of NumPy's of the same name."""
    WRITERS[getattr(np, function.__name__)] = function
    return function


@_writer
def copyto(
    dst: Tensor,
    src: Tensor | Array,
    casting: "np._CastingKind" = "same_kind",
    where: Operand = True,
) -> None:
    if type(src) in SCALARS:
        np.copyto(np.empty((), dtype_of(dst)), src, casting)  # NumPy has rules for Python's numbers
    elif not np.can_cast(found := dtype_of(src := array_of(src)), dtype_of(dst), casting):
        raise BridgeTypeError(
            f"copyto cannot cast {found} to {dtype_of(dst)} under casting={casting!r}. "
            'Pass casting="unsafe", or cast the source first.'
        )
    if where is True:
        dst[...] = src
    else:
        mask = _mask(where, dst)
        dst[mask] = _masked(src, mask)


@_writer
def fill_diagonal(a: Tensor, val: Operand, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise BridgeValueError(
            f"An array of shape {a.shape} has no main diagonal. Pass a matrix, or an array whose "
            "axes all have one length."
        )
    step = 1 + sum(a.shape[-1] ** power for power in range(1, a.ndim))
    end = a.size if wrap or a.ndim > 2 else min(a.size, a.shape[1] ** 2)
    flat.put(a, np.arange(0, end, step), val, "fill_diagonal")


@_writer
def put(
    a: Tensor, ind: Operand, v: Operand, mode: Literal["raise", "wrap", "clip"] = "raise"
) -> None:
    positions = on_host(ind).astype(np.intp)
    if mode != "raise":
        positions = np.ravel_multi_index((positions,), (a.size,), mode)
    flat.put(a, np.asarray(positions), v, "put")


@_writer
def put_along_axis(arr: Tensor, indices: Operand, values: Operand, axis: int | None) -> None:
    if axis is None:
        flat.put(arr, on_host(indices), values, "put_along_axis")
        return
    key: list[Any] = list(np.ix_(*map(range, arr.shape)))
    key[axis] = indices = array_of(indices)
    if indices.ndim != arr.ndim:
        raise BridgeValueError(
            f"The indices have {indices.ndim} dimensions and the array has {arr.ndim}. Give them "
            "the same number."
        )
    arr[tuple(key)] = values


@_writer
def place(arr: Tensor, mask: Operand, vals: Operand) -> None:
    flat.put(arr, _positions(mask, arr), vals, "place")


@_writer
def putmask(a: Tensor, /, mask: Operand, values: Operand) -> None:
    positions, values = _positions(mask, a), array_of(values)
    if count := int(np.prod(values.shape)):
        flat.put(a, positions, take(values, positions % count), "putmask")


def fill(x: Tensor, value: Operand) -> None:
    """Set every element to one number."""
    check_writable(x, "fill")
    x[...] = value if type(value) in SCALARS else shapes.reshape(value, ())


def conjugate(x: Tensor) -> Tensor:
    """The method `conj`. As in NumPy, a real array is returned itself, and so shares its writes."""
    is_own = type(x) is Tensor and x._adapter is NUMPY and is_writable(x) and not is_complex(x)
    return x if is_own else products.conjugate(x)


def sort(x: Tensor, *args: Any, **kwargs: Any) -> None:
    """Sort in place. The arguments are those of `np.sort`."""
    check_writable(x, "sort")
    x[...] = np.sort(x, *args, **kwargs)


def partition(x: Tensor, *args: Any, **kwargs: Any) -> None:
    """Partition in place. The arguments are those of `np.partition`."""
    check_writable(x, "partition")
    x[...] = np.partition(x, *args, **kwargs)


def _positions(mask: Operand, x: Tensor) -> np.ndarray:
    """The row-major positions in `x` at which a mask of any shape is true."""
    if (mask := on_host(mask)).size != x.size:
        raise BridgeValueError(
            f"The mask has {mask.size} elements and the array has {x.size}. Give it one for each."
        )
    return np.flatnonzero(mask)


def _mask(where: Operand, x: Tensor) -> Result:
    """A `where=` argument, checked and broadcast to the shape of `x`."""
    if dtype_of(where := array_of(where)) != "bool":
        raise BridgeTypeError(f"where= has dtype {dtype_of(where)}. Pass booleans.")
    return shapes.broadcast_to(where, x.shape)


def _masked(operand: Operand, mask: Tensor | Array) -> Result:
    if type(operand) in SCALARS:
        return operand
    return getitem(shapes.broadcast_to(operand, mask.shape), mask)


def ufunc_into(
    call: Function, name: str, args: Sequence[Operand], kwargs: dict[str, Any], *, elementwise: bool
) -> Any:
    """A ufunc, or one of its methods, with Tensors for `out=`."""
    outs = kwargs.pop("out")
    outs = outs if type(outs) is tuple else (outs,)
    for out in outs:
        if out is not None:
            check_writable(out, f"{name} with out=")
    unsafe = not elementwise or kwargs.get("casting") == "unsafe"
    kwargs.pop("casting", None)
    mask = None
    if elementwise and (where := kwargs.pop("where", True)) is not True:
        # Only these are computed: a slope elsewhere, such as that of a division by 0, may be NaN.
        mask = _mask(where, next(out for out in outs if out is not None))
        args = [_masked(each, mask) for each in args]
    results = call(*args, **kwargs)
    results = results if type(results) is tuple else (results,)
    for out, result in zip(outs, results, strict=True):
        if out is None:
            continue
        if not unsafe:
            assign.check_cast(dtype_of(array_of(result)), dtype_of(out), name)
        if mask is not None:
            out[mask] = result
        elif elementwise:
            assign.store(out, assign.fitted(result, out, None), name)
        else:
            function_into(out, result, name)
    filled = [result if out is None else out for out, result in zip(outs, results, strict=True)]
    return filled[0] if len(filled) == 1 else tuple(filled)


def function_into(out: Tensor, result: Operand, name: str) -> Tensor:
    """Any other function with a Tensor for `out=`, which must have the result's shape."""
    check_writable(out, f"{name} with out=")
    result = array_of(result)
    if tuple(result.shape) != out.shape:
        raise BridgeValueError(
            f"The result of {name} has shape {tuple(result.shape)}, but out= has shape "
            f"{out.shape}. Pass an array of the result's shape."
        )
    assign.replace(out, result)
    return out


def ufunc_at(ufunc: Function, name: str, x: Tensor, key: Index, *others: Operand) -> None:
    """`ufunc.at`: an element that is named several times is updated as often, in order."""
    check_writable(x, f"{name}.at")
    with assign.on_device(x):
        _update_at(ufunc, name, x, key, others)


def _update_at(
    ufunc: Function, name: str, x: Tensor, key: Index, others: Sequence[Operand]
) -> None:
    view, indices, values = assign.locate(x, key, others[0] if others else 0)
    if not indices:
        assign.replace(view, ufunc(view, *[values][: len(others)]))
        return
    if name in ("add", "subtract") and _promotes_to(values, x):
        if type(values) is not Tensor:
            values = constant(values, x, dtype_of(x))
        values = assign.fitted(values, x, None)
        assign.write(view, indices, values if name == "add" else -values, gathers=True, adds=True)
        return
    for chosen in _rounds(on_host(assign.flat_indices(view, indices))):
        some, operand = assign.some_of(indices, values, constant(chosen, x), x)
        view[some] = ufunc(view[some], *[operand][: len(others)])


def _promotes_to(values: Operand, x: Tensor) -> bool:
    """Whether casting the values to `x`'s dtype before adding them changes only the rounding."""
    found = dtype_of(values if is_array(values) else np.asarray(values))
    return dtype_of(x) != "bool" and assign.is_same_kind(found, dtype_of(x))


def _rounds(places: np.ndarray) -> list[np.ndarray]:
    """Split indices that may repeat into rounds, in none of which an index repeats.

    Round k has the position of the k-th occurrence of each index.
    """
    order = np.argsort(places, stable=True)
    mentions = np.arange(places.size) - np.searchsorted(places[order], places[order])
    return np.split(order[np.argsort(mentions, stable=True)], np.cumsum(np.bincount(mentions))[:-1])

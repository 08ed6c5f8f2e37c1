"""Arguments of an op that are not Tensors: constants that join them, and static values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays import unknown
from gradbridge.adapters._arrays.dtypes import NARROWER
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeError, BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._methods import ArrayMethods
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor, borrow, refuse_recording
from gradbridge.autodiff._types import Operand

_PLAIN = SCALARS | {str}


def mixed_libraries(op: str, one: Adapter, other: Adapter) -> BridgeError:
    return BridgeTypeError(
        f"{op} was given arrays of both {one.name} and {other.name}. Move one across first, with "
        "gb.AutodiffBridge if it needs a gradient, or else with gb.convert."
    )


def holds_tensor(x: object) -> bool:
    return type(x) is Tensor or (isinstance(x, list | tuple) and any(map(holds_tensor, x)))


def array_of(x: Operand) -> Result:
    """An array or a Tensor as it is. A list or a number becomes one: a Tensor if it holds any."""
    if type(x) is Tensor or adapter_of(x) is not None:
        return x
    if isinstance(x, ArrayMethods):  # the `flat` of a Tensor
        return x.flatten()
    if type(x) not in SCALARS:
        unknown.refuse_recording(x)
    return Tensor._stack(x) if holds_tensor(x) else np.asarray(x)


def as_arrays(args: Sequence[object], op: str) -> list[Result]:
    """The operands, with lists made into arrays, and subclasses of numbers into numbers."""

    def as_array(arg: Tensor | Array) -> Result:
        if type(arg) is Tensor or type(arg) in SCALARS or adapter_of(arg) is not None:
            return arg
        if isinstance(arg, list | tuple | range | ArrayMethods):
            return array_of(arg)
        unknown.refuse_recording(arg)
        if hasattr(type(arg), "__array__"):  # such as a pandas Series
            return np.asarray(arg)
        for number in (int, float, complex):
            if isinstance(arg, number):
                return number(arg)  # type: ignore[arg-type]
        raise BridgeTypeError(
            f"{op} takes arrays and numbers, but was given a {type(arg).__name__}. Make it an "
            "array, or give the code that uses it a derivative with gb.primitive."
        )

    return [as_array(arg) for arg in args]


def as_operand_of(arg: Operand | None, lead: Tensor, op: str) -> Result:
    """An operand as a Tensor of `lead`'s library. NumPy arrays serve as constants anywhere."""
    if type(arg) is Tensor or type(arg) in SCALARS:
        return arg
    if type(arg) is np.matrix:
        raise BridgeTypeError(
            f"{op} was given an np.matrix, whose operators mean something else than a Tensor's. "
            "Pass np.asarray of it, and write @ for the matrix product."
        )
    adapter, owner = lead._adapter, owner_of(arg)
    if owner is adapter:
        refuse_recording(arg, owner)
        return borrow(arg, adapter)
    if owner is not NUMPY:
        raise mixed_libraries(op, adapter, owner)
    if isinstance(arg, np.generic):
        return arg.item()
    found = owner.dtype_of(arg)
    dtype = None if adapter.holds(found) else NARROWER.get(found)  # as JAX itself would narrow
    device = adapter.device_of(lead._data)
    return Tensor(Move(arg, adapter, device, dtype, unshared="a constant operand").array, adapter)


def unwrap(static: object, op: str) -> Any:
    """Static arguments with raw arrays in place of Tensors. None of them gets a gradient."""
    if type(static) is dict and _PLAIN.issuperset(map(type, static.values())):
        return static

    def raw(value: object) -> Any:
        if type(value) is Tensor:
            return value._leaving(f"a static argument of {op}")
        if owner := adapter_of(value):
            refuse_recording(value, owner)
        return value

    return _map(raw, static)


def snapshot(static: object) -> Any:
    """A static value as it is now, safe from later edits to its arrays, lists and dicts."""

    def copied(value: object) -> Any:
        owner = adapter_of(value)
        return value if owner is None or owner.constant(value) else owner.clone(value)

    return _map(copied, static)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Lighter than a tree map. A tuple in which nothing changes is returned itself."""
    kind = type(value)
    if kind in _PLAIN or kind is slice:
        return value
    if kind is dict:
        return {key: _map(function, each) for key, each in value.items()}
    if kind is list:
        return [_map(function, each) for each in value]
    if not isinstance(value, tuple):
        return function(value)
    if _PLAIN.issuperset(map(type, value)):  # a shape, or some axes
        return value
    items = [_map(function, each) for each in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(value, "_make", tuple)(items)

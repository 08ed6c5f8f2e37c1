"""Reading and assigning items and attributes."""

import contextlib
import functools
import operator
from types import ModuleType

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _scipy
from gradbridge.autodiff._numpy import index_tricks
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import array_methods, keys, reach
from gradbridge.autodiff._transforms.differentiable.buffers import Value, read
from gradbridge.autodiff._transforms.differentiable.builtin_calls import type_of
from gradbridge.autodiff._transforms.differentiable.calls import callee
from gradbridge.autodiff._transforms.differentiable.classes import special_method
from gradbridge.autodiff._transforms.differentiable.constructors import grid
from gradbridge.autodiff._transforms.differentiable.operators import in_place
from gradbridge.autodiff._transforms.differentiable.values import (
    PYTHON_NUMBERS,
    destination,
    holds_tensor,
    is_scalar,
    is_tracked,
    over_numpy,
    plain,
    read_all,
    stacked,
    values_of,
)

BUILT_IN = frozenset({list, tuple, dict, str, range})
_ONLY_OF_ARRAYS = frozenset(dir(np.ndarray)) - {*dir(float), *dir(complex), "data"}
_OF_TENSORS = frozenset(dir(Tensor))
_INDEX_TRICKS: dict[int, Function] = {
    id(np.r_): index_tricks.r_,
    id(np.c_): index_tricks.c_,
    id(np.mgrid): functools.partial(grid, sparse=False),
    id(np.ogrid): functools.partial(grid, sparse=True),
}
_LAYOUT = frozenset({"shape", "ndim", "size", "dtype", "flags", "strides", "nbytes", "base"})


def attribute(owner: Value, name: str) -> Value:
    kind = type(owner)
    if kind is ModuleType or kind in BUILT_IN:
        return getattr(owner, name)
    if kind is np.ndarray:
        bound_later = name in _LAYOUT or callable(getattr(kind, name, None))
        if bound_later or (tensor := read(owner)) is owner:
            return getattr(owner, name)
        return array_methods.missing(tensor, name) if name == "data" else attribute(tensor, name)
    if kind is Tensor:
        if name in _ONLY_OF_ARRAYS and id(owner) in PYTHON_NUMBERS:
            return getattr(plain(owner), name)  # raises
        if name in ("flags", "strides"):
            return getattr(owner._data, name)
        if name not in _OF_TENSORS and over_numpy(owner):
            return array_methods.missing(owner, name)
        return type_of(owner) if name == "__class__" else getattr(owner, name)
    found = special_method(owner, name)
    if special_method(owner, "__getattribute__") is object.__getattribute__:
        if _is_property(found) and reach.is_users(found.fget):
            return _or_missing(callee(found.fget), owner, name)
        if type(found) is functools.cached_property and name not in vars(owner):
            return owner.__dict__.setdefault(name, callee(found.func)(owner))
    return getattr(owner, name)


def _is_property(value: Value) -> bool:
    return type(value) is property  # a subclass may do more than call its functions


def _or_missing(getter: Value, owner: Value, name: str) -> Value:
    try:
        return getter(owner)
    except AttributeError:
        if special_method(owner, "__getattr__") is None:
            raise
    return owner.__getattr__(name)


def get_attribute(owner: Value, name: str, *default: Value) -> Value:
    with contextlib.suppress(*[AttributeError] * len(default)):
        return attribute(owner, name)
    return default[0]


def set_attribute(owner: Value, name: str, value: Value) -> None:
    if isinstance(owner, np.ndarray | Tensor):
        if name in ("flat", "real", "imag"):
            value = stacked(read_all(value))
            owner = destination(owner, value)
        return setattr(owner, name, value)
    found = special_method(owner, name)
    if reach.is_users(assign := special_method(owner, "__setattr__")):
        return callee(assign)(owner, name, value)
    if assign is object.__setattr__ and _is_property(found) and reach.is_users(found.fset):
        return callee(found.fset)(owner, value)
    return setattr(owner, name, value)


def indexed(container: Value) -> Value:
    """What to index in order to read. A Python number raises, as in the plain call."""
    kind = type(container)
    if kind is Tensor:
        return plain(container) if id(container) in PYTHON_NUMBERS else container
    if kind in BUILT_IN:
        return container
    if kind is np.ndarray:
        return read(container)
    return _Target(container)


def get_item(container: Value, key: Value) -> Value:
    if type(container) is np.flatiter:
        return read(container.base).flat[key]
    if isinstance(container, type | np.ndarray | Tensor) or type(container) in BUILT_IN:
        return read(container)[key]
    if reach.is_users(method := special_method(container, "__getitem__")):
        return callee(method)(container, key)
    if trick := _INDEX_TRICKS.get(id(container)):
        parts = key if type(key := read_all(key)) is tuple else (key,)
        if holds_tensor([[x.start, x.stop, x.step] if type(x) is slice else x for x in parts]):
            return trick(key)
    elif isinstance(container, dict):
        keys.check_key(container, key)
    return container[key]


def set_item(container: Value, key: Value, value: Value) -> None:
    if is_scalar(container):
        plain(container)[key] = value  # raises the plain call's error, which a handler may expect
    if type(value) in (Tensor, float) and type(target := read(container)) is Tensor:
        target[key] = value
        return
    flat = type(container) is np.flatiter
    array = container.base if flat else container
    if isinstance(array, np.ndarray | Tensor) and array.dtype != object:
        value = stacked(read_all(value))
        target = destination(array, value)
        if type(target) is not Tensor:
            if target.dtype.kind == "V" and is_tracked(value):
                raise BridgeTypeError(
                    "A structured array cannot hold tracked values. Keep an array for each field."
                )
            key, value = values_of(key), plain(value)
        (target.flat if flat else target)[key] = value
    elif reach.is_users(method := special_method(container, "__setitem__")):
        callee(method)(container, key, value)
    elif type(container) is not dict and _scipy.belongs(container):
        _scipy.replacement(operator.setitem)(container, key, read_all(value))
    else:
        if isinstance(container, dict):
            keys.check_key(container, key)
        container[key] = read(value) if type(key) is slice else value


class _Target:
    """Takes one item or attribute access in an object's place."""

    __slots__ = ("_operation", "_owner")

    def __init__(self, owner: Value, operation: str = "") -> None:
        _OWNER.__set__(self, owner)
        _OPERATION.__set__(self, operation)

    def __getitem__(self, key: Value) -> Value:
        value, operation = get_item(_OWNER.__get__(self), key), _OPERATION.__get__(self)
        return _Update(value, operation) if operation else value

    def __getattribute__(self, name: str) -> Value:
        return _Update(attribute(_OWNER.__get__(self), name), _OPERATION.__get__(self))

    def __setitem__(self, key: Value, value: Value) -> None:
        set_item(_OWNER.__get__(self), key, value)

    def __setattr__(self, name: str, value: Value) -> None:
        set_attribute(_OWNER.__get__(self), name, value)

    def __delitem__(self, key: Value) -> None:
        del _OWNER.__get__(self)[key]


_OWNER, _OPERATION = vars(_Target)["_owner"], vars(_Target)["_operation"]
assigned = updated = _Target


class _Update:
    """The old value of an augmented assignment's target. The rewrite spells each of them `+=`."""

    __slots__ = ("_old", "_operation")

    def __init__(self, old: Value, operation: str) -> None:
        self._old, self._operation = old, operation

    def __iadd__(self, value: Value) -> Value:
        return in_place(self._operation, self._old, value)

"""Reading, assigning and deleting items."""

import functools
import operator
from collections import deque

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _scipy
from gradbridge.autodiff._numpy import index_tricks
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import keys, stores, subclasses
from gradbridge.autodiff._transforms.differentiable.calls import STAND_INS
from gradbridge.autodiff._transforms.differentiable.classes import invoke, iterated, lookup
from gradbridge.autodiff._transforms.differentiable.constructors import grid
from gradbridge.autodiff._transforms.differentiable.destinations import after_refresh, destination
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import (
    element,
    holds_tensor,
    holds_tracked,
    is_scalar,
    note_cast,
    plain,
    read_all,
    values_of,
)
from gradbridge.autodiff._writes.buffers import read

SEQUENCES = frozenset({list, tuple, str, range, deque})
_INDEX_TRICKS: dict[int, Function] = {
    id(np.r_): index_tricks.r_,
    id(np.c_): index_tricks.c_,
    id(np.mgrid): functools.partial(grid, sparse=False),
    id(np.ogrid): functools.partial(grid, sparse=True),
}


def get_item(container: Value, key: Value) -> Value:
    """`container[key]`."""
    kind, key = type(container), after_refresh(key)
    if kind is dict:
        keys.check_key(container, key)
    if kind is dict or kind in SEQUENCES:
        return container[key]
    if kind is Tensor or kind is np.ndarray:
        return element(now, key) if type(now := read(container)) is Tensor else container[key]
    if kind is np.flatiter:
        return read(subclasses.base_view(container.base)).flat[key]
    if trick := _INDEX_TRICKS.get(id(container)):
        key = read_all(subclasses.as_array(key))
        parts = key if type(key) is tuple else (key,)
        bounds = [[x.start, x.stop, x.step] if type(x) is slice else x for x in parts]
        return trick(key) if holds_tensor(bounds) else container[key]
    if lookup(kind, "__getitem__") is None:
        return container[key]  # a generic class, or else an error
    if _scipy.belongs(container):
        return subclasses.with_matrix_class(_scipy.replacement(operator.getitem)(container, key))
    return invoke(container, "__getitem__", key)


def set_item(container: Value, key: object, value: object) -> None:
    """`container[key] = value`."""
    kind, key = type(container), after_refresh(key)
    if kind is Tensor or kind is np.ndarray or kind is np.flatiter:
        set_elements(container, key, value)
    elif kind is list or kind is dict:
        store(container.__setitem__, container, key, value)
    elif lookup(kind, "__setitem__") is None:
        container[key] = value  # raises
    elif _scipy.belongs(container):
        _scipy.replacement(operator.setitem)(container, key, subclasses.as_tensors(value))
    else:
        invoke(container, "__setitem__", key, value)


def store(assign: Function, container: object, key: object, value: object) -> None:
    """`assign(key, value)`, which is the `__setitem__` of a dict, a list or a deque."""
    if isinstance(container, dict):
        keys.check_key(container, key, storing=True)
    elif type(key) is slice:
        value = list(iterated(value))
    assign(key, value)
    if stores.may_hold_arrays(value):
        stores.note_item(container, key)


def set_elements(array: Value, key: object, value: Value) -> None:
    """`array[key] = value`, for a Tensor, a plain array, or the `flat` of one."""
    if is_scalar(array):
        plain(array)[key] = value  # raises the plain call's error, which a handler may expect
    if type(value) in (Tensor, float) and type(target := read(array)) is Tensor:
        target[key] = value
        return
    flat = type(array) is np.flatiter
    target = subclasses.base_view(array.base) if flat else array
    if type(target) is not Tensor and target.dtype.kind == "O":
        array[key] = _as_objects(target, key, value) if not flat else value
        stores.note_attributes(target)
        return
    value = subclasses.as_elements(value, target)
    if type(target := destination(target, value)) is not Tensor:
        if target.dtype.kind == "V" and holds_tracked(value):
            raise BridgeTypeError(
                "A structured array cannot hold tracked values. Keep an array for each field."
            )
        key, value = values_of(key), note_cast(value, plain(value))
    (target.flat if flat else target)[key] = value


def _as_objects(target: np.ndarray, key: object, value: object) -> Value:
    """What to assign to an array of objects. A Tensor is split, unless it goes in one element."""
    indices = key if type(key) is tuple else (key,)
    is_one = len(indices) == target.ndim and all(isinstance(x, int | np.integer) for x in indices)
    if is_one or type(tensor := read(value)) is not Tensor:
        return value
    elements = np.empty(tensor.shape, object)
    for index in np.ndindex(tensor.shape):
        elements[index] = tensor[index]
    return elements


def delete_item(container: Value, key: object) -> None:
    """`del container[key]`."""
    if type(container) is Tensor or lookup(type(container), "__delitem__") is None:
        del container[key]
    else:
        invoke(container, "__delitem__", key)


STAND_INS.update(
    {operator.getitem: get_item, operator.setitem: set_item, operator.delitem: delete_item}
)

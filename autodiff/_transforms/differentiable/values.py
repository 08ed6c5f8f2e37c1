"""What a Tensor stands for: the array, NumPy scalar or Python number of the plain call."""

import weakref
from collections.abc import Callable

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.buffers import Value, make_buffer, read

PYTHON_NUMBERS: dict[
    int, weakref.ref[Tensor]
] = {}  # by id, the Tensors that stand for Python's numbers
_HOLDERS = frozenset({Tensor, np.ndarray, list, tuple, dict})


def as_number(scalar: Tensor) -> Tensor:
    """Note that the plain call has a float or a complex here, and no scalar of NumPy's."""
    key = id(scalar)
    PYTHON_NUMBERS[key] = weakref.ref(scalar, lambda _: PYTHON_NUMBERS.pop(key, None))
    return scalar


def is_number(value: Value) -> bool:
    return type(value) in (float, int, bool, complex) or id(value) in PYTHON_NUMBERS


def is_scalar(value: Value) -> bool:
    return type(value) is Tensor and isinstance(value._data, np.generic)


def over_numpy(value: Value) -> bool:
    return type(value) is Tensor and value._adapter is NUMPY


def each_item(function: Callable[[Value], Value], value: Value) -> Value:
    """Map over the arrays in lists, tuples and dicts. Where none changes, nothing is rebuilt."""
    kind = type(value)
    if kind is dict:
        items = each_item(function, old := list(value.values()))
        return value if items is old else dict(zip(value, items, strict=True))
    if not (kind is list or kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make"))):
        return function(value)
    if _HOLDERS.isdisjoint(map(type, value)):
        return value
    items = [each_item(function, each) for each in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(kind, "_make", kind)(items)


def read_all(value: Value) -> Value:
    return each_item(read, value)


def holds(test: Callable[[Tensor], bool], value: Value) -> bool:
    """Whether a Tensor in lists, tuples, dicts and arrays of objects passes the test."""
    if type(value) is Tensor:
        return test(value)
    if type(value) is dict:
        value = list(value.values())
    elif type(value) is np.ndarray and value.dtype.kind == "O":
        value = value.ravel().tolist()
    elif not isinstance(value, list | tuple):
        return False
    return not _HOLDERS.isdisjoint(map(type, value)) and any(holds(test, each) for each in value)


def holds_tensor(value: Value) -> bool:
    return holds(lambda _: True, value)


def is_tracked(value: Value) -> bool:
    return holds(lambda each: each._node is not None, value) and MODES.get().grad


def plain(value: Value) -> Value:
    """What the plain call would have here, to look at or to print. It has no gradient."""
    if type(value := read(value)) is not Tensor:
        return value
    data = value._checked()
    if isinstance(data, np.generic):
        return data.item() if id(value) in PYTHON_NUMBERS else data
    return value._adapter.freeze(data)


def values_of(value: Value) -> Value:
    return each_item(plain, value)


def destination(target: Value, source: Value) -> Value:
    """What to write `source` to: a Tensor, unless `target` is an array that needs no gradient."""
    target = read(target)
    if isinstance(target, np.ndarray) and target.dtype.kind in "fc" and is_tracked(source):
        return make_buffer(target)
    return target


def is_discrete(array: Value) -> bool:
    """Whether this is a plain array of integers or booleans, which rounds what it is given."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "biu"


def settled(result: Value, given: tuple[Value, ...]) -> Value:
    """Masks, indices and counts leave the tape, so that they hash and index as NumPy's own do.

    Not if one of the arguments is such a Tensor, since the result may be a view of it.
    """

    def discrete(value: Value) -> bool:
        return over_numpy(value) and value._data.dtype.kind in "biu"

    if type(result) is Tensor and not discrete(result):
        return result
    if type(result) is tuple:
        return tuple(settled(each, given) for each in result)
    if discrete(result) and not holds(discrete, given):
        return result._checked().copy("K")
    return result


def stacked(value: Value) -> Value:
    """A Tensor in place of a list, or an array of objects, that holds any."""
    if type(value) is Tensor or not holds_tensor(value):
        return value
    if isinstance(value, np.ndarray):
        return stacked(value.tolist())
    return np.stack([x if type(x) is Tensor else stacked(x) for x in value])

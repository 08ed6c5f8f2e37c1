"""What a Tensor stands for: the array, NumPy scalar or Python number of the plain call.

The helpers here also find and replace Tensors inside lists, tuples and dicts.
"""

import weakref
from collections.abc import Callable, Iterator

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._writes.buffers import CLAIMS, read
from gradbridge.autodiff._writes.calls import as_value
from gradbridge.autodiff._writes.memory import is_written

NUMBERS = frozenset({bool, int, float, complex, *np.sctypeDict.values()}) - {np.void, np.object_}
ATOMS = NUMBERS | {str, bytes, type(None), range}  # they hold no array, and run no user code

# By id, the Tensors that stand for Python's numbers.
PYTHON_NUMBERS: dict[int, weakref.ref[Tensor]] = {}
_HOLDERS = frozenset({Tensor, np.ndarray, list, tuple, dict})


def mark_as_number(scalar: Tensor) -> Tensor:
    """Note that the plain call has a float or a complex here, and no scalar of NumPy's."""
    key = id(scalar)
    PYTHON_NUMBERS[key] = weakref.ref(scalar, lambda _: PYTHON_NUMBERS.pop(key, None))
    return scalar


def is_python_number(value: object) -> bool:
    return type(value) in (float, int, bool, complex) or id(value) in PYTHON_NUMBERS


def is_scalar(value: object) -> bool:
    """Whether this is a Tensor that stands for a scalar, and not for an array without axes."""
    return type(value) is Tensor and isinstance(value._data, np.generic)


def over_numpy(value: object) -> bool:
    return type(value) is Tensor and value._adapter is NUMPY


def is_array(value: object) -> bool:
    """Whether it is a plain array, of any subclass. Unlike `isinstance`, it runs no user code."""
    return issubclass(type(value), np.ndarray)


def element(tensor: Tensor, key: object) -> Tensor:
    """`tensor[key]`. One element is a copy, as in NumPy, though other libraries give a view."""
    result = tensor[key]
    is_view = tensor._adapter is not NUMPY and not result.ndim
    return as_value(result) if is_view and all(x is not ... for x in leaves_of(key)) else result


def rebinds(value: object) -> bool:
    """Whether `+=` leaves a Tensor alone, as it does a scalar of NumPy's.

    Other libraries have no scalars. There, a tracked result without axes stands for one.
    """
    if type(value) is not Tensor or value._adapter is NUMPY:
        return is_scalar(value)
    return not value.ndim and value._node is not None and not is_written(value)


def referent(value: Value) -> Value:
    """What a `weakref.proxy` stands for. Any other value is returned itself."""
    return value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value


def type_of(value: object) -> type:
    """The class that the plain call has here."""
    if type(value) is not Tensor:
        return type(value)
    return type(value._data.item() if id(value) in PYTHON_NUMBERS else value._data)


def map_nested(function: Callable[[Value], Value], value: Value) -> Value:
    """Map over the arrays in lists, tuples and dicts. Where none changes, nothing is rebuilt."""
    kind = type(value)
    if kind is dict:
        items = map_nested(function, old := list(value.values()))
        return value if items is old else dict(zip(value, items, strict=True))
    if not (kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make"))):
        return function(value)
    if ATOMS.issuperset(map(type, value)):
        return value
    items = [map_nested(function, each) for each in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return items if kind is list else tuple.__new__(kind, items)


def leaves_of(value: Value, seen: set[int] | None = None) -> Iterator[Value]:
    """What nested lists, tuples and dicts hold, though they may lead back to themselves."""
    seen = set() if seen is None else seen
    if type(value) not in (list, tuple, dict):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for each in value.values() if type(value) is dict else value:
            yield from leaves_of(each, seen)


def read_all(value: object) -> Value:
    """The value, with a Tensor for each buffer in its lists, tuples and dicts."""
    return map_nested(read, value) if CLAIMS else value


def holds(test: Callable[[Tensor], bool], value: Value) -> bool:
    """Whether a Tensor in lists, tuples, dicts and arrays of objects passes the test."""
    if (kind := type(value)) is Tensor:
        return test(value)
    if kind is dict:
        value = value.values()
    elif kind is np.ndarray and value.dtype.kind == "O":
        value = value.ravel().tolist()
    elif not issubclass(kind, list | tuple):
        return False
    return not _HOLDERS.isdisjoint(map(type, value)) and any(holds(test, each) for each in value)


def holds_tensor(value: object) -> bool:
    return holds(lambda _: True, value)


def holds_tracked(value: object) -> bool:
    """Whether a gradient is being recorded for a Tensor in the value. Buffers do not count."""
    return holds(_has_node, value) and MODES.get().grad


def _has_node(tensor: Tensor) -> bool:
    return tensor._node is not None


def plain(value: object) -> Value:
    """What the plain call would have here, to look at or to print. It has no gradient."""
    if type(value := read(value)) is not Tensor:
        return value
    data = value._checked()
    if isinstance(data, np.generic):
        return data.item() if id(value) in PYTHON_NUMBERS else data
    return value._adapter.freeze(data)


def values_of(value: object) -> Value:
    """`plain`, for each item of nested lists, tuples and dicts."""
    return map_nested(plain, value)


def note_cast(source: object, result: object) -> Value:
    """Return the integers that `source` was cast to, and report that jump to a running solver."""
    return decided("int", (source,), {}, result) if holds_tensor(source) else result


def is_object_array(value: object) -> bool:
    return type(value) is np.ndarray and value.dtype.kind == "O"


def is_integer_array(array: Value) -> bool:
    """Whether this is a plain array of integers or booleans, which rounds what it is given."""
    return is_array(array) and array.dtype.kind in "biu"


def with_plain_integers(result: Value, given: tuple[Value, ...]) -> Value:
    """The result, with plain arrays for masks and integers, so that they hash and index as usual.

    They stay Tensors if an argument is such a Tensor, since the result may be a view of it.
    """
    if type(result) is Tensor and result._known_node is not None:
        return result
    if type(result) is tuple:
        return tuple(with_plain_integers(each, given) for each in result)
    if _is_discrete_tensor(result) and not holds(_is_discrete_tensor, given):
        return result._checked().copy("K")
    return result


def _is_discrete_tensor(value: object) -> bool:
    return type(value) is Tensor and value._adapter is NUMPY and value._data.dtype.kind in "biu"


def stacked(value: Value) -> Value:
    """A Tensor in place of a list, or an array of objects, that holds any."""
    if type(value) is Tensor or not holds_tensor(value):
        return value
    if is_array(value):
        return stacked(value.tolist())
    return np.stack([x if type(x) is Tensor else stacked(x) for x in value])

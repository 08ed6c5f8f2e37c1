"""What a Tensor stands for: the array, NumPy scalar or Python number of the plain call."""

import weakref
from collections.abc import Callable, Iterator

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, owner_of
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.packages import is_users
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Session, Value
from gradbridge.autodiff._writes.buffers import CLAIMS, Buffer, buffer_of, new_buffer, read
from gradbridge.autodiff._writes.calls import as_value
from gradbridge.autodiff._writes.memory import is_written

NUMBERS = frozenset({bool, int, float, complex, *np.sctypeDict.values()}) - {np.void, np.object_}
ATOMS = NUMBERS | {str, bytes, type(None), range}  # none has a part, or code of its own

# By id, the Tensors that stand for Python's numbers.
PYTHON_NUMBERS: dict[int, weakref.ref[Tensor]] = {}
ELSEWHERE: weakref.WeakSet[Buffer] = weakref.WeakSet()  # the buffers that live in another library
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


def is_array(value: Value) -> bool:
    """Whether it is a plain array, of any subclass. Unlike `isinstance`, it runs no user code."""
    return issubclass(type(value), np.ndarray)


def element(tensor: Tensor, key: Value) -> Tensor:
    """`tensor[key]`. One element is a copy, as in NumPy, though other libraries give a view."""
    result = tensor[key]
    is_view = tensor._adapter is not NUMPY and not result.ndim
    return as_value(result) if is_view and all(x is not ... for x in leaves_of(key)) else result


def rebinds(value: Value) -> bool:
    """Whether `+=` leaves a Tensor alone, as it does a scalar of NumPy's.

    Other libraries have no scalars. There, a tracked result without axes stands for one.
    """
    if type(value) is not Tensor or value._adapter is NUMPY:
        return is_scalar(value)
    return not value.ndim and value._node is not None and not is_written(value)


def referent(value: Value) -> Value:
    """What a `weakref.proxy` stands for. Any other value is returned itself."""
    return value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value


def type_of(value: Value) -> type:
    """The class that the plain call has here."""
    if type(value) is not Tensor:
        return type(value)
    return type(value._data.item() if id(value) in PYTHON_NUMBERS else value._data)


def each_item(function: Callable[[Value], Value], value: Value) -> Value:
    """Map over the arrays in lists, tuples and dicts. Where none changes, nothing is rebuilt."""
    kind = type(value)
    if kind is dict:
        items = each_item(function, old := list(value.values()))
        return value if items is old else dict(zip(value, items, strict=True))
    if not (kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make"))):
        return function(value)
    if ATOMS.issuperset(map(type, value)):
        return value
    items = [each_item(function, each) for each in value]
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


def read_all(value: Value) -> Value:
    return each_item(read, value) if CLAIMS else value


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


def holds_tensor(value: Value) -> bool:
    return holds(lambda _: True, value)


def is_tracked(value: Value) -> bool:
    return holds(_has_node, value) and MODES.get().grad


def _has_node(tensor: Tensor) -> bool:
    return tensor._node is not None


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


def rounded(source: Value, result: Value) -> Value:
    """The plain integers that Tensors were cast to. A solver has to know of such a step."""
    return decided("int", (source,), {}, result) if holds_tensor(source) else result


def made(result: Value) -> Value:
    """Note a result that has just been allocated, so that no compiled code can have kept it."""
    if type(result) is np.ndarray and (session := SESSION.get()) is not None:
        session.private.add(id(result))
    return result


def running_session() -> Session:
    """The call that a new buffer belongs to."""
    if (session := SESSION.get()) is None or not session.buffers.is_open:
        raise BridgeTypeError(
            "A tracked value was written to a plain array in another thread, or after the "
            "differentiable function that made this code had returned. Let a thread return its "
            "values, and call other code through gb.differentiable."
        )
    return session


def destination(target: Value, source: Value) -> Value:
    """What to write `source` to: a Tensor, unless `target` is an array that needs no gradient.

    A new buffer lives in the library, and on the device, of the first Tensor that it is given.
    """
    if type(target) is not np.ndarray or target.dtype.kind not in "fc":
        return target
    if (buffer := buffer_of(target)) is None:
        foreign = list(filter(_is_elsewhere, leaves_of(source)))
        if not foreign and not is_tracked(source):
            return target
        session, root = running_session(), NUMPY.root(target)
        if id(root) in session.arguments:
            session.arguments[id(root)] = root.copy()
        if session.scope.is_guest:
            session.before[id(root)] = root.copy()
        buffer = new_buffer(target, session.buffers)
        if foreign:
            data = foreign[0]._data if type(foreign[0]) is Tensor else foreign[0]
            buffer.move_to(adapter := owner_of(data), adapter.device_of(data))
            ELSEWHERE.add(buffer)
    return buffer.tensor(target)


def _is_elsewhere(value: Value) -> bool:
    """Whether it is a Tensor of another library that has writes, or any array on a GPU."""
    if type(value) is Tensor:
        return value._adapter is not NUMPY and value._adapter.has_views
    if type(value) in ATOMS or (adapter := adapter_of(value)) is None:
        return False
    return adapter.has_views and adapter.device_of(value) != "cpu"


def synchronized(value: Value) -> Value:
    """`value`, for a container that calls its `__hash__`, `__eq__` or `__index__` unfollowed.

    Those may read plain arrays, so the buffers that live in another library are copied back first.
    """
    if ELSEWHERE and any(is_users(type(each).__module__) for each in leaves_of(value)):
        for buffer in list(ELSEWHERE):
            if buffer.call.is_open:
                buffer.refresh()
    return value


def is_discrete(array: Value) -> bool:
    """Whether this is a plain array of integers or booleans, which rounds what it is given."""
    return is_array(array) and array.dtype.kind in "biu"


def settled(result: Value, given: tuple[Value, ...]) -> Value:
    """Masks, indices and counts leave the tape, so that they hash and index as NumPy's own do.

    Not if one of the arguments is such a Tensor, since the result may be a view of it.
    """
    if type(result) is Tensor and result._known_node is not None:
        return result
    if type(result) is tuple:
        return tuple(settled(each, given) for each in result)
    if _is_discrete_tensor(result) and not holds(_is_discrete_tensor, given):
        return result._checked().copy("K")
    return result


def _is_discrete_tensor(value: Value) -> bool:
    return type(value) is Tensor and value._adapter is NUMPY and value._data.dtype.kind in "biu"


def stacked(value: Value) -> Value:
    """A Tensor in place of a list, or an array of objects, that holds any."""
    if type(value) is Tensor or not holds_tensor(value):
        return value
    if is_array(value):
        return stacked(value.tolist())
    return np.stack([x if type(x) is Tensor else stacked(x) for x in value])

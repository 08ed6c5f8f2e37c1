"""The places in which followed code has stored arrays.

A call leaves Tensors and buffers in attributes, items and variables. Each store is noted as it
happens, so that they can be exchanged afterwards without a search of the user's objects.
"""

import contextlib
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType, ModuleType
from typing import TypeAlias

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Value
from gradbridge.autodiff._transforms.differentiable.values import is_scalar, over_numpy, plain
from gradbridge.autodiff._writes.scope import WriteScope

Change: TypeAlias = Callable[[Value], Value]

_STORED = (Tensor, np.ndarray, list, tuple, dict, deque)
_FROM = object()  # marks a list's entry, which covers all the items from some index on


class Store:
    """An attribute or an item that has been assigned. It holds its owner weakly, where it can."""

    __slots__ = ("_is_weak", "_key", "_owner", "_visit")

    def __init__(self, owner: Value, key: Value, visit: Callable[..., None]) -> None:
        self._is_weak = type(owner).__weakrefoffset__ != 0
        self._owner = weakref.ref(owner) if self._is_weak else owner
        self._key, self._visit = key, visit

    def is_abandoned(self) -> bool:
        """Whether nothing else refers to the owner. A wrong False only costs time."""
        return self._owner() is None if self._is_weak else sys.getrefcount(self._owner) <= 2

    def exchange(self, change: Change) -> None:
        if not self.is_abandoned():
            self._visit(self._owner() if self._is_weak else self._owner, self._key, change)


def _note(owner: Value, label: Value, key: Value, visit: Callable[..., None]) -> None:
    """Note a store once per owner and label. `visit(owner, key, change)` will change its value."""
    if (session := SESSION.get()) is None:
        return
    stores, name = session.stores, (id(owner), label)
    if (known := stores.get(name)) is not None and (not known._is_weak or known._owner() is owner):
        known._key = min(known._key, key) if label is _FROM else key
        return
    # At each doubling, temporary containers are let go, with the arrays that they hold.
    if (count := len(stores)) >= stores.sweep_at:
        for each in [each for each, place in list(stores.items()) if place.is_abandoned()]:
            stores.pop(each, None)
        stores.sweep_at = 2 * min(count, len(stores)) + 8
    stores[name] = Store(owner, key, visit)


def may_hold_arrays(value: object) -> bool:
    return issubclass(type(value), _STORED)


def note_attribute(owner: object, name: str) -> None:
    _note(owner, name, name, _attribute)


def note_attributes(owner: object) -> None:
    """Note all the attributes of an object, or all the items of a container."""
    _note(owner, None, None, _everything)


def note_item(container: Value, key: object) -> None:
    """Note one item of a dict, a list, a deque or an array of objects."""
    if isinstance(container, dict) or (type(key) is int and isinstance(container, list)):
        _note(container, (id(key) if type(key) is Tensor else key,), key, _item)
    else:
        note_attributes(container)


def note_growth(items: list[Value]) -> None:
    """Note the items that are about to be added at the end of a list."""
    _note(items, _FROM, list.__len__(items), _tail)


def note_shift(items: list[Value]) -> None:
    """Call this before the items of a list change their indices."""
    if (session := SESSION.get()) is not None:
        for stores in session.stores, session.scope.stores:
            if (id(items), _FROM) in stores:
                stores[id(items), _FROM]._key = 0


def note_variables(naming: FunctionType) -> None:
    """Note the variables of a `global` or `nonlocal` statement, which this lambda names."""
    for cell in naming.__closure__ or ():
        note_attribute(cell, "cell_contents")
    for name in naming.__code__.co_names:
        note_item(naming.__globals__, name)


def _attribute(owner: object, name: str, change: Change) -> None:
    """The stored value is taken and put back without any code of the owner's class."""
    base: Value = (
        type if isinstance(owner, type) else ModuleType if type(owner) is ModuleType else object
    )
    with contextlib.suppress(AttributeError, ValueError):  # it has been deleted
        old = base.__getattribute__(owner, name)
        if (new := change(old)) is not old:
            base.__setattr__(owner, name, new)


def _item(container: Value, key: object, change: Change) -> None:
    base: Value = next(x for x in (dict, list, deque, np.ndarray) if isinstance(container, x))
    if base is dict and not dict.__contains__(container, key):
        return
    with contextlib.suppress(IndexError):
        if (new := change(old := base.__getitem__(container, key))) is not old:
            base.__setitem__(container, key, new)


def _tail(items: Value, start: int, change: Change) -> None:
    for index in range(start, len(items)):
        _item(items, index, change)


def _everything(owner: object, _: None, change: Change) -> None:
    if type(owner) is np.ndarray:
        for index in np.ndindex(owner.shape):
            _item(owner, index, change)
    elif isinstance(owner, list | deque):
        _tail(owner, 0, change)
    elif isinstance(owner, dict):
        for key in list(dict.keys(owner)):
            _item(owner, key, change)
    elif type(owner) is CellType:
        _attribute(owner, "cell_contents", change)
    elif type(owner).__dictoffset__ and not isinstance(owner, type):
        _everything(object.__getattribute__(owner, "__dict__"), None, change)


def within_containers(change: Change) -> Change:
    """Extend a change of arrays to containers. Tuples are rebuilt, and the others are edited."""
    seen: dict[int, Value] = {}

    def changed(value: Value) -> Value:
        if not may_hold_arrays(value):
            return value
        if isinstance(value, tuple):
            items = list(map(changed, tuple.__iter__(value)))
            same = all(new is old for new, old in zip(items, tuple.__iter__(value), strict=True))
            return value if same else tuple.__new__(type(value), items)
        if type(value) is Tensor or (isinstance(value, np.ndarray) and value.dtype.kind != "O"):
            return change(value)
        if id(value) not in seen:
            seen[id(value)] = value
            _everything(value, None, changed)
        return value

    return changed


def exchange(places: Iterable[Store], change: Change) -> None:
    """Replace each array in the places by `change` of it."""
    changed = within_containers(change)
    for place in list(places):
        place.exchange(changed)


def give_to_transform(stores: dict[Value, Store], scope: WriteScope) -> None:
    """Give the stores of a finished call to the transform that is running."""
    for name, store in list(stores.items()):
        if name[1] is _FROM and name in scope.stores:
            store._key = min(store._key, scope.stores[name]._key)
        scope.stores[name] = store
    stores.clear()


def make_plain(scope: WriteScope, still_needed: Callable[[Sequence[Tensor]], bool]) -> None:
    """Turn the Tensors that a finished transform's function has stored into plain values.

    In a warm start or a history, they would tie the next call to this one's graph. They stay
    Tensors if `still_needed` finds that another gradient passes through them.
    """
    places, tensors = list(scope.stores.values()), {}
    scope.stores.clear()

    def collect(value: Value) -> Value:
        if over_numpy(value) and value._created_at > scope.start:
            tensors[id(value)] = value
        return value

    exchange(places, collect)
    if tensors and not still_needed(list(tensors.values())):
        arrays = dict(
            zip(tensors, map(functools.partial(_array, {}), tensors.values()), strict=True)
        )
        exchange(places, lambda value: arrays.get(id(value), value))


def _array(copies: dict[tuple[int, int], np.ndarray], tensor: Tensor) -> Value:
    """The Tensor's values in memory of their own. Tensors that share writes share one copy."""
    data = tensor._checked()
    if is_scalar(tensor):
        return plain(tensor)
    if tensor._alias is not None and tensor._alias.memory.written:
        return data  # backward keeps none of that memory, which may be a plain array's own
    if tensor._alias is None or not (root := NUMPY.root(data)).flags.forc or not data.size:
        return data.copy("K")
    if (key := (id(tensor._alias.memory), id(root))) not in copies:
        copies[key] = root.copy("K")
    offset = NUMPY.address(data) - NUMPY.address(root)
    return np.ndarray(data.shape, data.dtype, copies[key].ravel("K"), offset, data.strides)

"""Stand-ins for lists, deques, dicts and sets, and for their methods.

They follow the special methods that a container would call, and note where arrays are stored.
"""

import collections
import functools
from collections import deque
from collections.abc import Iterable
from types import SimpleNamespace

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import items, keys, stores
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_OWNER,
    STAND_INS,
    callee,
    stands_in_for,
)
from gradbridge.autodiff._transforms.differentiable.classes import (
    invoke,
    is_followed,
    iterated,
    lookup,
)
from gradbridge.autodiff._transforms.differentiable.destinations import after_refresh
from gradbridge.autodiff._transforms.differentiable.operators import Compared, compare
from gradbridge.autodiff._transforms.differentiable.session import BoundMethod, Value
from gradbridge.autodiff._transforms.differentiable.values import plain

ATTRIBUTE_METHODS = {"__getattribute__", "__setattr__", "__delattr__"}
_KEYED_METHODS = {
    "add",
    "discard",
    "get",
    "pop",
    "remove",
    "setdefault",
    "__getitem__",
    "__contains__",
}


def unpacked_mapping(mapping: object) -> Value:
    """What `**mapping` unpacks."""
    if type(mapping) is dict or not hasattr(type(mapping), "keys"):
        return mapping
    return {key: items.get_item(mapping, key) for key in iterated(invoke(mapping, "keys"))}


def sort_key(key: Value) -> Function:
    """A `key=` for a sort, with which the comparisons are followed."""
    return Compared if key is None else lambda each: Compared(callee(key)(each))


@stands_in_for(set, frozenset)
def _set(original: Function, values: Iterable[Value] = (), /) -> Value:
    """Tensors hash by identity, so equal ones would all be kept."""
    by_value: dict[Value, Value] = {}
    for each in iterated(values):
        by_value.setdefault(plain(after_refresh(each)), each)
    return original(by_value.values())


def _pairs(given: object) -> Value:
    """A dict's argument: a mapping, or pairs."""
    return (
        unpacked_mapping(given) if hasattr(type(given), "keys") else map(iterated, iterated(given))
    )


@stands_in_for(dict, collections.OrderedDict, collections.defaultdict, SimpleNamespace)
def _table(original: Function, /, *args: object, **kwargs: object) -> Value:
    skipped = int(original is collections.defaultdict)  # its first argument is the factory
    table = original(*args[:skipped], *map(_pairs, args[skipped:]), **kwargs)
    if original is SimpleNamespace:
        stores.note_attributes(table)
        return table
    return keys.with_checked_keys(table)


STAND_INS[dict.fromkeys] = lambda names, *value: keys.with_checked_keys(
    dict.fromkeys(iterated(names), *value)
)
STAND_INS[collections.Counter] = lambda *args, **kwargs: keys.with_checked_keys(
    collections.Counter(*(x if isinstance(x, dict) else iterated(x) for x in args), **kwargs)
)


def _for_sequence_method(method: BoundMethod) -> Function | None:
    """For lists, tuples and deques."""
    owner, name = method.__self__, method.__name__
    if name in ATTRIBUTE_METHODS:
        return None
    if name == "append" and isinstance(owner, list):
        return functools.partial(_append, owner)

    def call(*args: object, **kwargs: object) -> Value:
        if name in ("extend", "extendleft", "__iadd__", "__init__"):
            args = tuple(map(iterated, args))
        elif name == "sort":
            kwargs["key"] = sort_key(kwargs.get("key"))
        elif name == "__setitem__":
            return items.store(method, owner, *args)
        elif name == "__contains__":
            return compare("In", args[0], list(lookup(type(owner), "__iter__")(owner)))
        if name in ("extend", "__iadd__") and isinstance(owner, list):
            stores.note_growth(owner)
        elif name in ("append", "appendleft", "extend", "extendleft", "insert", "__init__"):
            stores.note_attributes(owner)
        elif name in ("pop", "remove", "sort", "reverse", "clear", "__delitem__"):
            stores.note_shift(owner)
        return method(*after_refresh(args), **kwargs)

    return call


def _append(values: list[Value], value: object, /) -> None:
    if stores.may_hold_arrays(value):
        stores.note_growth(values)
    list.append(values, value)


def _for_table_method(method: BoundMethod) -> Function | None:
    """For dicts and sets."""
    owner, name = method.__self__, method.__name__
    if name in ATTRIBUTE_METHODS:
        return None
    if name == "__setitem__":
        return functools.partial(items.store, method, owner)

    def call(*args: object, **kwargs: object) -> Value:
        if name in _KEYED_METHODS and args:
            keys.check_key(owner, after_refresh(args[0]))
        if name == "__getitem__" and not dict.__contains__(owner, args[0]):
            if is_followed(lookup(type(owner), "__missing__")):
                return invoke(owner, "__missing__", *args)
            if getattr(owner, "default_factory", None) is not None:
                items.set_item(owner, args[0], callee(owner.default_factory)())
        elif name == "setdefault":
            stores.note_item(owner, args[0])
        elif name in ("update", "__init__", "__ior__") and isinstance(owner, dict):
            skipped = name == "__init__" and isinstance(owner, collections.defaultdict)
            given = dict(*map(_pairs, args[skipped:]), **kwargs)
            for key in filter(lambda key: stores.may_hold_arrays(given[key]), given):
                stores.note_item(owner, key)
            args, kwargs = (*args[:skipped], given), {}
        elif name in ("update", "union", "__init__"):
            args = tuple(map(iterated, args))
        return method(*after_refresh(args), **kwargs)

    return call


BY_OWNER.update(dict.fromkeys((list, tuple, deque), _for_sequence_method))
BY_OWNER.update(dict.fromkeys((dict, set, frozenset), _for_table_method))

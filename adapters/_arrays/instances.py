"""Reading and writing what an instance stores, without running any method of its class."""

import collections
import dataclasses
import functools
import itertools
import types
from collections.abc import Hashable
from typing import Any

from gradbridge.adapters._arrays import objects
from gradbridge.adapters._arrays.leaf_kinds import CONTAINERS
from gradbridge.adapters._contract.classes import per_class
from gradbridge.adapters._contract.types import Tree


def is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(type(value))


@per_class
def field_names(cls: type) -> list[str]:
    return [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def items(value: Tree) -> dict[Hashable, Tree]:
    """What a built-in container stores, whichever methods its subclass overrides."""
    if not isinstance(value, CONTAINERS):
        return {}
    base: Any = objects.builtin_base(type(value))
    return dict(base.items(value) if isinstance(value, dict) else enumerate(base.__iter__(value)))


def attributes(value: object) -> dict[str, Tree]:
    """The object's `__dict__` and slots, without cached properties, which would go stale."""
    state: Any = object.__getstate__(value)
    own, slots = state if type(state) is tuple else (state, {})
    if isinstance(value, collections.defaultdict):
        slots = slots | {"default_factory": value.default_factory}
    found = dict(dict.items(own or {}))
    may_cache = has_descriptor(type(value), functools.cached_property)
    if may_cache or not {str}.issuperset(map(type, found)):
        found = {k: x for k, x in found.items() if type(k) is str and not is_cached(value, k)}
    return slots | found


@per_class
def has_descriptor(cls: type, kind: type) -> bool:
    """Whether the class has a descriptor of this kind. Most have none, which saves many lookups."""
    members = itertools.chain.from_iterable(vars(base).values() for base in cls.__mro__[:-1])
    return any(issubclass(each, kind) for each in set(map(type, members)))


def is_cached(value: object, name: Hashable) -> bool:
    """Whether the object's attribute of this name is a `functools.cached_property`."""
    return isinstance(getattr(type(value), str(name), None), functools.cached_property)


def set_attribute(node: object, name: str, value: object) -> None:
    """Store an attribute, even in a frozen object. None of the object's methods runs."""
    slot = getattr(type(node), name, None)
    if type(slot) is types.MemberDescriptorType:
        slot.__set__(node, value)
    else:
        vars(node)[name] = value

"""How each kind of node is built again around new children, without running its constructor.

A rebuilder is part of a tree's `Structure`, so it can be hashed, and equal ones build equal nodes.
"""

import collections
import dataclasses
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from gradbridge.adapters._arrays import instances, objects
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Tree


class DictRebuilder(NamedTuple):
    keys: tuple[Hashable, ...]  # in the order of the children
    order: tuple[Hashable, ...]  # the same keys, in the order in which they were inserted

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        node = dict.fromkeys(self.order)
        node.update(zip(self.keys, children, strict=True))
        return node


class SequenceRebuilder(NamedTuple):
    unflatten: Callable[[Sequence[Tree]], Tree]


class DequeRebuilder(NamedTuple):
    maxlen: int | None

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        return collections.deque(children, self.maxlen)


TUPLE, LIST = SequenceRebuilder(tuple), SequenceRebuilder(list)


@dataclasses.dataclass(frozen=True, eq=False)
class InstanceRebuilder:
    """Any instance. Its children are the items under `keys`, and then the attributes `names`."""

    cls: type
    keys: tuple[Hashable, ...]
    names: tuple[str, ...]
    aliases: tuple[str, ...]  # attributes that repeat the item of that name
    static: dict[str, object]  # the other attributes, which every rebuilt instance shares
    is_own_dict: bool  # the instance has set `self.__dict__ = self`

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        items = dict(zip(self.keys, children, strict=False))
        node: object = self._new_container(items)
        state = self.static | dict(zip(self.names, children[len(items) :], strict=True))
        state |= {name: items[name] for name in self.aliases}
        if state and not instances.has_descriptor(self.cls, types.MemberDescriptorType):
            vars(node).update(state)
        else:
            for name, value in state.items():
                instances.set_attribute(node, name, value)
        if self.is_own_dict:
            object.__setattr__(node, "__dict__", node)
        return node

    def _new_container(self, items: dict[Hashable, Tree]) -> Tree:
        base: Any = objects.builtin_base(self.cls)
        try:
            if issubclass(base, tuple):
                return base.__new__(self.cls, items.values())
            node = base.__new__(self.cls)
        except TypeError as error:
            raise _cannot_rebuild(self.cls) from error
        if issubclass(base, list):
            base.extend(node, items.values())
        elif issubclass(base, dict):
            for key, item in items.items():
                base.__setitem__(node, key, item)
        return node

    def _layout(self) -> tuple[object, ...]:
        return self.cls, self.keys, self.names, self.aliases, tuple(self.static), self.is_own_dict

    def __hash__(self) -> int:
        return hash(self._layout())

    def __eq__(self, other: object) -> bool:
        if type(other) is not InstanceRebuilder or self._layout() != other._layout():
            return False
        return all(map(is_equal, self.static.values(), other.static.values()))


@dataclasses.dataclass(frozen=True)
class MappingRebuilder:
    """A mapping that is written in C, and so has no attributes to copy."""

    cls: type
    keys: tuple[Hashable, ...]

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        try:
            return self.cls(dict(zip(self.keys, children, strict=True)))
        except TypeError as error:
            raise _cannot_rebuild(self.cls) from error


def is_equal(first: object, second: object) -> bool:
    """Equality for objects of any kind, some of which answer `==` with an array."""
    try:
        return first is second or (type(first) is type(second) and bool(first == second))
    except (TypeError, ValueError, RuntimeError):
        return False


def _cannot_rebuild(cls: type) -> BridgeTypeError:
    return BridgeTypeError(
        f"A {cls.__name__} cannot be rebuilt from its items. Pass a plain dict, list or tuple."
    )

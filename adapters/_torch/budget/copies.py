"""Copies of the containers and plain objects that a module is given, or keeps in its attributes.

`copy.deepcopy` would not do: it copies submodules and fails on locks, where those must be shared.
"""

import collections
import copy
import functools
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradbridge.adapters._torch import private

ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
ARGUMENT_DEPTH = 4  # of objects within objects, as in a batch's cache's layer
ATTRIBUTE_DEPTH = 2  # less, since a module may refer to something as large as its trainer
GENERATORS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
# The attributes that torch gives to every module, most of which are tables of hooks.
MODULE_INTERNALS = frozenset({*vars(torch.nn.Module()), *private.ENTRY_POINTS})

_CONTAINERS = dict, list, set, collections.deque
_STATEFUL = np.ndarray, *GENERATORS
_SHARED_PACKAGES = {"torch", "gradbridge", "logging", "threading", "queue"}


class Copier:
    """Copies structures with `replace` applied to each `leaf` in them. Aliases stay aliases."""

    def __init__(self, leaf: type, replace: Callable[[Any], Any]) -> None:
        self._leaf, self._replace = leaf, replace
        self._copies: dict[int, Any] = {}  # by the id of the original, which the caller keeps alive
        self.replaced_count = (
            0  # counts the replaced leaves, and the reuses of copies from before `end_part`
        )
        self._earlier: frozenset[int] = frozenset()
        self.uncopied: list[object] = []  # what the copies share with the originals, like functions

    def end_part(self) -> int:
        """Return `replaced_count`. Later copies raise it by each leaf, and each alias of these."""
        self._earlier = frozenset(self._copies)
        return self.replaced_count

    def copy(self, value: Any, depth: int) -> Any:
        """`depth` counts the levels of objects to open. Containers are opened at any depth."""
        kind: Any = type(value)
        if kind in ATOMS:
            return value
        if (known := self._copies.get(id(value))) is not None:
            self.replaced_count += id(value) in self._earlier
            return known
        if issubclass(kind, self._leaf):  # `isinstance` is slow for a tensor's class
            result, self.replaced_count = self._replace(value), self.replaced_count + 1
        elif isinstance(value, tuple):
            if ATOMS.issuperset(map(type, value)):
                return value
            items = [self.copy(each, depth) for each in value]
            changed = any(new is not old for new, old in zip(items, value, strict=True))
            result = getattr(kind, "_make", kind)(items) if changed else value
        elif isinstance(value, _CONTAINERS):
            return self._container(value, depth)
        elif issubclass(kind, _STATEFUL):
            result = copy.deepcopy(value)
        elif depth and _is_plain_class(kind):
            return self._object(value, depth - 1)
        else:
            self.uncopied.append(value)
            return value
        self._copies[id(value)] = result
        return result

    def _container(self, value: Any, depth: int) -> Any:
        result = self._copies[id(value)] = value.copy() if type(value) is dict else copy.copy(value)
        if not isinstance(value, set):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                if type(each) not in ATOMS and (new := self.copy(each, depth)) is not each:
                    result[key] = new
        return result

    def _object(self, value: object, depth: int) -> object:
        state: Any = object.__getstate__(value)
        if state is None:  # a sentinel, which has nothing but its identity
            return value
        fields, slots = state if type(state) is tuple else (state, {})
        result = self._copies[id(value)] = type(value).__new__(type(value))
        if fields:
            vars(result).update(
                {k: x if type(x) in ATOMS else self.copy(x, depth) for k, x in fields.items()}
            )
        for name, each in slots.items():
            object.__setattr__(result, name, self.copy(each, depth))
        return result


@functools.cache
def _is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its attributes, so that a copy can stand in for it."""
    return kind is types.SimpleNamespace or (
        kind.__new__ is object.__new__
        and kind.__module__ != "builtins"
        and not hasattr(kind, "__del__")
        and not any(x.__module__.partition(".")[0] in _SHARED_PACKAGES for x in kind.__mro__)
    )


def tensors_in(value: object) -> list[torch.Tensor]:
    """The distinct tensors in a call's arguments or result."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    Copier(torch.Tensor, note).copy(value, ARGUMENT_DEPTH)
    return found

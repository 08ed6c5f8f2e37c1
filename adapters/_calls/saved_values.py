"""Arrays and random generators, which change in place: noticing that, and keeping the old value."""

import copy
import pickle
import random
import weakref
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np

from gradbridge.adapters._contract.registry import adapter_of


class Editable(Protocol):
    """How to watch one kind of value. Every adapter is one, for its library's arrays."""

    def edit_mark(self, value: Any, /, *, thorough: bool) -> Hashable:
        """Something that differs once the value has been edited, or None if it cannot be."""

    def backup(self, value: Any, /, *, thorough: bool) -> Any:
        """A copy that no edit reaches, or None if that would take too much memory."""

    def overwrite(self, value: Any, backup: Any, /) -> None:
        """Give the value the contents of its backup."""


class _GeneratorEdits:
    def edit_mark(self, value: Any, *, thorough: bool) -> Hashable:
        return pickle.dumps(self._state(value))

    def backup(self, value: Any, *, thorough: bool) -> Any:
        return copy.deepcopy(value)

    def overwrite(self, value: Any, backup: Any) -> None:
        if type(value) is np.random.Generator:
            value.bit_generator.state = self._state(backup)
        else:
            value.__setstate__(self._state(backup))

    def _state(self, value: Any) -> Any:
        is_modern = type(value) is np.random.Generator
        return value.bit_generator.state if is_modern else value.__getstate__()


# The kinds that no adapter owns. The tape adds its Tensor.
EDITABLE: dict[type, Editable] = dict.fromkeys(
    (random.Random, np.random.Generator, np.random.RandomState), _GeneratorEdits()
)


class SavedValue:
    """An editable value as it was at one moment."""

    __slots__ = ("__weakref__", "_kind", "_mark", "_thorough", "backup", "value")

    def __init__(self, kind: Editable, value: object, mark: Hashable, thorough: bool) -> None:
        self._kind, self._mark, self._thorough = kind, mark, thorough
        self.value, self.backup = value, kind.backup(value, thorough=thorough)

    def is_current(self) -> bool:
        return self._kind.edit_mark(self.value, thorough=self._thorough) == self._mark

    def copy(self) -> object:
        """The old value, in an object of its own."""
        return self._kind.backup(self.backup, thorough=True)

    def roll_back(self) -> None:
        self._kind.overwrite(self.value, self.backup)


# So that all snapshots of a value that has not changed share one backup.
_saved: weakref.WeakValueDictionary[Hashable, SavedValue] = weakref.WeakValueDictionary()


def save(value: object, *, thorough: bool = False) -> SavedValue | None:
    """None for a value that cannot be edited.

    To be `thorough` takes time and memory in proportion to the value, which is for tracing alone.
    """
    kind = EDITABLE.get(type(value)) or adapter_of(value)
    if kind is None or (mark := kind.edit_mark(value, thorough=thorough)) is None:
        return None
    key = id(value), mark, thorough
    return _saved.get(key) or _saved.setdefault(key, SavedValue(kind, value, mark, thorough))

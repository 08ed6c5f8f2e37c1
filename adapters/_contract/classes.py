"""Helpers for caching by class, without keeping short-lived classes alive."""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def is_builtin(cls: type) -> bool:
    """Whether the class is written in C, as Python's own are."""
    return bool(cls.__flags__ & _IMMUTABLE)


def module_name(cls: type) -> str:
    """The name of the class's module, or "" for a proxy class that makes that a property."""
    return name if isinstance(name := cls.__module__, str) else ""


def is_lasting(cls: type) -> bool:
    """Whether the class lives as long as its module does, unlike one that a function makes."""
    return is_builtin(cls) or getattr(sys.modules.get(module_name(cls)), cls.__name__, None) is cls


def per_class(function: F) -> F:
    """Cache a function whose first argument is a class, without keeping that class alive."""
    known: weakref.WeakKeyDictionary[type, dict[Hashable, object]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(cls: type, *rest: Hashable) -> object:
        results = known.get(cls) or known.setdefault(cls, {})
        if rest not in results:
            results[rest] = function(cls, *rest)
        return results[rest]

    return cast(F, cached)

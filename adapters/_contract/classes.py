"""Which classes a cache may hold on to."""

import sys

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def is_builtin(cls: type) -> bool:
    """Whether the class is written in C, as Python's own are."""
    return bool(cls.__flags__ & _IMMUTABLE)


def is_lasting(cls: type) -> bool:
    """Whether the class lives as long as its module does, unlike one that a function makes."""
    return is_builtin(cls) or getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls

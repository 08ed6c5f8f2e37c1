"""The public names of CuPy's functions."""

import functools
import sys

from gradbridge.adapters._contract.types import Function

_PACKAGES = "cupy", "cupyx"


def belongs(thing: object) -> bool:
    """Whether this is a function, class or object of CuPy's."""
    module = getattr(thing, "__module__", None) or type(thing).__module__
    return str(module).partition(".")[0] in _PACKAGES


@functools.lru_cache(1024)
def paths_of(function: Function) -> tuple[str, ...]:
    """A function's public names, such as "cupy.linalg.solve", found by searching the modules.

    `__name__` would not do: a ufunc has none, and `max` calls itself `amax`.
    """
    return tuple(
        f"{path}.{name}"
        for path, module in sorted(sys.modules.copy().items())
        if path.partition(".")[0] in _PACKAGES and "._" not in path
        for name, value in getattr(module, "__dict__", {}).items()
        if value is function and not name.startswith("_")
    )


def name_of(function: Function) -> str:
    """The function's shortest public name, for messages."""
    own = getattr(function, "name", None) or getattr(function, "__name__", type(function).__name__)
    return min(paths_of(function), key=len, default=f"CuPy's {own}")

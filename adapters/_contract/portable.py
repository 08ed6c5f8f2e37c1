"""Making the functions that gradbridge returns picklable, wherever the user's own function is."""

import copy
import functools
import operator
import pkgutil
import sys
import types
from typing import Any, Self, TypeVar

from gradbridge.adapters._contract.types import Function
from gradbridge.adapters._torch.partials import CompilablePartial

F = TypeVar("F", bound=Function)


def stored(named: F) -> F:
    """Make pickles name a class or function by a path that lasts. `_released.py` must list it."""
    named.__module__ = "gradbridge._released"
    return named


def portable(function: F, make: Function, fn: Function, /, *args: object, **options: object) -> F:
    """`function`, which `make(fn, *args, **options)` has built, under the name and help of `fn`.

    A copy or a pickle of the result holds that call, and none of what `function` closes over.
    `make` is a mode, or a public function of `gradbridge`.
    """
    made = Portable(function)
    made._recipe = make, (fn, *args), options
    made.__name__ = made.__qualname__ = type(fn).__name__  # unless it has a name of its own
    attributes = ("__dict__",) if type(fn) is types.FunctionType else ()
    return functools.update_wrapper(made, fn, updated=attributes)  # type: ignore[return-value]


class Portable(CompilablePartial):
    """A function that is copied and pickled as the call that made it, its *recipe*.

    A plain function would not do: Python copies and pickles one by its name alone.
    """

    __slots__ = ("_proxy", "_recipe")
    __name__: str
    __qualname__: str
    _proxy: Function
    _recipe: tuple[Function, tuple[Any, ...], dict[str, Any]]

    def __repr__(self) -> str:
        return f"<function {self.__qualname__} at {id(self):#x}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Function:
        make, args, options = self._recipe
        if _is_importable(self):
            return self

        def copied(value: object) -> Any:  # the other arguments are settings, which never change
            return (
                copy.deepcopy(value, memo)
                if callable(value) and not _is_importable(value)
                else value
            )

        twins = list(map(copied, args))
        if all(map(operator.is_, twins, args)):
            return self
        return memo.get(id(self)) or make(*twins, **options)  # an argument may lead back here

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        if not _is_importable(self):
            make, args, options = self._recipe
            if type(make) is types.FunctionType:
                make = _Name(f"gradbridge:{make.__name__}")
            return functools.partial(make, **options), tuple(map(_by_name, args))
        if self.__module__ != "__main__" or protocol < 4:  # which has no nested names
            return self.__qualname__
        return _behind, (self.proxy, self.__qualname__)

    @property
    def proxy(self) -> Function:
        """A plain function that stands for one that a script has decorated.

        pickle must store that by name, which it has taken from the user's function. cloudpickle
        must store it by value, since no other process has the script. Only for a plain function
        does each do so.
        """
        if not hasattr(self, "_proxy"):
            make, args, options = self._recipe
            twin = make(*args, **options)
            proxy = functools.update_wrapper(lambda *args, **kwargs: twin(*args, **kwargs), twin)
            proxy.__qualname__ += ".proxy"
            self._proxy = proxy
        return self._proxy


class _Name(str):
    """A function's dotted path, which can be called and which unpickles as that function."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return pkgutil.resolve_name(self)(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (str(self),)


def _by_name(value: Any) -> Any:
    """A reference by name, for a decorated function such as a jitted one.

    Its own pickle would fail: the plain function inside it has lost its name to the decorated one.
    """
    if (
        type(value) is types.FunctionType
        or not _is_importable(value)
        or value.__module__ == "__main__"
    ):
        return value
    return _Name(f"{value.__module__}:{value.__qualname__}")


@stored
def _behind(proxy: Function, name: str) -> Function:
    """The function that a proxy stands for, if that came by name, or else the proxy itself."""
    named = _look_up("__main__", name)
    return named if getattr(named, "_proxy", None) is proxy else proxy


def _is_importable(value: object) -> bool:
    """Whether the value's module and qualified name lead back to it, as pickle requires."""
    name = getattr(value, "__qualname__", None)
    return name is not None and _look_up(getattr(value, "__module__", ""), name) is value


def _look_up(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found

"""The Python state that a function read when a host traced its call, which runs only later.

Native tracing would have seen each variable as it was then, so a later run is given the same. An
object is the user's and cannot be put back, so a change to one is refused: by its transcript or,
where a trial cannot show every path, by a watch on what the function names.
"""

import contextlib
import dis
import functools
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from gradbridge.adapters._contract.errors import BridgeRuntimeError

PLAIN = (type(None), bool, int, float, complex, str, bytes)
_ABSENT = object()
_WRAP = "gradbridge._wrap"  # a function of ours that is met inside the user's binds its own


class _Uses(NamedTuple):
    """The names in some code."""

    globals: frozenset[str]
    attributes: frozenset[str]
    assigned: frozenset[str]  # variables and attributes that are its own business; "[]" for items


@functools.lru_cache(1024)
def _uses(code: CodeType) -> _Uses:
    found: tuple[set[str], ...] = set(), set(), set()
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_GLOBAL":
            found[0].add(each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[1].add(each.argval)
        elif each.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR"):
            found[2].add(each.argval or "[]")
    inner = [_uses(each) for each in code.co_consts if isinstance(each, CodeType)]
    return _Uses(*(frozenset(own.union(*rest)) for own, *rest in zip(found, *inner, strict=True)))


class Variable(NamedTuple):
    """A closure's cell, or a global, with the value that it had."""

    home: Any  # the cell, or the module's dict
    name: str
    value: Any

    def now(self) -> Any:
        if type(self.home) is not CellType:
            return self.home.get(self.name, _ABSENT)
        try:
            return self.home.cell_contents
        except ValueError:  # not assigned
            return _ABSENT


def variables(fn: FunctionType) -> Iterator[Variable]:
    """The variables that a function reads from outside itself."""
    cells = zip(fn.__closure__ or (), fn.__code__.co_freevars, strict=True)
    for home, name in (*cells, *((fn.__globals__, name) for name in _uses(fn.__code__).globals)):
        if (value := Variable(home, name, None).now()) is not _ABSENT:
            yield Variable(home, name, value)


class Bindings:
    """The variables of a function and of the functions that it names, as they are now."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._read: dict[FunctionType, list[Variable]] = {}
        self._objects: list[Any] = []
        self._settings: list[tuple[Any, Any, Any]] = []  # a dict or list, a key, and its value
        self._visit(fn)
        assigned = {name for each in self._read for name in _uses(each.__code__).assigned}
        for found in self._read.values():
            found[:] = [each for each in found if each.name not in assigned]
        self._all = [each for found in self._read.values() for each in found]

    def function(self) -> Callable[..., Any]:
        """The function, or a copy with the old values if a variable has been assigned since."""
        for each in self._all:
            if each.now() is not each.value:
                return self._restored(self._fn, {})
        return self._fn

    def watch(self, arguments: Iterable[Any], modules: Callable[[Any], Iterable[Any]]) -> None:
        """Note the attributes and items that the function may read, and each module's mode."""
        pending, seen = [*self._objects, *arguments], set()
        calls = (getattr(type(x), name, None) for x in pending for name in ("__call__", "forward"))
        uses = [_uses(x.__code__) for x in (*self._read, *calls) if type(x) is FunctionType]
        assigned = {name for each in uses for name in each.assigned}
        names = {name for each in uses for name in each.attributes} - assigned
        for each in pending:
            if id(each) in seen or isinstance(each, (*PLAIN, ModuleType)):
                continue
            seen.add(id(each))
            self._settings += [(vars(part), "training", part.training) for part in modules(each)]
            keys: Iterable[Any] = ()
            if not isinstance(each, dict | list):
                each = getattr(each, "__dict__", {})
                keys = names.intersection(each)
            elif "[]" not in assigned:
                keys = list(each) if isinstance(each, dict) else range(len(each))
            self._settings += [(each, key, each[key]) for key in keys]
            pending += [each[key] for key in keys]

    def check(self, name: str) -> None:
        """Raise if something that `watch` noted has changed."""
        for holder, key, before in self._settings:
            with contextlib.suppress(LookupError):  # a function that needs it will say so
                if not is_same(before, holder[key]):
                    raise BridgeRuntimeError(
                        f"{name} was traced while {key!r} of an object that it uses was "
                        f"{before!r:.60}, but it runs only later, and that is now "
                        f"{holder[key]!r:.60}. Pass the value in as an argument, or give each call "
                        "an object of its own. For a module's two modes, use gb.wrap_module twice."
                    )

    def _visit(self, value: object) -> None:
        if type(value) is functools.partial:
            for each in (value.func, *value.args, *value.keywords.values()):
                self._visit(each)
        elif type(value) is MethodType:
            self._visit(value.__func__)
            self._objects.append(value.__self__)
        elif type(value) is not FunctionType:
            self._objects.append(value)
        elif value not in self._read and value.__globals__.get("__package__") != _WRAP:
            self._read[value] = list(variables(value))
            for home, _, each in self._read[value]:
                # An imported function is a library's, with all of that library behind it.
                imported = type(each) is FunctionType and each.__globals__ is not home
                if type(home) is CellType or not imported:
                    self._visit(each)

    def _restored(self, value: object, copies: dict[Any, Any]) -> Any:
        if type(value) is functools.partial:
            func, *args = (self._restored(each, copies) for each in (value.func, *value.args))
            keywords = {key: self._restored(x, copies) for key, x in value.keywords.items()}
            return functools.partial(func, *args, **keywords)
        if type(value) is MethodType:
            return MethodType(self._restored(value.__func__, copies), value.__self__)
        if type(value) is not FunctionType or value not in self._read:
            return value
        if value not in copies:
            code, read = value.__code__, self._read[value]
            cells = {each.name: CellType() for each in read if type(each.home) is CellType}
            closure = tuple(map(cells.get, code.co_freevars, value.__closure__ or ()))
            # What it assigns to a global must reach the real one.
            shared = not _uses(code).assigned.isdisjoint(_uses(code).globals)
            scope = value.__globals__ if shared else dict(value.__globals__)
            copy = copies[value] = FunctionType(code, scope, None, value.__defaults__, closure)
            copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
            for _, name, old in read:
                if name in cells:
                    cells[name].cell_contents = self._restored(old, copies)
                elif not shared:
                    scope[name] = self._restored(old, copies)
        return copies[value]


def is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) in PLAIN and first == second)

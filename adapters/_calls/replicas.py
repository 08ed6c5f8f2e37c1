"""Copies of objects as they once were, which share with the originals all that has not changed."""

import collections
import functools
import types
from collections.abc import Collection, Mapping
from typing import Any

from gradbridge.adapters._arrays import objects
from gradbridge.adapters._arrays.move import shape_of
from gradbridge.adapters._arrays.objects import CLASS, PARTS, Contents, Holder, Reach
from gradbridge.adapters._calls.saved_values import SavedValue
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.models import Attribute
from gradbridge.adapters._contract.portable import Portable


class CannotReplicate(BridgeRuntimeError):
    """Its message is the name of the object that has changed."""


class Replica:
    """Copies each changed object, and each holder that leads to one, with its saved contents.

    The originals are never touched, so other threads may go on using them. Objects go by their
    `id`. Each of the `substitutes` takes the place of a leaf, as if it were that leaf's copy.
    """

    def __init__(
        self,
        reach: Reach,
        saved: Mapping[int, SavedValue],
        changed: Collection[int],
        substitutes: Mapping[int, object],
    ) -> None:
        self._reach, self._saved = reach, saved
        self._affected = _leading_to([*changed, *substitutes], reach)
        self._copies: dict[int, Any] = dict(substitutes)
        self._modules: dict[int, types.ModuleType] = {}  # by the `id` of the original globals
        self.filled: list[tuple[object, Holder]] = []  # each original, and what its copy was given

    def of(self, value: Any) -> Any:
        """The object as it was, which is the object itself if nothing in it has changed."""
        key = id(value)
        if key in self._affected and key not in self._copies:
            if key in self._saved:
                if self._saved[key].backup is None:
                    raise CannotReplicate(f"an array of shape {shape_of(value)}")
                self._copies[key] = self._saved[key].copy()
            else:
                self._copy(*self._reach.holders[key])
        return self._copies.get(key, value)

    def _copy(self, value: Any, contents: Contents) -> None:
        first = {k: self.of(x) for k, x in contents.items() if _is_needed_to_create(value, k)}
        if id(value) in self._copies:  # one of those leads back here
            return
        try:
            copy = self._copies[id(value)] = self._created(value, first)
        except Exception as error:  # a class that cannot be subclassed, say
            raise CannotReplicate(f"a {type(value).__name__}") from error
        if type(value) not in PARTS:
            filled = {key: self.of(each) for key, each in contents.items()}
            present = self._reach.contents(copy) or {}
            if isinstance(value, type):  # a subclass, which inherits the rest
                present = first
            objects.write(copy, present, filled)
            self.filled.append((value, Holder(copy, self._reach.contents(copy) or {})))

    def _created(self, value: Any, first: Contents) -> Any:
        """A new object of the value's kind, with those of its contents that cannot be set later."""
        cls, parts = type(value), [each for key, each in first.items() if key != CLASS]
        if cls is Portable:
            make, args, options = parts[0]
            return make(*args, **options)
        if cls is functools.partial:
            return cls(parts[0], *parts[1], **parts[2])
        if cls is types.BuiltinMethodType:
            return getattr(parts[0], value.__name__)
        if cls in PARTS:
            return cls(*parts)
        if cls is types.FunctionType:
            cells = tuple(first.get(i, cell) for i, cell in enumerate(value.__closure__ or ()))
            scope = vars(self._module(value.__globals__))
            return cls(value.__code__, scope, value.__name__, None, cells)
        if issubclass(cls, types.ModuleType):
            return self._module(vars(value))
        if issubclass(cls, type):
            bases = [each for each in parts if each not in value.__bases__]
            scope = {"__slots__": (), "__module__": value.__module__}
            return cls(value.__name__, (value, *bases), scope)
        if hasattr(cls, "__del__"):
            raise TypeError("the copy would release what the original holds")
        base: Any = objects.builtin_base(cls)
        made = base.__new__(first.get(CLASS, cls), *([parts] if base is tuple else []))
        if base is collections.deque:
            base.__init__(made, (), value.maxlen)
        return made

    def _module(self, scope: dict[str, Any]) -> types.ModuleType:
        """A module with a copy of these globals, which all copies of its functions share."""
        if id(scope) not in self._modules:
            self._modules[id(scope)] = module = types.ModuleType("")
            vars(module).update(scope)
        return self._modules[id(scope)]


def _is_needed_to_create(holder: object, key: object) -> bool:
    if type(key) is Attribute:
        return type(holder) in PARTS or key == CLASS
    return type(key) is int and issubclass(type(holder), tuple | types.FunctionType | type)


def _leading_to(ends: Collection[int], reach: Reach) -> set[int]:
    """These objects, and all that must be copied with them.

    That is every holder from which one can be reached. Besides, the copy of a function has a copy
    of its globals, so all that name a global which some function assigns are copied together.
    """
    parents = collections.defaultdict(list)
    assigned = reach.assigned_variables()
    sharing: dict[int, list[int]] = collections.defaultdict(list)  # by the `id` of their globals
    for key, (holder, contents) in reach.holders.items():
        if not objects.SCALARS.issuperset(map(type, contents.values())):
            for child in contents.values():
                parents[id(child)].append(key)
        is_function = type(holder) is types.FunctionType
        if assigned and (is_function or isinstance(holder, types.ModuleType)):
            scope = id(holder.__globals__ if is_function else vars(holder))
            names = reach.globals_of(holder) if is_function else contents
            if any((scope, name) in assigned for name in names):
                sharing[scope].append(key)
    for group in sharing.values():
        for key in group:
            parents[key] += group
    found, pending = set(ends), list(ends)
    while pending:
        for parent in parents.get(pending.pop(), ()):
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found

"""What any Python object holds, and everything that can be reached through that.

A *holder* is an object whose contents Python can list: a container, an instance, a class, a module,
a function or a closure's cell. Anything else, such as an array or a compiled object, is a leaf.

The walk has no limit on its depth or size. It does stay out of the libraries: their instances are
entered, but their classes and the globals of their functions are their own business.
"""

import collections
import dis
import functools
import io
import socket
import sys
import threading
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.classes import is_builtin, module_name
from gradbridge.adapters._contract.models import Attribute
from gradbridge.adapters._contract.portable import Portable

Contents: TypeAlias = dict[Hashable, Any]  # an item under its key or index; a slot as an Attribute

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
SEQUENCES = (list, tuple, set, collections.deque)
CLASS, DICT = Attribute("__class__"), Attribute("__dict__")
# Objects that never change, with the attributes from which an equal one is built.
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    Portable: ("_recipe",),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}

_CONTAINERS = (dict, *SEQUENCES)
_DATA_MODULES = frozenset({"argparse", "builtins", "collections", "types"})  # of Python's own
# A library's object that has one of these is shared with other threads or with the system.
_RESOURCES = (
    *map(type, (threading.Lock(), threading.RLock())),
    *(threading.Thread, threading.Event, threading.Condition, io.IOBase, socket.socket),
)


class Holder(NamedTuple):
    value: Any
    contents: Contents


class Names(NamedTuple):
    """The names that a function's code uses, with those of the functions that it defines."""

    globals: frozenset[str]
    attributes: frozenset[str]  # its strings too, which `getattr` may be given
    assigned_globals: frozenset[str]
    assigned_cells: frozenset[str]


class Reach:
    """The holders and the leaves that some roots lead to, each by its `id`.

    A module or a class holds only those of its attributes that some reached code names.

    Args:
        roots: Where the walk starts. The package of the first counts as the user's own code, even
            if it is installed.
        overrides: By a holder's `id`, contents that stand in for what it has under those keys.
            `ABSENT` stands for no entry.
        is_leaf: The walk does not enter an object for which this is true.
    """

    def __init__(
        self,
        roots: Iterable[object],
        overrides: Mapping[int, Contents] | None = None,
        *,
        is_leaf: Callable[[object], bool] | None = None,
    ) -> None:
        pending, self._is_leaf = list(roots), is_leaf
        self.holders: dict[int, Holder] = {}
        self.leaves: dict[int, object] = {}
        self._own_package = _package_of(pending[0]) if pending else ""
        self._attributes: set[str] = set()
        self._slots: dict[type, list[Any] | None] = {}
        namespaces: list[object] = []
        while pending:
            self._walk(pending, namespaces, overrides or {})
            for each in namespaces:  # the code that was reached meanwhile may name more of them
                known = self.holders[id(each)].contents
                found = _overridden(self.contents(each) or {}, (overrides or {}).get(id(each)))
                pending += [found[name] for name in found.keys() - known.keys()]
                known.update(found)

    def _walk(
        self, pending: list[object], namespaces: list[object], overrides: Mapping[int, Contents]
    ) -> None:
        holders, leaves = self.holders, self.leaves
        while pending:
            value = pending.pop()
            if type(value) in SCALARS or id(value) in holders or id(value) in leaves:
                continue
            stops = self._is_leaf is not None and self._is_leaf(value)
            if stops or (contents := self.contents(value)) is None:
                leaves[id(value)] = value
                continue
            contents = _overridden(contents, overrides.get(id(value)))
            holders[id(value)] = Holder(value, contents)
            if not SCALARS.issuperset(map(type, contents.values())):
                pending += contents.values()
            if is_namespace(value):
                namespaces.append(value)
            elif type(value) is types.FunctionType and self._is_users(value.__globals__):
                self._attributes |= names_in(value.__code__).attributes

    def contents(self, value: Any) -> Contents | None:
        """What the object holds now, or None for a leaf."""
        cls = type(value)
        if cls is dict:
            return value.copy()
        if cls in SEQUENCES:
            return dict(enumerate(tuple(value)))
        if cls is types.CellType:
            return _cell_contents(value)
        if cls is types.FunctionType:
            return self._of_function(value)
        if cls in PARTS:
            return {Attribute(name): getattr(value, name) for name in PARTS[cls]}
        if issubclass(cls, types.ModuleType):
            return self._of_module(value)
        return self._of_class(value) if issubclass(cls, type) else self._of_instance(value)

    def globals_of(self, function: types.FunctionType) -> Collection[str]:
        """The globals that count as contents of a function, whether or not they are set."""
        return names_in(function.__code__).globals if self._is_users(function.__globals__) else ()

    def assigned_variables(self) -> set[tuple[int, Hashable]]:
        """Those that reached code assigns to: `(id(globals), name)` or `(id(cell), 0)`."""
        found: set[tuple[int, Hashable]] = set()
        for function, _ in self.holders.values():
            if type(function) is types.FunctionType:
                code, scope = function.__code__, id(function.__globals__)
                names = names_in(code)
                own = names.assigned_globals.intersection(self.globals_of(function))
                cells = zip(function.__closure__ or (), code.co_freevars, strict=True)
                found.update((scope, name) for name in own)
                found.update((id(cell), 0) for cell, name in cells if name in names.assigned_cells)
        return found

    def _of_function(self, function: types.FunctionType) -> Contents:
        """Its cells by number, and its globals by name."""
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        found: Contents = {i: cell for i, (cell, name) in enumerate(cells) if name != "__class__"}
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            found[Attribute(name)] = getattr(function, name)
        scope = function.__globals__
        return found | {name: scope[name] for name in self.globals_of(function) if name in scope}

    def _of_module(self, module: types.ModuleType) -> Contents | None:
        scope = vars(module)
        if _is_infrastructure(scope.get("__name__", "")):
            return None
        return {name: scope[name] for name in self._attributes.intersection(scope)}

    def _of_class(self, cls: type) -> Contents | None:
        """Its attributes by name, and its bases, which hold the inherited ones, by number."""
        if not self._is_users_class(cls):
            return None
        scope, bases = vars(cls), cls.__bases__
        found: Contents = dict(enumerate(bases))
        for name, each in list(scope.items()):
            # Python calls the special methods, and a library calls those that override its own.
            implied = type(each) is types.FunctionType and (
                name.startswith("__") or any(hasattr(base, name) for base in bases)
            )
            if implied or (name in self._attributes and not name.startswith("__")):
                found[name] = each
        return found

    def _of_instance(self, value: Any) -> Contents | None:
        cls = type(value)
        if cls not in self._slots:
            self._slots[cls] = _slots_of(cls) if _can_enter(value) else None
        if (slots := self._slots[cls]) is None:
            return None
        found: Contents = {CLASS: cls}
        if issubclass(cls, _CONTAINERS):  # as it is stored, whichever methods its class overrides
            base: Any = builtin_base(cls)
            found |= base.items(value) if issubclass(cls, dict) else enumerate(base.__iter__(value))
        for slot in slots:
            try:
                found[Attribute(slot.__name__)] = slot.__get__(value)
            except AttributeError:  # not assigned
                continue
        if issubclass(cls, types.SimpleNamespace):  # its `__dict__` cannot be replaced by a copy
            found |= {Attribute(name): each for name, each in vars(value).copy().items()}
        elif cls.__dictoffset__ and cls is not collections.OrderedDict:
            found[DICT] = object.__getattribute__(value, "__dict__")
            if has_resource(value) and not self._is_users_class(cls):
                return None
        return found

    def _is_users_class(self, cls: type) -> bool:
        module = sys.modules.get(module_name(cls))
        scope = {"__name__": module_name(cls)} if module is None else vars(module)
        return not is_builtin(cls) and self._is_users(scope)

    def _is_users(self, scope: Mapping[str, Any]) -> bool:
        """Whether these are the globals of the user's own code, and not of a library."""
        name, file = scope.get("__name__", ""), scope.get("__file__") or ""
        installed = "site-packages" in file or "dist-packages" in file
        is_own = name.partition(".")[0] == self._own_package
        return not _is_infrastructure(name) and (is_own or not installed)


ABSENT = object()


def is_namespace(value: object) -> bool:
    """Whether this is a module or a class."""
    return issubclass(type(value), type | types.ModuleType)


def is_code(value: object) -> bool:
    """Whether this is a module, a class or a plain function, none of which a copy ever copies."""
    return is_namespace(value) or type(value) is types.FunctionType


def has_resource(instance: object) -> bool:
    """Whether an instance with a `__dict__` has a lock, a thread, a file or a socket in it."""
    own = object.__getattribute__(instance, "__dict__")
    return any(issubclass(type(x), _RESOURCES) for x in list(dict.values(own)))


def builtin_base(cls: type) -> type:
    """The nearest class that is written in C, which decides how an instance is stored."""
    for base in cls.__mro__:  # an extension's class may be mutable, but has its own constructor
        if is_builtin(base) or type(vars(base).get("__new__")) is types.BuiltinFunctionType:
            break
    return base


def write(holder: Any, old: Contents, new: Contents) -> None:
    """Change a holder that has the contents `old`, so that it has `new`. No method of its runs."""
    keys = differences(old, new)
    is_container = issubclass(type(holder), _CONTAINERS)
    if is_container and not issubclass(type(holder), tuple):
        _write_items(holder, old, new)
    for key in keys:
        value = new.get(key, ABSENT)
        if type(key) is Attribute:
            _write_attribute(object, holder, key.name, value)
        elif type(holder) is types.CellType:
            _write_attribute(object, holder, "cell_contents", value)
        elif type(key) is str and isinstance(holder, type):
            _write_attribute(type, holder, key, value)
        elif type(key) is str and not is_container:
            scope = holder.__globals__ if type(holder) is types.FunctionType else vars(holder)
            scope.pop(key, None) if value is ABSENT else scope.update({key: value})


def differences(old: Contents, new: Contents) -> list[Hashable]:
    """The keys under which two contents do not have the very same object."""
    changed = [key for key, value in old.items() if new.get(key, ABSENT) is not value]
    return changed + [key for key in new if key not in old]


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    variables, attributes, stored_globals, stored_cells = set(), set(), set(), set()
    for each in dis.get_instructions(code):
        if each.opname.endswith("_GLOBAL"):
            variables.add(each.argval)
        elif type(each.argval) is str and ("ATTR" in each.opname or each.opname in _NAMING):
            attributes.add(each.argval)
        if each.opname == "STORE_GLOBAL":
            stored_globals.add(each.argval)
        elif each.opname == "STORE_DEREF":
            stored_cells.add(each.argval)
    inner = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    columns = zip((variables, attributes, stored_globals, stored_cells), *inner, strict=True)
    return Names(*(frozenset().union(*column) for column in columns))


_NAMING = ("LOAD_METHOD", "LOAD_CONST", "IMPORT_FROM")


def _overridden(contents: Contents, overrides: Contents | None) -> Contents:
    if not overrides:
        return contents
    return {key: value for key, value in (contents | overrides).items() if value is not ABSENT}


def _cell_contents(cell: types.CellType) -> Contents:
    try:
        return {0: cell.cell_contents}
    except ValueError:  # not assigned
        return {}


def _write_items(container: Any, old: Contents, new: Contents) -> None:
    before, items = ({k: x for k, x in c.items() if type(k) is not Attribute} for c in (old, new))
    if list(before) == list(items) and not differences(before, items):
        return
    base: Any = builtin_base(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items.values())


def _write_attribute(base: Any, holder: object, name: str, value: object) -> None:
    if value is ABSENT:
        base.__delattr__(holder, name)
    else:
        base.__setattr__(holder, name, value)


def _slots_of(cls: type) -> list[Any]:
    members = (each for base in cls.__mro__ for each in vars(base).values())
    slots = (each for each in members if type(each) is types.MemberDescriptorType)
    return [each for each in slots if each.__name__ not in ("__dict__", "__weakref__")]


def _can_enter(value: object) -> bool:
    """Whether an instance is plain Python data, as all of its class then are."""
    cls, package = type(value), module_name(type(value)).partition(".")[0]
    base = builtin_base(cls)
    if not (base in (object, types.SimpleNamespace) or issubclass(base, _CONTAINERS)):
        return False
    if cls is object or package == "gradbridge" or registry.adapter_of(value) is not None:
        return False
    if package in sys.stdlib_module_names:
        return package in _DATA_MODULES
    return not any(x.opaque_objects and x.name == package for x in registry.in_use())


def _is_infrastructure(module: str) -> bool:
    """Whether a module is part of Python, of gradbridge or of an array library."""
    package = module.partition(".")[0]
    ours = package in ("gradbridge", "numpy") or package in registry.BUILT_IN
    return ours or package in sys.stdlib_module_names


def _package_of(value: Any) -> str:
    while type(value) in (functools.partial, types.MethodType):
        value = value.func if type(value) is functools.partial else value.__func__
    module = value.__module__ if type(value) is types.FunctionType else module_name(type(value))
    return (module or "").partition(".")[0]

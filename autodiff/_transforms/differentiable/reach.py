"""Whose code is whose, and what an object reaches: its parts, its closure, the globals it names."""

import contextlib
import functools
import gc
import itertools
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType

import numpy as np

from gradbridge.adapters._contract import registry
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.buffers import Value, read
from gradbridge.autodiff._transforms.differentiable.source import nested

ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), range, np.float64, np.int64})
_STANDARD = sysconfig.get_path("stdlib") + os.sep
# Python code of NumPy's that starts with `np.array`, and so never meets a Tensor's protocols.
_FOLLOWED = ("numpy.polynomial", "numpy.lib._polynomial_impl")
LOOKED_AT = 5000  # objects at most, in a search that may stop short

_Put = Callable[[Value], None]  # replaces one reference
_Reference = tuple[Value, _Put | None]


@functools.cache
def is_library(module: object) -> bool:
    """Whether a module of this name is Python's, ours or an array library's: never rewritten."""
    package = str(module).partition(".")[0]
    if str(module).startswith(_FOLLOWED):
        return False
    if package in sys.stdlib_module_names:  # or a user's module of the same name
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(_STANDARD)
    return package in ("gradbridge", "numpy", "scipy", "matplotlib", *registry.BUILT_IN)


def is_users(function: object) -> bool:
    return type(function) is FunctionType and not is_library(function.__globals__.get("__name__"))


def is_users_callable(value: Value) -> bool:
    """Whether calling this runs a user's function: itself, one that it wraps, or its `__call__`."""
    if isinstance(value, type) or not callable(value):
        return False
    if isinstance(value, functools.partial | MethodType):
        inner = getattr(value, "__wrapped__", None)
        return is_users_callable(
            value.__func__ if type(value) is MethodType else inner or value.func
        )
    if type(value) is FunctionType:
        return is_users(value) or is_users_callable(getattr(value, "__wrapped__", None))
    return is_users(type(value).__call__)


def references(roots: Iterable[Value], *, code: bool = True) -> Iterator[_Reference]:
    """Each reference that can be reached, nearest first. `code` includes classes and globals."""
    pending, seen = deque(roots), {}
    while pending:
        holder = pending.popleft()
        if type(holder) in ATOMS or id(holder) in seen:
            continue
        seen[id(holder)] = holder
        for value, put in _parts(holder, code):
            if type(value) not in ATOMS:
                yield value, put
                pending.append(value)


def may_reach_tensor(*roots: Value) -> bool:
    """False only if it is quick to show that there is none."""
    found = enumerate(references([roots]))
    return any(type(value) is Tensor or count > 1000 for count, (value, _) in found)


def replace_buffers(found: Iterable[_Reference]) -> list[tuple[_Put, Value, Value]]:
    """Put each buffer's Tensor in the place of its plain aliases. Returns what was done."""
    return replace(found, read)


def replace(
    found: Iterable[_Reference], function: Callable[[Value], Value]
) -> list[tuple[_Put, Value, Value]]:
    """Point each reference at the function's result, with its old and new value in the list."""
    done = []
    for value, put in found:
        if put is not None and (new := _through_tuples(function, value)) is not value:
            put(new)
            done.append((put, value, new))
    return done


@contextlib.contextmanager
def lent(*roots: Value) -> Iterator[None]:
    """Code that is not followed finds Tensors, which defend themselves, in place of buffers."""
    done = replace_buffers(itertools.islice(references(roots), LOOKED_AT))
    try:
        yield
    finally:
        # The code may have moved them, as a sort does.
        originals = {id(new): old for _, old, new in done}
        found = references(roots) if done else iter(())
        for value, put in itertools.islice(found, 2 * LOOKED_AT):
            if put is not None and id(value) in originals:
                put(originals[id(value)])


def _through_tuples(function: Callable[[Value], Value], value: Value) -> Value:
    if not isinstance(value, tuple):
        return function(value)
    items = [_through_tuples(function, each) for each in value]
    same = all(new is old for new, old in zip(items, value, strict=True))
    return value if same else tuple.__new__(type(value), items)


def _parts(holder: Value, code: bool) -> Iterator[_Reference]:
    kind = type(holder)
    if kind is Tensor or issubclass(kind, ModuleType | CodeType | np.generic | np.dtype):
        return
    if issubclass(kind, np.ndarray):
        if holder.dtype.kind == "O":
            yield from _items(holder, np.ndindex(holder.shape))
    elif kind is FunctionType:
        yield from _of_function(holder, code)
    elif kind is CellType:
        for value in gc.get_referents(holder):
            yield value, functools.partial(setattr, holder, "cell_contents")
    elif issubclass(kind, type):
        if code and not is_library(holder.__module__):
            yield from ((base, None) for base in holder.__bases__)
            for name, value in list(vars(holder).items()):
                yield value, functools.partial(setattr, holder, name)
    elif kind is dict:
        yield from _items(holder, holder)
    elif kind in (list, deque):
        if not ATOMS.issuperset(map(type, holder)):
            yield from _items(holder, range(len(holder)))
    elif isinstance(holder, functools.partial) or not _is_closed(holder):
        yield from _of_instance(holder, kind)


def _is_closed(holder: Value) -> bool:
    """Our own objects and other libraries' arrays have no part that is the user's to reach."""
    ours = str(type(holder).__module__).startswith("gradbridge.")
    return ours or registry.adapter_of(holder) is not None


def _items(holder: Value, keys: Iterable[Value]) -> Iterator[_Reference]:
    for key in list(keys):
        with contextlib.suppress(LookupError):  # another thread has taken it out
            yield holder[key], functools.partial(holder.__setitem__, key)


def _of_instance(holder: Value, kind: type) -> Iterator[_Reference]:
    if kind.__dictoffset__:
        with contextlib.suppress(AttributeError):
            yield object.__getattribute__(holder, "__dict__"), None
    if issubclass(kind, dict | list):
        yield from _items(holder, holder if issubclass(kind, dict) else range(len(holder)))
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            yield slot.__get__(holder), functools.partial(slot.__set__, holder)
    yield from ((each, None) for each in gc.get_referents(holder))


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[MemberDescriptorType]:
    declared = (vars(each).values() for each in kind.__mro__ if "__slots__" in vars(each))
    return [x for x in itertools.chain(*declared) if type(x) is MemberDescriptorType]


def _of_function(function: FunctionType, code: bool) -> Iterator[_Reference]:
    yield from ((cell, None) for cell in function.__closure__ or ())
    yield function.__defaults__, functools.partial(setattr, function, "__defaults__")
    yield function.__kwdefaults__, None
    yield function.__dict__, None
    if code and is_users(function):
        names = {name for each in nested(function.__code__) for name in each.co_names}
        yield from named(function.__globals__, names)


def named(namespace: dict[str, Value], names: set[str]) -> Iterator[_Reference]:
    """These names of a namespace, and of the user's modules among them."""
    spaces = [namespace]
    for space in spaces:
        for value, put in _items(space, names & space.keys()):
            yield value, put
            module = isinstance(value, ModuleType) and not is_library(value.__name__)
            if module and not any(vars(value) is each for each in spaces):
                spaces.append(value.__dict__)

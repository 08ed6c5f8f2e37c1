"""Special methods and descriptors. Python would call them unfollowed, so they are called here."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from types import FunctionType, GeneratorType

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import caches, refusals, source
from gradbridge.autodiff._transforms.differentiable.calls import callee
from gradbridge.autodiff._transforms.differentiable.packages import Treatment, treatment
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import (
    ATOMS,
    element,
    over_numpy,
    plain,
    referent,
)
from gradbridge.autodiff._writes.buffers import read

MISSING: Value = object()
BUILT_IN = ATOMS | {list, tuple, dict, set, frozenset, deque, slice}

# The special methods that take no operand, or only the arguments of a statement or a builtin.
_PROTOCOLS = """
    abs aenter aexit aiter anext await bool bytes ceil complex contains enter exit float floor
    format getitem hash index int iter len next repr reversed round str trunc
"""
# The compiled iterators that read another iterable, or call a function, at each step.
LAZY_ITERATORS: frozenset[type] = frozenset(
    {
        *(zip, map, filter, enumerate, reversed, type(iter(np.empty(0))), type(iter(int, 0))),
        *(itertools.accumulate, itertools.chain, itertools.compress, itertools.cycle),
        *(itertools.dropwhile, itertools.filterfalse, itertools.groupby, itertools.islice),
        *(itertools.pairwise, itertools.starmap, itertools.takewhile, itertools.zip_longest),
        *(type(itertools.tee(())[0]), getattr(itertools, "batched", zip)),  # new in Python 3.12
    }
)
_READERS = {memoryview, GeneratorType, *LAZY_ITERATORS}  # built in, yet they may read arrays
_TRUSTED = Treatment.GRADBRIDGE, Treatment.PASS_THROUGH, Treatment.SCHEDULER
_GIVE_ITERATORS = {"__iter__", "__reversed__", "__aiter__", "__await__", "__anext__"}


def lookup(kind: type, name: str, default: object = None) -> Value:
    """What a class or its bases have under this name. No descriptor is run."""
    for each in kind.__mro__:
        if name in each.__dict__:
            return each.__dict__[name]
    return default


def bind(found: Value, instance: Value, kind: type) -> Value:
    """What a class's attribute gives for an instance, or for the class if `instance` is None."""
    if (getter := lookup(found_type := type(found), "__get__")) is None:
        return found
    if found_type is property and instance is not None and found.fget is not None:
        return callee(found.fget)(instance)
    if found_type is not FunctionType and is_followed(getter):
        return callee(getter)(found, instance, kind)
    if isinstance(found, property) and instance is not None and found.fget is not None:
        return callee(found.fget)(instance)
    if (
        found_type.__name__ == "CachedProperty" and instance is not None
    ):  # pandas', which is compiled
        getter = functools.wraps(found.fget)(lambda self: callee(found.fget)(self))
        return found_type(getter).__get__(instance, kind)
    return getter(found, instance, kind)


def is_followed(method: object) -> bool:
    """Whether this is a Python function that would run rewritten."""
    if type(method) is not FunctionType:
        return False
    return treatment(method.__globals__.get("__name__")) is Treatment.FOLLOWED


def invoke(instance: object, name: str, /, *args: object, **kwargs: object) -> Value:
    """Call a special method, which Python looks up on the class."""
    method = lookup(kind := type(instance := referent(instance)), name)
    if is_followed(method):
        return callee(method)(instance, *args, **kwargs)
    return callee(bind(method, instance, kind))(*args, **kwargs)


class Proxy:
    """Stands for an object where Python calls its special methods, and follows those.

    Each class gets a subclass with just the methods that it has. So Python itself still chooses
    between them, as it does between `__bool__` and `__len__`, and raises its own errors.
    """

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target


def proxied(value: Value) -> Value:
    """The value for a statement or a builtin: in a `Proxy`, if it has methods to follow."""
    kind = type(value)
    if kind in BUILT_IN:
        return value
    if kind is GeneratorType and is_followed_generator(value):
        return value
    if kind is Tensor:
        caches.check_distance(value)
        return value
    proxy = _proxy_class(kind)  # type: ignore[arg-type]
    return value if proxy is None else proxy(value)


def is_followed_generator(generator: GeneratorType) -> bool:
    """Whether a generator's code is rewritten, or makes no numbers, or has ended."""
    if source.is_rewritten(generator.gi_code) or generator.gi_frame is None:
        return True
    return treatment(generator.gi_frame.f_globals.get("__name__")) in _TRUSTED


def unproxied(value: Value) -> Value:
    return value.target if issubclass(type(value), Proxy) else value


@functools.lru_cache(maxsize=1024)
def _proxy_class(kind: type) -> type | None:
    """The `Proxy` for a class. None for a built-in class that only hands out what it holds."""
    if kind.__module__ in ("builtins", "itertools") and kind not in _READERS:
        return None
    methods: dict[str, Value] = {"__slots__": ()}
    for name in map("__{}__".format, _PROTOCOLS.split()):
        if (method := lookup(kind, name, MISSING)) is not MISSING:
            methods[name] = None if method is None else _forwarding(name)
    if kind is GeneratorType:  # for `yield from`
        methods |= {name: _forwarding(name) for name in ("send", "throw", "close")}
    return type(kind.__name__, (Proxy,), methods)


def _forwarding(name: str) -> Function:
    def method(self: Proxy, *args: Value) -> Value:
        result = invoke(self.target, name, *args)
        if name == "__exit__" and refusals.refusal_in(args[1]):
            return False  # as for an `except` clause
        if name in _GIVE_ITERATORS:
            return self if result is self.target else proxied(result)
        return plain(result) if name in ("__bool__", "__index__", "__int__") else result

    return method


def iterated(value: Value) -> Value:
    """What to iterate over in the place of `value`."""
    if (kind := type(value)) is Tensor:
        if not value.ndim:
            iter(plain(value))  # raises Python's own error
        return value if over_numpy(value) else _rows(value)
    if kind is np.ndarray:
        return _rows(value) if value.ndim and value.dtype.kind in "fc" else value
    return proxied(value)


def _rows(array: Value) -> Iterator[Value]:
    """A plain array may become a buffer while its loop is running."""
    for index in range(len(array)):
        yield element(now, index) if type(now := read(array)) is Tensor else array[index]

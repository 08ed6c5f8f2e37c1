"""Stand-ins for Python's builtins, which would call the user's special methods unfollowed.

`iteration.py`, `containers.py` and `numbers.py` have the builtins of those subjects.
"""

import collections
import functools
import itertools
import operator
import sys
import warnings
from collections import deque
from collections.abc import Iterable
from types import (
    CellType,
    CoroutineType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
)

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import boundary, items, keys, source
from gradbridge.autodiff._transforms.differentiable.attributes import attribute
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_OWNER,
    BY_TYPE,
    STAND_INS,
    callee,
    stands_in_for,
)
from gradbridge.autodiff._transforms.differentiable.classes import (
    is_followed_generator,
    iterated,
    proxied,
)
from gradbridge.autodiff._transforms.differentiable.containers import ATTRIBUTE_METHODS
from gradbridge.autodiff._transforms.differentiable.iteration import UNMARKED
from gradbridge.autodiff._transforms.differentiable.operators import (
    BINARY,
    SPECIAL_METHODS,
    compare,
)
from gradbridge.autodiff._transforms.differentiable.session import BoundMethod, Value
from gradbridge.autodiff._transforms.differentiable.values import ATOMS, plain, type_of, values_of

# These read their caller's frame, or never look at the values that they are given.
STAND_INS.update(
    (each, each)
    for each in (
        *(super, locals, globals, vars, dir, warnings.warn, sys._getframe, breakpoint),
        *(
            id,
            callable,
            slice,
            issubclass,
            property,
            classmethod,
            staticmethod,
            object,
            object.__new__,
        ),
        *(functools.partial, MethodType, FunctionType, MappingProxyType, itertools.repeat),
        *(operator.is_, operator.is_not, operator.attrgetter, operator.itemgetter, type.__new__),
        *(operator.methodcaller, list.__new__, dict.__new__, set.__new__, deque.__new__),
        *(BaseException.__new__, Exception.__new__, functools.partial.__new__),
    )
)


def _evaluating(original: Function) -> Function:
    """`eval` or `exec`. A text is source, and so it is rewritten."""

    def evaluate(code: Value, /, *namespaces: Value, **named: Value) -> Value:
        frame = sys._getframe(1)
        given = dict(zip(("globals", "locals"), namespaces, strict=False)) | named
        if (outer := given.get("globals")) is None:
            outer, inner = frame.f_globals, frame.f_locals
        else:
            inner = outer
        inner = inner if given.get("locals") is None else given["locals"]
        if isinstance(code, str | bytes):
            return original(source.of_text(code, original.__name__), outer, inner)
        known, names = collections.ChainMap(inner, outer), getattr(code, "co_names", ())
        boundary.check_no_buffer(original, [known[name] for name in names if name in known])
        return original(code, outer, inner)

    return evaluate


STAND_INS.update({eval: _evaluating(eval), exec: _evaluating(exec)})


# What a value is


@stands_in_for(isinstance)
def _isinstance(original: Function, value: object, kinds: object) -> bool:
    if type(value) is not Tensor:
        return original(value, kinds)
    asked = kinds if type(kinds) is tuple else getattr(kinds, "__args__", [kinds])
    return Tensor in asked or original(plain(value), kinds)


@stands_in_for(type)
def _type(original: Function, /, *args: object, **kwargs: object) -> type:
    if len(args) != 1:
        return original(*args, **kwargs)
    return UNMARKED.get(kind := type_of(*args), kind)


@stands_in_for(len, next, aiter, anext, operator.length_hint)
def _by_protocol(original: Function, value: object, /, *args: object) -> Value:
    return original(plain(value) if type(value) is Tensor else proxied(value), *args)


@stands_in_for(hash)
def _hash(original: Function, value: object) -> int:
    return keys.digest(value, original(proxied(values_of(value))))


# Text


def printable(value: object) -> Value:
    """What to turn into text in the place of `value`."""
    if type(value) in ATOMS:
        return value
    if (values := values_of(value)) is not value:
        return _Printable(value, values)
    return value if type(value) is np.ndarray else proxied(value)


class _Printable:
    """Tracked values as text, which may become the key of a cache."""

    def __init__(self, source: object, values: Iterable[Value]) -> None:
        self._source, self._values = source, values

    def __format__(self, spec: str) -> str:
        return keys.digest(self._source, format(self._values, spec))

    def __str__(self) -> str:
        return keys.digest(self._source, str(self._values))

    def __repr__(self) -> str:
        return keys.digest(self._source, repr(self._values))


@stands_in_for(print, str, repr, ascii, format)
def _as_text(original: Function, /, *args: object, **kwargs: object) -> Value:
    return original(*map(printable, args), **kwargs)


def _for_text_method(method: BoundMethod) -> Function:
    if method.__name__ == "join":
        return lambda parts: method(iterated(parts))
    return lambda *args, **kwargs: method(*values_of(args), **values_of(kwargs))


# The methods of other built-in classes


def _for_pass_through_method(method: BoundMethod) -> Function | None:
    return None if method.__name__ in (*ATTRIBUTE_METHODS, "__call__") else method


def _for_number_method(method: Value) -> Function | None:
    """Let `float.__add__` and its kin take a Tensor that stands for a number."""
    if method.__name__ not in SPECIAL_METHODS:
        return _for_pass_through_method(method)

    def call(other: Value, /, *rest: Value) -> Value:
        if (result := method(plain(other), *rest)) is NotImplemented or type(other) is not Tensor:
            return result
        node, form = SPECIAL_METHODS[method.__name__]
        number = method.__objclass__.__pos__(method.__self__)
        operands = (other, number) if form == "r" else (number, other)
        return BINARY[node](*operands) if node in BINARY else compare(node, *operands)

    return call


def _for_generator_method(method: BoundMethod) -> Function | None:
    return method if is_followed_generator(method.__self__) else None


def _for_getter(getter: Value) -> Function:
    """`operator.itemgetter` and its kin, which say what they do when they are pickled."""
    make, arguments = getter.__reduce__()

    def get(value: object) -> Value:
        if type(getter) is operator.methodcaller:
            name, *rest = itertools.chain(getattr(make, "args", ()), arguments)
            return callee(attribute(value, name))(*rest, **getattr(make, "keywords", {}))
        if type(getter) is operator.itemgetter:
            parts = [items.get_item(value, key) for key in arguments]
        else:
            parts = [functools.reduce(attribute, path.split("."), value) for path in arguments]
        return parts[0] if len(parts) == 1 else tuple(parts)

    return get


BY_TYPE.update(
    dict.fromkeys((operator.itemgetter, operator.attrgetter, operator.methodcaller), _for_getter)
)
_PASS_THROUGH = (
    *(int, range, slice, BaseException, CellType, CoroutineType, MappingProxyType),
    *(
        FunctionType,
        MemberDescriptorType,
        classmethod,
        staticmethod,
    ),
    *map(type, (iter([]), iter(()), {}.keys(), {}.values(), {}.items())),
)
BY_OWNER.update(dict.fromkeys((str, bytes), _for_text_method))
BY_OWNER.update(dict.fromkeys(_PASS_THROUGH, _for_pass_through_method))
BY_OWNER.update(dict.fromkeys((float, complex), _for_number_method))
BY_OWNER[GeneratorType] = _for_generator_method

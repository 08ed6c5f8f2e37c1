"""The user's functions among the arguments of a library that is not rewritten."""

import functools
from types import MethodType

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable.classes import is_followed, lookup
from gradbridge.autodiff._transforms.differentiable.running import callback
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.subclasses import as_tensors


def is_user_callable(value: object) -> bool:
    """Whether calling this runs a user's function: itself, one that it wraps, or its `__call__`."""
    if isinstance(value, type) or not callable(value):
        return False
    if isinstance(value, MethodType):
        return is_user_callable(value.__func__)
    if isinstance(value, functools.partial):
        return is_user_callable(getattr(value, "__wrapped__", value.func))
    if is_followed(value) or is_followed(lookup(type(value), "__call__")):
        return True
    return is_user_callable(getattr(value, "__wrapped__", None))


def _given(value: Value) -> Value:
    """An argument for a library, with callbacks that are followed and Tensors for buffers."""
    if type(value) in (list, tuple) and any(map(is_user_callable, value)):
        return type(value)(map(_given, value))
    return callback(value) if is_user_callable(value) else as_tensors(value)


def with_callbacks(function: Function, /, *args: object, **kwargs: object) -> Value:
    """Call a library's function that takes Tensors, and follow the callbacks that it is given."""
    return function(*map(_given, args), **{key: _given(each) for key, each in kwargs.items()})

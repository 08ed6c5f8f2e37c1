"""What rewritten code calls in the place of each callee."""

import contextlib
import functools
import itertools
import logging
import operator
import sys
import threading
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.errors import BridgeError, BridgeTypeError
from gradbridge.adapters._contract.portable import Portable
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _scipy
from gradbridge.autodiff._numpy.pointwise import vectorized
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import (
    classes,
    closures,
    keys,
    numpy_calls,
    reach,
    session,
    source,
)
from gradbridge.autodiff._transforms.differentiable.buffers import SESSION, Value, any_buffers, read
from gradbridge.autodiff._transforms.differentiable.builtin_calls import STAND_INS, rows, type_of
from gradbridge.autodiff._transforms.differentiable.classes import special_method
from gradbridge.autodiff._transforms.differentiable.reach import is_users, is_users_callable
from gradbridge.autodiff._transforms.differentiable.values import (
    each_item,
    holds_tensor,
    plain,
    read_all,
    values_of,
)

_FRAME_READERS = super, locals, globals, vars, dir, eval, exec, warnings.warn, sys._getframe
_BLIND_TO_VALUES = id, range, slice, next, functools.partial
STAND_INS.update({each: each for each in (*_FRAME_READERS, *_BLIND_TO_VALUES, breakpoint)})

_BY_IDENTITY = frozenset({BuiltinMethodType, type, FunctionType, numpy_calls.DISPATCHER})
_CACHED = type(functools.cache(id))
_TRANSFORMS = {"grad", "value_and_grad", "vjp", "jvp", "jacobian", "hessian", "checkpoint"}
_SHALLOW = {"_heapq", "_bisect", "itertools", "random"}  # they look into no item of an argument
_COMPARING_METHODS = {"index", "remove", "count", "extend"}
_KEYED_METHODS = {"add", "discard", "get", "pop", "remove", "setdefault"}
_LOGGING_METHODS = {"debug", "info", "warning", "error", "critical", "log"}


def callee(function: Function) -> Function:
    """The rule for a function, its rewritten form, our stand-in, or else itself with Tensors."""
    current = SESSION.get()
    if current is not None and current.rules:
        with contextlib.suppress(TypeError):  # it has no hash, and so no rule
            if (rule := current.rules.get(function)) is not None:
                return functools.partial(unfollowed, rule)
    kind = type(function)
    if kind is FunctionType and is_users(function):
        return source.rewritten(function) or functools.partial(_unreadable, function)
    if kind in _BY_IDENTITY and (stand_in := STAND_INS.get(function)) is not None:
        return stand_in
    if kind is np.ufunc and getattr(np, function.__name__, None) is function:
        return functools.partial(numpy_calls.ufunc_call, function)
    if kind is numpy_calls.DISPATCHER:
        return functools.partial(numpy_calls.call, function)
    if (kind is MethodType or kind is BuiltinMethodType) and (found := _for_method(function)):
        return found
    if type(function) is MethodWrapperType and type(function.__self__) is np.ndarray:
        return _for_special_method(function)
    return _for_object(function)


def _for_special_method(method: Value) -> Function:
    """One of a plain array's, such as the `u.__getitem__` that serves as a sort's key."""
    owner, name = method.__self__, method.__name__
    if hasattr(operator, name) and (stand_in := STAND_INS.get(getattr(operator, name))):
        return functools.partial(stand_in, owner)
    return lambda *args: getattr(read(owner), name)(*read_all(args))


def _for_method(method: Value) -> Function | None:
    owner, name = method.__self__, getattr(method, "__name__", "")
    if type(owner) is Tensor or isinstance(owner, np.ndarray | np.generic):
        return functools.partial(numpy_calls.method, method)
    if type(method) is MethodType and is_users_callable(method.__func__):
        return MethodType(callee(method.__func__), owner)
    if isinstance(owner, dict | set) and name in _KEYED_METHODS:
        return functools.partial(_by_key, method)
    if isinstance(owner, list) and name == "sort":
        return functools.partial(_with_key, functools.partial(unfollowed, method))
    if type(owner) is _CACHED and name == "cache_clear":
        return functools.partial(_clear_cache, owner)
    if isinstance(owner, list | dict | set | deque) and name not in _COMPARING_METHODS:
        return method
    if isinstance(owner, np.ufunc | np.random.Generator | np.random.RandomState):
        return functools.partial(numpy_calls.call, method)
    if type(owner) is str:
        return lambda *args, **kwargs: method(*values_of(args), **values_of(kwargs))
    if isinstance(owner, logging.Logger) and name in _LOGGING_METHODS:
        return lambda *args, stacklevel=1, **kwargs: method(
            *values_of(args), stacklevel=stacklevel + 1, **kwargs
        )
    if isinstance(owner, ThreadPoolExecutor):
        return functools.partial(_with_callbacks, functools.partial(_in_pool, method))
    if isinstance(owner, threading.Thread) and name == "start":
        owner.run = _reporting(owner.run)  # type: ignore[method-assign]
    return None


def _in_pool(method: Function, /, *args: Value, **kwargs: Value) -> Value:
    return method(*(_reporting(x) if callable(x) else x for x in args[:1]), *args[1:], **kwargs)


def _reporting(task: Function) -> Function:
    """A thread's error need reach nobody. The plain call has none of ours, so those must."""
    failures = current.failures if (current := SESSION.get()) else []

    def reporting(*args: Value, **kwargs: Value) -> Value:
        try:
            return task(*args, **kwargs)
        except Exception as error:
            failures.extend(x for x in (error, error.__cause__) if isinstance(x, BridgeError))
            raise

    return reporting


def _with_key(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    if kwargs.get("key") is not None:
        kwargs["key"] = callee(kwargs["key"])
    return function(*args, **kwargs)


def _by_key(method: Value, /, *args: Value, **kwargs: Value) -> Value:
    if args:
        keys.check_key(method.__self__, args[0])
    return method(*args, **kwargs)


def _for_object(function: Value) -> Function:
    kind, package = type(function), _package(function)
    if kind is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if kind is Portable:
        return _for_ours(function)
    if _scipy.belongs(function):
        return functools.partial(_with_callbacks, _scipy.replacement(function))
    if kind is _CACHED and is_users_callable(function.__wrapped__):
        return functools.partial(_cached, function)
    if kind is np.vectorize:
        return functools.partial(_vectorized, function)
    if is_users(special := special_method(function, "__call__")):
        return MethodType(callee(special), function)
    if isinstance(function, type) and classes.has_users_code(function):
        return functools.partial(classes.construct, callee, function)
    if kind is FunctionType and is_users_callable(getattr(function, "__wrapped__", None)):
        return _for_wrapper(function)
    if kind is np.ufunc or package == "numpy" or function is np.ndarray.__new__:
        return functools.partial(numpy_calls.call, function)
    if package == "gradbridge" and getattr(function, "__name__", "") in _TRANSFORMS:
        return functools.partial(_transformed, function)
    if package == "matplotlib":
        return functools.partial(_drawing, function)
    if package in _SHALLOW:
        loops = package == "itertools" and function is not itertools.repeat
        return lambda *args, **kwargs: _with_key(
            function, *map(rows if loops else read, args), **kwargs
        )
    if package == "heapq":
        return functools.partial(_with_key, functools.partial(unfollowed, function))
    return functools.partial(unfollowed, function) if callable(function) else function


def _for_ours(function: Portable) -> Function:
    """What `gb.grad` or its kin has made is made again, around a function that is followed."""
    make, (fn, *args), options = function._recipe
    if make.__module__.startswith(__package__):
        return function
    if getattr(make, "__name__", "") in _TRANSFORMS:
        return functools.partial(_transformed, make(callback(fn), *args, **options))
    return functools.partial(unfollowed, function)


def _for_wrapper(wrapper: Value) -> Function:
    """A library's wrapper of a user's function, such as `np.errstate` makes."""
    if hasattr(wrapper, "dispatch") and hasattr(wrapper, "registry"):  # functools.singledispatch
        return lambda x, *args, **kwargs: callee(wrapper.dispatch(type_of(x)))(x, *args, **kwargs)
    return functools.partial(unfollowed, closures.around(wrapper, callee(wrapper.__wrapped__)))


def _package(function: Value) -> str:
    module = getattr(function, "__module__", None) or type(function).__module__
    return str(module).partition(".")[0]


def callback(function: Function) -> Function:
    """The function, to be followed whenever and wherever a library calls it: in backward too."""

    def bound(function: Function) -> Function:
        @functools.wraps(function)
        def followed(*args: Value, **kwargs: Value) -> Value:
            return session.run(callee, function, args, kwargs, {}, outer)

        followed.frozen = lambda: bound(closures.frozen(function, {}))  # type: ignore[attr-defined]
        return followed

    outer = SESSION.get()
    return bound(function)


def unfollowed(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """Call code as it is. Wherever it could meet a buffer, it meets a Tensor."""
    try:
        if not any_buffers():
            return function(*args, **kwargs)
        with reach.lent(function, given := list(args), kwargs):
            return function(*given, **kwargs)
    except TypeError as error:  # as a refusal, it cannot send a handler down another path
        if type(error) is not TypeError or "Tensor" not in str(error):
            raise
        name = getattr(function, "__name__", type(function).__name__)
        raise BridgeTypeError(
            f"{name} does not take a tracked value ({error}), and gb.differentiable cannot follow "
            "it. Give it a derivative with rules=, or call detach() if no gradient is wanted."
        ) from error


def _unreadable(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    try:
        return unfollowed(function, *args, **kwargs)
    except (BridgeTypeError, ValueError) as error:
        if isinstance(error, BridgeTypeError) or isinstance(error.__cause__, BridgeTypeError):
            error.add_note(
                f"gb.differentiable ran {function.__qualname__} as it is, because its source is "
                "missing or has changed. Import it from a file, or give it a derivative in rules=."
            )
        raise


def _with_callbacks(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    def given(value: Value) -> Value:
        if type(value) in (list, tuple) and any(map(is_users_callable, value)):
            return type(value)(map(given, value))
        return callback(value) if is_users_callable(value) else read_all(value)

    return function(*map(given, args), **{key: given(each) for key, each in kwargs.items()})


def _transformed(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """Our transforms take any tree, so a buffer may lie in a dataclass."""

    def opened(value: Value) -> Value:
        leaves, structure = trees.flatten(value)
        tensors = list(map(read, leaves))
        return value if all(map(operator.is_, tensors, leaves)) else structure.unflatten(tensors)

    if any_buffers():
        args, kwargs = tuple(map(opened, args)), {key: opened(x) for key, x in kwargs.items()}
    return _with_callbacks(function, *args, **kwargs)


def _vectorized(settings: np.vectorize, /, *args: Value, **kwargs: Value) -> Value:
    if settings.pyfunc is np._NoValue:  # a decorator with options
        return settings(*args, **kwargs)
    followed = callee(settings.pyfunc)

    def element(*args: Value, **kwargs: Value) -> Value:
        return read_all(followed(*args, **kwargs))

    return vectorized(settings, element, *read_all(args), **read_all(kwargs))


def _cached(function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """The user's cache keeps no Tensor. Calls that are given one have a cache of the session's."""
    current = SESSION.get()
    if current is None or not holds_tensor((args, kwargs)):
        return function(*args, **kwargs)
    if function not in current.caches:
        current.caches[function] = functools.cache(callee(function.__wrapped__))
    return current.caches[function](*args, **kwargs)


def _clear_cache(function: Value) -> None:
    if (current := SESSION.get()) is not None:
        current.caches.pop(function, None)
    function.cache_clear()


def _drawing(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """A plot has no gradient, and may keep what it is given."""

    def kept(value: Value) -> Value:
        return plain(value.detach()) if type(value := read(value)) is Tensor else value

    return function(*each_item(kept, args), **each_item(kept, kwargs))

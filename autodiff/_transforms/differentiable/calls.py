"""What rewritten code calls in the place of each callee.

This module decides what kind of callee it has. The modules that know a kind fill its tables.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _scipy
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import boundary, source, sourceless
from gradbridge.autodiff._transforms.differentiable.boundary import call_unfollowed
from gradbridge.autodiff._transforms.differentiable.destinations import MOVED_BUFFERS, after_refresh
from gradbridge.autodiff._transforms.differentiable.packages import (
    Treatment,
    is_user_module,
    module_of,
    treatment,
)
from gradbridge.autodiff._transforms.differentiable.session import SESSION, BoundMethod, Value
from gradbridge.autodiff._transforms.differentiable.values import read_all

Resolver = Callable[[Value], Function | None]  # gives what to call, or None to leave it to the next

STAND_INS: dict[Function, Function] = {}  # by the function or class that each replaces
BY_TYPE: dict[type, Resolver] = {}  # by the callee's class, or a base of that
BY_OWNER: dict[type, Resolver] = {}  # for compiled methods, by a class of their `self`
GENERATED: list[Resolver] = []  # for functions without source whose meaning is known
BY_TREATMENT: dict[Treatment, Resolver] = {}  # for any other callee, by its module

DISPATCHER = type(np.sum)  # a function of NumPy's that has the `__array_function__` protocol
_WITH_PYTHON_FOLLOWED = Treatment.FOLLOWED, Treatment.NUMPY
# Callees of these classes can be looked up without running a user's `__hash__`.
_HASHED = frozenset({FunctionType, BuiltinFunctionType, type, DISPATCHER, np.ufunc})


def stands_in_for(*originals: Function) -> Callable[[Function], Function]:
    """Declare `stand_in(original, *args, **kwargs)` for each of these functions."""

    def declare(function: Function) -> Function:
        STAND_INS.update({each: functools.partial(function, each) for each in originals})
        return function

    return declare


def resolving_to(stand_in: Function) -> Resolver:
    """The resolver that gives `stand_in(original, *args, **kwargs)` for every callee."""
    return lambda original: functools.partial(stand_in, original)


def callee(function: Function) -> Function:
    """What to call in the place of `function`.

    That is the user's rule for it, a stand-in, or its rewritten form. If there is none of these, it
    is the function itself, behind the checks of `boundary.py`.
    """
    if (session := SESSION.get()) is not None and session.rules and _has_rule(function):
        return functools.partial(_by_rule, function)
    kind = type(function)
    if kind in _HASHED and (stand_in := STAND_INS.get(function)) is not None:
        return stand_in
    if kind is FunctionType:
        how = treatment(function.__globals__.get("__name__"))
        return (
            follow_python(function) if how is Treatment.FOLLOWED else _by_treatment(function, how)
        )
    for each in kind.__mro__:
        if (resolve := BY_TYPE.get(each)) is not None and (found := resolve(function)) is not None:
            return found
    return by_module(function) if callable(function) else function


def follow_python(function: Function) -> Function:
    """The followed form of a Python function, with or without source, whatever its module."""
    found = source.rewritten(function) or next(filter(None, (x(function) for x in GENERATED)), None)
    return found or functools.partial(sourceless.call_following, callee, function)


def by_module(function: Function) -> Function:
    """For a callee of which nothing is known but where it comes from."""
    if _scipy.belongs(function):
        return _by_treatment(function, Treatment.SCIPY)
    if treatment(type(function).__module__) is Treatment.NUMBA:  # it takes its function's module
        return _by_treatment(function, Treatment.NUMBA)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, ModuleType | None):
        return _by_treatment(function, treatment(module_of(function)))
    kind = getattr(function, "__objclass__", owner if isinstance(owner, type) else type(owner))
    return _by_treatment(function, treatment(kind.__module__))


def _by_treatment(function: Function, how: Treatment) -> Function:
    resolve = BY_TREATMENT.get(how)
    return (resolve and resolve(function)) or functools.partial(_opaque, function)


def _for_pass_through(function: Function) -> Function:
    """The function may inspect its caller's frame, so it is wrapped only if a buffer has moved."""
    if not MOVED_BUFFERS:
        return function
    return lambda *args, **kwargs: function(*after_refresh(args), **kwargs)


def _opaque(function: Function, /, *args: object, **kwargs: object) -> Value:
    """Call unfollowed code, and follow the user's functions among its arguments."""

    def given(value: Value) -> Value:
        is_function = type(value) in (FunctionType, MethodType) and is_user_module(module_of(value))
        return FollowedCallback(value) if is_function else value

    return call_unfollowed(
        function, *map(given, args), **{key: given(x) for key, x in kwargs.items()}
    )


class FollowedCallback:
    """A user's function that unfollowed code calls. It returns Tensors in the place of buffers."""

    def __init__(self, function: Function) -> None:
        self._function = functools.update_wrapper(self, function, updated=()).__wrapped__

    def __call__(self, *args: object, **kwargs: object) -> Value:
        result = read_all(callee(self._function)(*args, **kwargs))
        boundary.check_no_buffer(self._function, [result, args, kwargs], trusted=True)
        return result

    def __reduce__(self) -> tuple[Value, ...]:
        """It is unpickled as the function alone."""
        return operator.getitem, ((self._function,), 0)


def _has_rule(function: Function) -> bool:
    if (session := SESSION.get()) is None or not session.rules:
        return False
    try:
        return function in session.rules
    except TypeError:  # it has no hash
        return False


def _by_rule(function: Function, /, *args: object, **kwargs: object) -> Value:
    """Follow the rule, with that rule switched off, so that it can call the original function."""
    session: Value = SESSION.get()
    others = {key: each for key, each in session.rules.items() if key != function}
    token = SESSION.set(replace(session, rules=others))
    try:
        return callee(session.rules[function])(*args, **kwargs)
    finally:
        SESSION.reset(token)


def _for_bound(method: Value) -> Function | None:
    """A method that is written in Python, or in Cython."""
    function = method.__func__
    how = treatment(module_of(function))
    is_rewritten = type(function) is FunctionType and how in _WITH_PYTHON_FOLLOWED
    if is_rewritten or not hasattr(type(function), "__globals__") or _has_rule(function):
        return MethodType(callee(function), method.__self__)
    return _for_compiled(method) or _by_treatment(
        method, Treatment.SCIPY if _scipy.belongs(method) else how
    )


def _for_compiled(method: BoundMethod) -> Function | None:
    for each in type(method.__self__).__mro__:
        if (resolve := BY_OWNER.get(each)) is not None and (found := resolve(method)) is not None:
            return found
    return None


def _for_unbound(descriptor: Value) -> Function:
    """A compiled method that was taken from its class, such as `list.append`."""

    def call(owner: Value, /, *args: Value, **kwargs: Value) -> Value:
        if owner is None:  # to which nothing can be bound
            return descriptor(owner, *args, **kwargs)
        if type(owner) is Tensor and descriptor.__objclass__ is not object:
            return callee(callee(getattr)(owner, descriptor.__name__))(*args, **kwargs)
        return callee(descriptor.__get__(owner, type(owner)))(*args, **kwargs)

    return call


def _for_partial(function: Value) -> Function | None:
    if type(function).__call__ is not functools.partial.__call__:
        return None
    return functools.partial(callee(function.func), *function.args, **function.keywords)


BY_TREATMENT[Treatment.PASS_THROUGH] = _for_pass_through
BY_TYPE.update(
    {
        MethodType: _for_bound,
        BuiltinFunctionType: _for_compiled,
        MethodWrapperType: _for_compiled,
        MethodDescriptorType: _for_unbound,
        WrapperDescriptorType: _for_unbound,
        functools.partial: _for_partial,
        staticmethod: lambda method: callee(method.__func__),
    }
)

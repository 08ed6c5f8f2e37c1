"""Libraries that are not rewritten, but call the user's functions or have a way of their own."""

import contextvars
import functools
import logging
import operator
import sys
import threading
from types import FunctionType

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.errors import BridgeError
from gradbridge.adapters._contract.portable import Portable
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _cupy, _modes
from gradbridge.autodiff._numpy import dispatch
from gradbridge.autodiff._numpy.pointwise import vectorized
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import (
    boundary,
    keys,
    numpy_calls,
    overrides,
    source,
    subclasses,
)
from gradbridge.autodiff._transforms.differentiable.callbacks import (
    is_users_callable,
    with_callbacks,
)
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_OWNER,
    BY_TREATMENT,
    BY_TYPE,
    STAND_INS,
    CalledBack,
    callee,
    rewritten,
    stands_in_for,
)
from gradbridge.autodiff._transforms.differentiable.packages import Treatment, module_of
from gradbridge.autodiff._transforms.differentiable.running import callback
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Value
from gradbridge.autodiff._transforms.differentiable.subclasses import as_array, as_tensors
from gradbridge.autodiff._transforms.differentiable.values import (
    each_item,
    holds_tensor,
    plain,
    read_all,
    stacked,
    values_of,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, read
from gradbridge.autodiff._writes.calls import as_value

_CACHED = type(functools.cache(id))
_TRANSFORMS = {"grad", "value_and_grad", "vjp", "jvp", "jacobian", "hessian", "checkpoint"}


# CuPy


def _cupy_call(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    args, kwargs = read_all((args, kwargs))
    boundary.check(function, [args, kwargs], trusted=True)
    return with_callbacks(_cupy.replacement(function), *args, **kwargs)


# gradbridge itself


def _for_ours(function: Value) -> Function:
    if getattr(function, "__name__", "") in _TRANSFORMS:
        return functools.partial(_transformed, function)

    def call(*args: Value, **kwargs: Value) -> Value:
        result = function(*as_tensors(args), **as_tensors(kwargs))
        # The methods of a tracked sparse matrix are gradbridge's too.
        return subclasses.with_matrix_class(result, (getattr(function, "__self__", None), *args))

    return call


def _for_made_by_us(function: Portable) -> Function:
    """What `gb.grad` or its kin has made is made again, around a function that is followed."""
    make, (fn, *args), options = function._recipe
    if isinstance(make, _modes.Mode):
        return make(lambda *args, **kwargs: callee(fn)(*args, **kwargs))
    if make.__module__.startswith(__package__):
        return function
    if getattr(make, "__name__", "") in _TRANSFORMS:
        return functools.partial(_transformed, make(callback(fn), *args, **options))

    def call(*args: Value, **kwargs: Value) -> Value:
        args, kwargs = as_tensors((args, kwargs))
        boundary.check(function, [function, args, kwargs], trusted=True)
        return function(*args, **kwargs)

    return call


def _transformed(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """Our transforms take any tree, so a buffer may lie in a dataclass."""

    def opened(value: Value) -> Value:
        leaves, structure = trees.flatten(value)
        tensors = list(map(read, leaves))
        return value if all(map(operator.is_, tensors, leaves)) else structure.unflatten(tensors)

    if CLAIMS:
        args, kwargs = tuple(map(opened, args)), {key: opened(x) for key, x in kwargs.items()}
    return with_callbacks(function, *args, **kwargs)


# Threads, logs and plots


def _scheduling(function: Value, /, *args: Value, **kwargs: Value) -> Value:
    if getattr(function, "__func__", None) is threading.Thread.start:
        thread = function.__self__
        if is_users_callable(thread.run):  # a subclass's own
            thread.run = _task(thread.run)
    return function(*map(_task, args), **{key: _task(each) for key, each in kwargs.items()})


def _task(value: Value) -> Value:
    """A thread's error need reach nobody. The plain call has none of ours, so those must."""
    if not callable(value) or isinstance(value, type | threading.Thread):
        return value
    failures, task = session.failures if (session := SESSION.get()) else [], callback(value)

    def reporting(*args: Value, **kwargs: Value) -> Value:
        try:
            return task(*args, **kwargs)
        except BridgeError as error:
            failures.append(error)
            raise

    return reporting


def _for_logger_method(method: Value) -> Function | None:
    if method.__name__ not in ("debug", "info", "warning", "error", "critical", "log"):
        return None
    return lambda *args, stacklevel=1, **kwargs: method(
        *values_of(args), stacklevel=stacklevel + 1, **kwargs
    )


def _drawing(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """A plot has no gradient, and may keep what it is given."""

    def kept(value: Value) -> Value:
        return plain(value.detach()) if type(value := read(value)) is Tensor else value

    return function(*each_item(kept, args), **each_item(kept, kwargs))


# functools.cache


def _cached(function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """The user's cache keeps no Tensor. Calls that are given one have a cache of the session's."""
    if (session := SESSION.get()) is not None and holds_tensor((args, kwargs)):
        if function not in session.memos:
            session.memos[function] = functools.cache(callee(function.__wrapped__))
        return session.memos[function](*args, **kwargs)
    if keys.is_keyed_by_buffer((args, kwargs)):
        return callee(function.__wrapped__)(*args, **kwargs)
    misses = function.cache_info().misses
    result = function(*args, **kwargs)
    if CLAIMS and function.cache_info().misses != misses and _has_numbers(result):
        try:
            boundary.check(function, [function.__wrapped__, args, kwargs])
        except BridgeError:
            function.cache_clear()  # the result has no gradient
            return callee(function.__wrapped__)(*args, **kwargs)
    return result


def _has_numbers(result: Value) -> bool:
    return not isinstance(result, int | str | type | FunctionType | None)


def _for_cache_method(method: Value) -> Function | None:
    if method.__name__ == "cache_clear" and (session := SESSION.get()) is not None:
        session.memos.pop(method.__self__, None)
    return method if method.__name__.startswith("cache_") else None


# Numba


def _for_numba(function: Value) -> Function | None:
    """A function that Numba compiles keeps its Python. That runs if it could meet a gradient."""
    if function is sys.modules["numba"].prange:
        return callee(range)
    if (dtype := subclasses.numba_dtype(function)) is not None:
        return callee(dtype.type)
    python = getattr(getattr(function, "_dispatcher", function), "py_func", None)
    if python is None or getattr(function, "signature", None):  # that of a generalised ufunc
        is_decorator = module_of(function).endswith("decorators")
        return functools.partial(_decorating, function) if is_decorator else None

    def call(*args: Value, **kwargs: Value) -> Value:
        if not holds_tensor(as_tensors((args, kwargs))):
            return function(*args, **kwargs)
        if hasattr(function, "py_func"):
            return callee(python)(*args, **kwargs)
        return _vectorized(np.vectorize(python), *args, **kwargs)

    return call


def _decorating(decorator: Function, /, *args: Value, **kwargs: Value) -> Value:
    given = (source.as_written(x) if type(x) is FunctionType else x for x in args)
    return decorator(*given, **kwargs)


# NumPy's functions that call back


def _vectorized(settings: np.vectorize, /, *args: Value, **kwargs: Value) -> Value:
    if settings.pyfunc is np._NoValue:  # a decorator with options
        return settings(*args, **kwargs)
    followed = callee(settings.pyfunc)

    def element(*args: Value, **kwargs: Value) -> Value:
        return as_tensors(followed(*args, **kwargs))

    return vectorized(settings, element, *read_all(as_array(args)), **read_all(kwargs))


@stands_in_for(np.apply_over_axes, np.fromfunction, np.piecewise, np.polydiv)
def _by_source(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """NumPy's own code fills a plain array with values that may be tracked."""
    return rewritten(getattr(function, "_implementation", function))(*args, **kwargs)


@stands_in_for(np.polyadd, np.polysub, np.polymul, np.polyder, np.polyint, np.polyval)
def _on_polynomials(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """NumPy's own code keeps a `np.poly1d` one."""
    way = _by_source if np.poly1d in map(type, args) else overrides.function_call
    return way(function, *args, **kwargs)


def _along_axis(func1d: Function, axis: int, arr: Value, *args: Value, **kwargs: Value) -> Value:
    """The callback may give Tensors for a plain array, so its results are collected first."""
    arr, followed, results = stacked(read_all(as_array(arr))), callee(func1d), []
    lanes = np.moveaxis(arr, axis, -1)
    for at in np.ndindex(lanes.shape[:-1]):
        results.append(as_value(stacked(as_tensors(followed(lanes[at], *args, **kwargs)))))
    next_result = iter(results).__next__
    given = (lambda _: next_result(), axis, np.asarray(values_of(arr)))
    if holds_tensor(results):
        return dispatch.call(np.apply_along_axis, given, {})
    return np.apply_along_axis(*given)


def _calling(way: Function) -> Function:
    return lambda function: functools.partial(way, function)


STAND_INS[_CACHED] = _CACHED
STAND_INS[np.apply_along_axis] = _along_axis
STAND_INS[np.frompyfunc] = lambda function, /, *args, **kwargs: np.frompyfunc(
    CalledBack(function), *args, **kwargs
)
BY_OWNER[contextvars.Context] = lambda method: (
    functools.partial(with_callbacks, method) if method.__name__ == "run" else method
)
BY_TYPE.update(
    {Portable: _for_made_by_us, _CACHED: _calling(_cached), np.vectorize: _calling(_vectorized)}
)
BY_OWNER.update({logging.Logger: _for_logger_method, _CACHED: _for_cache_method})
BY_OWNER.update(
    dict.fromkeys((np.random.Generator, np.random.RandomState), _calling(numpy_calls.call))
)
BY_TREATMENT.update(
    {
        Treatment.CUPY: _calling(_cupy_call),
        Treatment.OURS: _for_ours,
        Treatment.SCHEDULES: _calling(_scheduling),
        Treatment.PLOTS: _calling(_drawing),
        Treatment.NUMBA: _for_numba,
    }
)

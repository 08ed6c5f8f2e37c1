"""Calls into CuPy, gradbridge, threads, logging and Matplotlib, none of which is rewritten."""

import contextvars
import functools
import logging
import operator
import threading

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.errors import BridgeError
from gradbridge.adapters._contract.portable import Portable
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _cupy, _modes
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import (
    boundary,
    subclasses,
)
from gradbridge.autodiff._transforms.differentiable.callbacks import (
    is_user_callable,
    with_callbacks,
)
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_OWNER,
    BY_TREATMENT,
    BY_TYPE,
    callee,
    resolving_to,
)
from gradbridge.autodiff._transforms.differentiable.packages import Treatment
from gradbridge.autodiff._transforms.differentiable.running import callback
from gradbridge.autodiff._transforms.differentiable.session import SESSION, BoundMethod, Value
from gradbridge.autodiff._transforms.differentiable.subclasses import as_tensors
from gradbridge.autodiff._transforms.differentiable.values import (
    map_nested,
    plain,
    read_all,
    values_of,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, read

_TRANSFORMS = {"grad", "value_and_grad", "vjp", "jvp", "jacobian", "hessian", "checkpoint"}


# CuPy


def _cupy_call(function: Function, /, *args: object, **kwargs: object) -> Value:
    args, kwargs = read_all((args, kwargs))
    boundary.check_no_buffer(function, [args, kwargs], trusted=True)
    return with_callbacks(_cupy.replacement(function), *args, **kwargs)


# gradbridge itself


def _for_gradbridge(function: Function) -> Function:
    if getattr(function, "__name__", "") in _TRANSFORMS:
        return functools.partial(_transformed, function)

    def call(*args: object, **kwargs: object) -> Value:
        result = function(*as_tensors(args), **as_tensors(kwargs))
        # The methods of a tracked sparse matrix are gradbridge's too.
        return subclasses.with_matrix_class(result, (getattr(function, "__self__", None), *args))

    return call


def _for_portable(function: Portable) -> Function:
    """For a function that `gb.grad` or its kin has made. It is rebuilt around a followed one."""
    make, (fn, *args), options = function._recipe
    if isinstance(make, _modes.Mode):
        return make(lambda *args, **kwargs: callee(fn)(*args, **kwargs))
    if make.__module__.startswith(__package__):
        return function
    if getattr(make, "__name__", "") in _TRANSFORMS:
        return functools.partial(_transformed, make(callback(fn), *args, **options))

    def call(*args: object, **kwargs: object) -> Value:
        args, kwargs = as_tensors((args, kwargs))
        boundary.check_no_buffer(function, [function, args, kwargs], trusted=True)
        return function(*args, **kwargs)

    return call


def _transformed(function: Function, /, *args: object, **kwargs: object) -> Value:
    """Our transforms take any tree, so a buffer may lie in a dataclass."""

    def opened(value: object) -> Value:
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
        if is_user_callable(thread.run):  # a subclass's own
            thread.run = _task(thread.run)
    return function(*map(_task, args), **{key: _task(each) for key, each in kwargs.items()})


def _task(value: object) -> Value:
    """Follow a function that a thread will run, and report its refusals, which it may drop."""
    if not callable(value) or isinstance(value, type | threading.Thread):
        return value
    failures, task = session.thread_errors if (session := SESSION.get()) else [], callback(value)

    def reporting(*args: object, **kwargs: object) -> Value:
        try:
            return task(*args, **kwargs)
        except BridgeError as error:
            failures.append(error)
            raise

    return reporting


def _for_logger_method(method: BoundMethod) -> Function | None:
    if method.__name__ not in ("debug", "info", "warning", "error", "critical", "log"):
        return None
    return lambda *args, stacklevel=1, **kwargs: method(
        *values_of(args), stacklevel=stacklevel + 1, **kwargs
    )


def _drawing(function: Function, /, *args: object, **kwargs: object) -> Value:
    """A plot has no gradient, and may keep what it is given."""

    def kept(value: object) -> Value:
        return plain(value.detach()) if type(value := read(value)) is Tensor else value

    return function(*map_nested(kept, args), **map_nested(kept, kwargs))


BY_OWNER[contextvars.Context] = lambda method: (
    functools.partial(with_callbacks, method) if method.__name__ == "run" else method
)
BY_OWNER[logging.Logger] = _for_logger_method
BY_TYPE[Portable] = _for_portable
BY_TREATMENT[Treatment.CUPY] = resolving_to(_cupy_call)
BY_TREATMENT[Treatment.GRADBRIDGE] = _for_gradbridge
BY_TREATMENT[Treatment.SCHEDULER] = resolving_to(_scheduling)
BY_TREATMENT[Treatment.PLOTS] = resolving_to(_drawing)

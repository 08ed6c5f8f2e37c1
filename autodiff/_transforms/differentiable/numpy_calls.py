"""The calls that NumPy's protocols never bring to a Tensor: writes to plain arrays, and lists."""

import contextlib
import functools
import inspect
import sys
from collections import deque

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._numpy import dispatch
from gradbridge.autodiff._scipy import DenseMatrix
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import subclasses
from gradbridge.autodiff._transforms.differentiable.array_methods import METHODS
from gradbridge.autodiff._transforms.differentiable.buffers import Value, read
from gradbridge.autodiff._transforms.differentiable.constructors import CONSTRUCTORS, cast
from gradbridge.autodiff._transforms.differentiable.draws import draw
from gradbridge.autodiff._transforms.differentiable.values import (
    destination,
    each_item,
    holds_tensor,
    is_discrete,
    is_tracked,
    over_numpy,
    plain,
    read_all,
    settled,
    stacked,
    values_of,
)

DISPATCHER = type(np.sum)  # a function that has the protocol
_WRITERS = {np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis}
_SETTLED = frozenset({Tensor, float, int, np.float64})  # none is, or holds, a plain array
_LIKES = {np.zeros_like, np.ones_like, np.empty_like}
_ABOUT_MEMORY = {np.shares_memory, np.may_share_memory, np.can_cast, np.min_scalar_type, np.finfo}


def call(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """A function, ufunc or class of NumPy's, or a method of a ufunc or of a random generator."""
    if args and type(args[0]) is deque and function.__name__ != "shuffle":
        args = (list(args[0]), *args[1:])
    elif args and type(args[0]) is DenseMatrix and function in (np.asarray, np.array, np.ravel):
        args = (args[0].A, *args[1:])
    elif function is np.convolve:  # as np.polymul calls it
        args = tuple(each.coeffs if type(each) is np.poly1d else each for each in args)
    args, kwargs = read_all(args), kwargs and read_all(kwargs)
    if not holds_tensor(args) and not (kwargs and holds_tensor(kwargs)):
        return function(*args, **kwargs)
    if type(function) is not DISPATCHER and subclasses.makes_subclass(function):
        return subclasses.call(function, args, kwargs)
    args, owner = tuple(map(subclasses.unmasked, args)), getattr(function, "__self__", function)
    if isinstance(owner, np.ufunc):
        return _ufunc(function, owner, args, kwargs)
    if isinstance(owner, np.random.Generator | np.random.RandomState):
        return draw(function, args, kwargs)
    if function in _LIKES and args and over_numpy(args[0]):
        return function(plain(args[0]), *args[1:], **kwargs)
    if function in _ABOUT_MEMORY or function.__module__.startswith("numpy.testing"):
        return function(*values_of(args), **values_of(kwargs))
    if function in _WRITERS and args:
        args = (destination(args[0], (args, kwargs)), *read_all(args[1:]))
        if is_discrete(args[0]):
            return function(*values_of(args), **values_of(kwargs))
    if kwargs.get("out") is not None:
        kwargs["out"] = destination(kwargs["out"], args)
        args = read_all(args)  # the output may be an input too
    elif type(function) is DISPATCHER and (at := _place_of_out(function)) < len(args):
        args = read_all((*args[:at], destination(args[at], args), *args[at + 1 :]))
    if function in CONSTRUCTORS:
        result = CONSTRUCTORS[function](*args, **kwargs)
    elif isinstance(function, type) and issubclass(function, np.number | np.bool_):
        result = cast(function, *args, **kwargs)
    elif type(function) is DISPATCHER:
        result = dispatch.array_function(None, function, (), args, kwargs)  # type: ignore[arg-type]
    else:
        result = function(*args, **kwargs)
    return settled(result, args)


@functools.cache
def _place_of_out(function: Function) -> int:
    """Among the arguments that can be given by position."""
    with contextlib.suppress(ValueError):  # it has no signature, or no `out`
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL].index("out")
    return sys.maxsize


def ufunc_call(ufunc: np.ufunc, /, *args: Value, **kwargs: Value) -> Value:
    """`call`, with a short way for the usual arguments."""
    if kwargs or len(args) != ufunc.nin or not _SETTLED.issuperset(map(type, args)):
        return call(ufunc, *args, **kwargs)
    return settled(ufunc(*args), args)


def method(bound: Value, /, *args: Value, **kwargs: Value) -> Value:
    """A method of a Tensor, of a plain array, or of one of NumPy's scalars."""
    array, name = bound.__self__, bound.__name__
    args, kwargs = args and read_all(args), kwargs and read_all(kwargs)
    target = destination(array, args) if name in ("fill", "put") else read(array)
    if kwargs.get("out") is not None:
        kwargs["out"] = destination(kwargs["out"], (target, args))
        target, args = read_all((target, args))
    if type(target) is Tensor:
        if name in ("item", "tolist") or (name in METHODS and over_numpy(target)):
            return settled(METHODS[name](target, *args, **kwargs), (target,))
        bound = bound if target is array else getattr(target, name)
        return settled(bound(*args, **kwargs), (target, *args))
    if name == "astype" and len(args) == 1 and holds_tensor(target):  # an array of objects
        return call(np.array, target, *args)
    if name in ("choose", "clip", "dot", "searchsorted") and holds_tensor((args, kwargs)):
        return call(getattr(np, name), target, *args, **kwargs)
    return bound(*(values_of(args) if name in ("fill", "put") else args), **kwargs)


def _ufunc(function: Function, ufunc: np.ufunc, args: Value, kwargs: dict[str, Value]) -> Value:
    if function is ufunc and len(args) > ufunc.nin:
        args, kwargs["out"] = args[: ufunc.nin], args[ufunc.nin :]
    if function.__name__ == "at":
        args = (destination(args[0], args[2:]), values_of(args[1]), *map(stacked, args[2:]))
        return function(*(args if type(args[0]) is Tensor else values_of(args)))
    args = tuple(map(stacked, args))
    if kwargs.get("out") is not None:
        if is_discrete(kwargs["out"]) or not (is_tracked(args) or holds_tensor(kwargs["out"])):
            return function(*values_of(args), **values_of(kwargs))
        kwargs["out"] = each_item(lambda each: destination(each, args), kwargs["out"])
        args = read_all(args)
    return settled(function(*args, **kwargs), args)

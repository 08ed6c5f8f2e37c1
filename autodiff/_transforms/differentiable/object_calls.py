"""What stands in for the functions that call back: a special method, an operator, an argument."""

import collections
import dataclasses
import functools
import itertools
import operator

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._numpy import dispatch
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import (
    access,
    keys,
    numpy_calls,
    operators,
    source,
)
from gradbridge.autodiff._transforms.differentiable.buffers import Value, read
from gradbridge.autodiff._transforms.differentiable.builtin_calls import STAND_INS, rows
from gradbridge.autodiff._transforms.differentiable.calls import callee, unfollowed
from gradbridge.autodiff._transforms.differentiable.classes import special_method
from gradbridge.autodiff._transforms.differentiable.reach import ATOMS, is_users
from gradbridge.autodiff._transforms.differentiable.values import (
    as_number,
    holds_tensor,
    is_number,
    read_all,
    stacked,
    values_of,
)
from gradbridge.autodiff._writes.calls import as_value

_ARRAY_LIKE = ATOMS | {list, tuple, np.ndarray, Tensor}


def _by_special_method(name: str, otherwise: Function) -> Function:
    def stand_in(*args: Value, **kwargs: Value) -> Value:
        if (
            args
            and type(args[0]) not in ATOMS
            and is_users(method := special_method(args[0], name))
        ):
            return callee(method)(*args, **kwargs)
        return otherwise(*args, **kwargs)

    return stand_in


def _abs(value: Value) -> Value:
    result = abs(read(value))
    return as_number(result) if type(value) not in ATOMS and is_number(value) else result


def _higher_order(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    args = tuple(callee(each) if callable(each) else each for each in args)
    kwargs = {key: callee(each) if callable(each) else each for key, each in kwargs.items()}
    if function not in (min, max, sorted):
        return function(*map(rows, args), **kwargs)
    if all(type(each) in ATOMS or type(each) is Tensor for each in args):
        return function(*args, **kwargs)
    return unfollowed(function, *args, **kwargs)  # it compares whatever they hold


def _reduce(function: Function, items: Value, /, *initial: Value) -> Value:
    return functools.reduce(callee(function), rows(items), *initial)


def _chained(iterables: Value, /) -> Value:
    return itertools.chain.from_iterable(map(rows, rows(iterables)))


def _replaced(instance: Value, /, **changes: Value) -> Value:
    """`dataclasses.replace`, with the class's own code followed."""
    names = {each.name for each in dataclasses.fields(instance) if each.init} - changes.keys()
    return callee(type(instance))(**{name: getattr(instance, name) for name in names}, **changes)


def _by_source(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """NumPy's own code fills a plain array with what a callback returns, which may be tracked."""
    python = getattr(function, "_implementation", function)
    return (source.rewritten(python) or function)(*args, **kwargs)


def _along_axis(func1d: Function, axis: int, arr: Value, *args: Value, **kwargs: Value) -> Value:
    """The callback may give Tensors for a plain array, so its results are collected first."""
    arr, followed, results = stacked(read_all(arr)), callee(func1d), []
    lanes = np.moveaxis(arr, axis, -1)
    for at in np.ndindex(lanes.shape[:-1]):
        results.append(as_value(stacked(read_all(followed(lanes[at], *args, **kwargs)))))
    next_result = iter(results).__next__
    given = (lambda _: next_result(), axis, np.asarray(values_of(arr)))
    if holds_tensor(results):
        return dispatch.call(np.apply_along_axis, given, {})
    return np.apply_along_axis(*given)


def _on_polynomials(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """A `np.poly1d` may have tracked coefficients, which no protocol sees."""
    way = _by_source if np.poly1d in map(type, args) or function is np.polydiv else numpy_calls.call
    return way(function, *args, **kwargs)


def _table(make: Function, /, *args: Value, **kwargs: Value) -> Value:
    return keys.distinct(make(*map(rows, args), **kwargs))


def _converted(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """NumPy would refuse a Tensor from an object's `__array__`."""
    if args and type(args[0]) not in _ARRAY_LIKE:
        method = special_method(args[0], "__array__")
        if is_users(method) and special_method(args[0], "__array_ufunc__") is None:
            args = (callee(method)(args[0]), *args[1:])
    return numpy_calls.call(function, *args, **kwargs)


def _pow(base: Value, exp: Value, mod: Value = None) -> Value:
    return operators.binary("Pow", base, exp) if mod is None else pow(base, exp, mod)


STAND_INS.update(
    {
        abs: _by_special_method("__abs__", _abs),
        float: _by_special_method("__float__", STAND_INS[float]),
        complex: _by_special_method("__complex__", STAND_INS[complex]),
        functools.reduce: _reduce,
        itertools.chain.from_iterable: _chained,
        dataclasses.replace: _replaced,
        np.apply_along_axis: _along_axis,
        getattr: access.get_attribute,
        setattr: access.set_attribute,
        pow: _pow,
        operator.getitem: access.get_item,
        operator.setitem: access.set_item,
    }
)
_each: Function
for _each in (map, filter, sorted, min, max, itertools.accumulate, itertools.starmap):
    STAND_INS[_each] = functools.partial(_higher_order, _each)
for _each in (np.apply_over_axes, np.fromfunction, np.piecewise):
    STAND_INS[_each] = functools.partial(_by_source, _each)
for _each in (np.polyadd, np.polysub, np.polymul, np.polydiv, np.polyder, np.polyint, np.polyval):
    STAND_INS[_each] = functools.partial(_on_polynomials, _each)
for _each in (dict, dict.fromkeys, collections.Counter, collections.OrderedDict):
    STAND_INS[_each] = functools.partial(_table, _each)
for _each in (np.array_equal, np.array_equiv):
    STAND_INS[_each] = functools.partial(keys.same_arrays, _each)
for _each in (np.array, np.asarray, np.asanyarray):
    STAND_INS[_each] = functools.partial(_converted, _each)
for _node, _operator in operators.BINARY.items():
    STAND_INS[_operator.apply] = functools.partial(operators.binary, _node)
    STAND_INS[_operator.update] = functools.partial(operators.in_place, _node)

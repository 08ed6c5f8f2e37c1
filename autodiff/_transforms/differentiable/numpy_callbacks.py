"""NumPy's functions that call a user's function, or fill a plain array in their own Python."""

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._numpy import dispatch
from gradbridge.autodiff._numpy.pointwise import vectorized
from gradbridge.autodiff._transforms.differentiable import (
    overrides,
)
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_TYPE,
    STAND_INS,
    FollowedCallback,
    callee,
    follow_python,
    resolving_to,
    stands_in_for,
)
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.subclasses import as_array, as_tensors
from gradbridge.autodiff._transforms.differentiable.values import (
    holds_tensor,
    read_all,
    stacked,
    values_of,
)
from gradbridge.autodiff._writes.calls import as_value


def _vectorized(settings: np.vectorize, /, *args: object, **kwargs: object) -> Value:
    if settings.pyfunc is np._NoValue:  # a decorator with options
        return settings(*args, **kwargs)
    function = callee(settings.pyfunc)

    def element(*args: object, **kwargs: object) -> Value:
        return as_tensors(function(*args, **kwargs))

    return vectorized(settings, element, *read_all(as_array(args)), **read_all(kwargs))


@stands_in_for(np.apply_over_axes, np.fromfunction, np.piecewise, np.polydiv)
def _by_source(function: Function, /, *args: object, **kwargs: object) -> Value:
    """Follow NumPy's own Python, which fills a plain array with values that may be tracked."""
    return follow_python(getattr(function, "_implementation", function))(*args, **kwargs)


@stands_in_for(np.polyadd, np.polysub, np.polymul, np.polyder, np.polyint, np.polyval)
def _on_polynomials(function: Function, /, *args: object, **kwargs: object) -> Value:
    """For an `np.poly1d`, NumPy's own Python is followed, so that the result is one too."""
    way = _by_source if np.poly1d in map(type, args) else overrides.function_call
    return way(function, *args, **kwargs)


def _along_axis(func1d: Function, axis: int, arr: object, *args: object, **kwargs: object) -> Value:
    """The callback may give Tensors for a plain array, so its results are collected first."""
    arr, function, results = stacked(read_all(as_array(arr))), callee(func1d), []
    lanes = np.moveaxis(arr, axis, -1)
    for at in np.ndindex(lanes.shape[:-1]):
        results.append(as_value(stacked(as_tensors(function(lanes[at], *args, **kwargs)))))
    next_result = iter(results).__next__
    given = (lambda _: next_result(), axis, np.asarray(values_of(arr)))
    if holds_tensor(results):
        return dispatch.call(np.apply_along_axis, given, {})
    return np.apply_along_axis(*given)


STAND_INS[np.apply_along_axis] = _along_axis
STAND_INS[np.frompyfunc] = lambda function, /, *args, **kwargs: np.frompyfunc(
    FollowedCallback(function), *args, **kwargs
)
BY_TYPE[np.vectorize] = resolving_to(_vectorized)

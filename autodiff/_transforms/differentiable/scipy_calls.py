"""SciPy's functions: by their rule, or else through their own Python."""

import functools
import sys
from types import FunctionType, MethodType

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _scipy
from gradbridge.autodiff._transforms.differentiable import (
    boundary,
    caches,
    overrides,
    refusals,
    subclasses,
)
from gradbridge.autodiff._transforms.differentiable.callbacks import with_callbacks
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_TREATMENT,
    follow_python,
    resolving_to,
)
from gradbridge.autodiff._transforms.differentiable.instances import construct
from gradbridge.autodiff._transforms.differentiable.packages import Treatment, module_of
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.subclasses import as_array
from gradbridge.autodiff._transforms.differentiable.values import (
    holds_tensor,
    holds_tracked,
    map_nested,
    read_all,
)
from gradbridge.autodiff._writes.buffers import CLAIMS

_SHARING = "csr", "csc", "coo"  # the formats whose rules know of a `data` that is a buffer
_DISTANCES = "cdist", "euclidean", "sqeuclidean", "cityblock", "chebyshev", "minkowski"
# The packages whose Python is followed where there is no rule. The solvers are left out, because
# the derivative of their iterations need not be that of the solution.
_FOLLOWED = tuple(
    f"scipy.{x}."
    for x in ("_lib", "_external", "constants", "linalg", "signal", "special", "stats")
)


def _call(function: Function, /, *args: object, **kwargs: object) -> Value:
    if isinstance(function, np.ufunc) and (
        overrides.is_overridden(args) or any(map(subclasses.is_subclass_instance, args))
    ):
        return overrides.ufunc_call(function, "__call__", *args, **kwargs)
    operands = getattr(function, "__self__", None), *args
    args, kwargs = map_nested(_as_operand, (args, kwargs))
    if CLAIMS:
        given = getattr(function, "__self__", function), *args, *kwargs.values()
        held = [each for each in given if _scipy.belongs(each) and not _is_sharing(each)]
        boundary.check_no_buffer(function, held, trusted=True)
    by_rule = _scipy.replacement(function)
    if holds_tracked(read_all((args, kwargs))) and (python := _in_python(function)):
        try:
            return python(*args, **kwargs)
        except BridgeTypeError as blocker:
            cause = refusals.refusal_in(blocker.__cause__) or blocker
            why = f"where {str(cause).partition('. ')[0]}"
            raise refusals.cannot_follow(function, why) from cause
    result = with_callbacks(by_rule, *args, **kwargs)
    if args[1:] and getattr(function, "__name__", None) in _DISTANCES:
        caches.note_distances(args[0], args[1], result)
    return subclasses.with_matrix_class(result, operands)


def _in_python(function: Value) -> Function | None:
    """The rewritten form of a function, method or class that has no rule, if it may have one."""
    inner = function.__func__ if type(function) is MethodType else function
    if not f"{module_of(inner)}.".startswith(_FOLLOWED) or not _scipy.lacks_rule(function):
        return None
    if type(inner) is FunctionType:
        return (
            follow_python(inner)
            if inner is function
            else MethodType(follow_python(inner), function.__self__)
        )
    is_private_class = isinstance(inner, type) and (
        inner.__name__[0] == "_" or issubclass(inner, tuple)
    )
    return functools.partial(construct, inner) if is_private_class else None


def _is_sharing(value: Value) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value) and value.format in _SHARING


def _as_operand(value: object) -> Value:
    """The Tensor inside an object that acts as an array. SciPy gets any other as it is."""
    if type(value) in subclasses.PLAIN_TYPES or callable(value) or _scipy.belongs(value):
        return value
    return tracked if holds_tensor(tracked := read_all(as_array(value))) else value


BY_TREATMENT[Treatment.SCIPY] = resolving_to(_call)

"""Functions that Numba compiles. Their Python is followed, if they are given Tensors."""

import functools
import sys
from types import FunctionType

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import (
    source,
    subclasses,
)
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_TREATMENT,
    callee,
)
from gradbridge.autodiff._transforms.differentiable.packages import Treatment, module_of
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.subclasses import as_tensors
from gradbridge.autodiff._transforms.differentiable.values import (
    holds_tensor,
)


def _for_numba(function: Function) -> Function | None:
    if function is sys.modules["numba"].prange:
        return callee(range)
    if (dtype := subclasses.numba_dtype(function)) is not None:
        return callee(dtype.type)
    python = getattr(getattr(function, "_dispatcher", function), "py_func", None)
    if python is None or getattr(function, "signature", None):  # that of a generalised ufunc
        is_decorator = module_of(function).endswith("decorators")
        return functools.partial(_decorating, function) if is_decorator else None

    def call(*args: object, **kwargs: object) -> Value:
        if not holds_tensor(as_tensors((args, kwargs))):
            return function(*args, **kwargs)
        if hasattr(function, "py_func"):
            return callee(python)(*args, **kwargs)
        return callee(np.vectorize(python))(*args, **kwargs)

    return call


def _decorating(decorator: Function, /, *args: object, **kwargs: object) -> Value:
    """Numba compiles bytecode, so it is given each function without the hooks."""
    given = (source.as_written(x) if type(x) is FunctionType else x for x in args)
    return decorator(*given, **kwargs)


BY_TREATMENT[Treatment.NUMBA] = _for_numba

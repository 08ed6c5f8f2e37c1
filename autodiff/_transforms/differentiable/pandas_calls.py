"""The compiled parts of pandas that only ask about values or pass them on, unlike its kernels."""

import operator

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable.calls import BY_TREATMENT, callee
from gradbridge.autodiff._transforms.differentiable.classes import invoke, lookup
from gradbridge.autodiff._transforms.differentiable.operators import BY_UFUNC
from gradbridge.autodiff._transforms.differentiable.packages import Treatment, module_of
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import values_of

_QUESTIONS = "is_", "infer_dtype", "checknull", "has_", "dtypes_all_equal"


def _for_compiled(function: Value) -> Function | None:
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__name__", "")
    if "pandas._libs.internals" in (
        module_of(function),
        module_of(getattr(function, "__func__", owner)),
    ):
        return function  # blocks and their managers, which hold any array and take views of it
    if name == "maybe_dispatch_ufunc_to_dunder_op":
        return _as_operator
    if name.startswith(_QUESTIONS):
        return lambda *args, **kwargs: function(*values_of(args), **kwargs)
    if name == "item_from_zerodim":
        return _item
    return None


def _item(value: Value) -> Value:
    is_zero_dimensional = isinstance(values_of(value), np.ndarray) and not value.ndim
    return callee(operator.getitem)(value, ()) if is_zero_dimensional else value


def _as_operator(
    owner: Value, ufunc: np.ufunc, method: str, *inputs: Value, **kwargs: Value
) -> Value:
    """pandas answers `np.add(a, series)` with the operator's own method."""
    if method != "__call__" or kwargs or ufunc not in BY_UFUNC:
        return NotImplemented
    op, is_left = BY_UFUNC[ufunc], inputs[0] is owner
    name = f"__{op.name}__" if is_left else op.reflected
    return invoke(owner, name, inputs[is_left]) if lookup(type(owner), name) else NotImplemented


BY_TREATMENT[Treatment.PANDAS] = _for_compiled

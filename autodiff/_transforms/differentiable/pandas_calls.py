"""Stand-ins for the compiled parts of pandas that inspect or move values, but compute none."""

import functools
import operator
import re
from collections.abc import Iterable

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import items
from gradbridge.autodiff._transforms.differentiable.calls import BY_TREATMENT, callee
from gradbridge.autodiff._transforms.differentiable.classes import invoke, lookup
from gradbridge.autodiff._transforms.differentiable.operators import BY_UFUNC
from gradbridge.autodiff._transforms.differentiable.packages import Treatment, module_of
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import values_of

# Blocks, their managers and indexers hold any array, and only take views of it.
_HOLDERS = {"pandas._libs.internals", "pandas._libs.indexing"}
_QUESTIONS = "is_", "infer_dtype", "checknull", "has_", "dtypes_all_equal"


def _for_compiled(function: Function) -> Function | None:
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__name__", "")
    defined_by = getattr(function, "__func__", getattr(function, "__objclass__", owner))
    if not _HOLDERS.isdisjoint(map(module_of, (function, defined_by))):
        return function
    if taken := re.fullmatch(r"take_(?:1d|2d_axis([01]))_(float\d+)_\2", name):
        return functools.partial(_take, int(taken[1] or 0))
    if name == "maybe_dispatch_ufunc_to_dunder_op":
        return _as_operator
    if name.startswith(_QUESTIONS):
        return lambda *args, **kwargs: function(*values_of(args), **kwargs)
    if name == "item_from_zerodim":
        return _item
    return None


def _take(
    axis: int,
    values: Iterable[Value],
    indexer: Value,
    out: Value,
    fill_value: Value = np.nan,
    **_: Value,
) -> None:
    """The kernel behind alignment and reindexing. An index of -1 asks for the fill value."""
    found, lead = indexer != -1, (slice(None),) * axis
    items.set_item(out, ..., fill_value if not found.all() else 0.0)
    items.set_item(out, (*lead, found), items.get_item(values, (*lead, indexer[found])))


def _item(value: Value) -> Value:
    is_zero_dimensional = isinstance(values_of(value), np.ndarray) and not value.ndim
    return callee(operator.getitem)(value, ()) if is_zero_dimensional else value


def _as_operator(
    owner: object, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
) -> Value:
    """pandas answers `np.add(a, series)` with the operator's own method."""
    if method != "__call__" or kwargs or ufunc not in BY_UFUNC:
        return NotImplemented
    op, is_left = BY_UFUNC[ufunc], inputs[0] is owner
    name = f"__{op.name}__" if is_left else op.reflected
    return invoke(owner, name, inputs[is_left]) if lookup(type(owner), name) else NotImplemented


BY_TREATMENT[Treatment.PANDAS] = _for_compiled

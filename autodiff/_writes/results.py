"""Giving a result the memory that NumPy's would have: a view, an array of its own, or a scalar.

Our version of a NumPy function may end on a view, or return its operand untouched, where NumPy's
makes a new array. A later write to such a result would then reach the operand.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, Function
from gradbridge.autodiff._engine.declare import OP_OF
from gradbridge.autodiff._ops.shapes import clone, permute_dims
from gradbridge.autodiff._tensor import BORROWED, Tensor, data_of
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.memory import alias_of, is_written, link, written_view
from gradbridge.autodiff._writes.permissions import refuse_overlapping_arguments


def independent(result: object, given: Sequence[object], *, scalar: bool = True) -> Any:
    """The result, with memory of its own, so that no write to it reaches the `given` arguments.

    With `scalar`, a result without axes becomes one of NumPy's scalars.
    """
    if type(result) is not Tensor:
        if not isinstance(result, tuple | list):
            return result
        items = [independent(each, given, scalar=scalar) for each in result]
        return getattr(result, "_make", type(result))(items)
    if result._alias is not None:
        result = _unlinked(result)
    elif _is_among(result, given):
        result = result._snapshot()
    if result._adapter is NUMPY and not (data := result._data).ndim:
        result._data = data[()] if scalar else np.asarray(data)
    return result


def _is_among(result: Tensor, given: Sequence[Any]) -> bool:
    for each in given:
        if each is result or (type(each) in (list, tuple) and _is_among(result, each)):
            return True
    return False


def _unlinked(view: Tensor) -> Tensor:
    if view._adapter is NUMPY and not view._data.flags.c_contiguous:
        return clone(view)  # its layout decides whether a later reshape is a view
    return view._snapshot()


def in_order_of(like: Operand, result: Any) -> Any:
    """`laid_out_as` for one result or several, unless `like` is row-major."""
    if type(result) in (tuple, list):
        return type(result)(in_order_of(like, each) for each in result)
    model = data_of(like)
    if type(model) is not np.ndarray or model.flags.c_contiguous or type(result) is not Tensor:
        return result
    return laid_out_as(model, result)


def laid_out_as(model: np.ndarray, result: Tensor) -> Tensor:
    """The result, with its axes in the order that those of the model have in memory."""
    if result._adapter is not NUMPY or result.ndim != model.ndim:
        return result
    axes = np.argsort([-abs(stride) for stride in model.strides], stable=True)
    rows = permute_dims(result, axes.tolist())
    if not rows._data.flags.c_contiguous or is_written(rows):
        rows = clone(rows)
    return permute_dims(rows, np.argsort(axes).tolist())._snapshot()


def returning_new(function: Function) -> Function:
    """The function, with `independent` results. A single op needs no such wrapper."""
    if function in OP_OF:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: object) -> Any:
        result = function(*args, **kwargs)
        return independent(in_order_of(args[0], result) if len(args) == 1 else result, args)

    return call


def as_view(
    x: Tensor,
    view_of: Callable[[Array], Array],
    compute: Callable[[], Tensor | Array],
    read_only: bool,
) -> Tensor:
    """The Tensor for a view that NumPy makes of `x`, where our ops would make a copy.

    Args:
        view_of: Makes the view of a raw array.
        compute: Computes the copy with ops, which gives the view its gradient.
        read_only: A write to the view is refused.
    """
    data = view_of(x._checked())
    if x._adapter is NUMPY and x._guards is not BORROWED and data.size > x.size:
        # The copy would have every window. A view of written memory costs only what is read.
        with contextlib.suppress(BridgeValueError):  # memory that cannot be written
            refuse_overlapping_arguments(x)
            alias_of(x).memory.move(x)
            data = view_of(x._data)
    if is_written(x):
        view = written_view(data, x._alias)
    elif x._guards is BORROWED:
        return compute()
    else:
        view = link(Tensor(data, x._adapter, compute()._node, x._guards), x)
    view._alias.read_only |= read_only
    return view

"""Which Tensors may be written, and the errors for those that may not."""

import numpy as np

from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.scope import CURRENT


def is_scalar(tensor: Tensor) -> bool:
    """Whether the Tensor holds one of NumPy's scalars, which unlike a 0-d array never changes."""
    return isinstance(tensor._data, np.generic)


def is_writable(tensor: Tensor) -> bool:
    """Whether the Tensor's library changes such an array in place."""
    return type(data := tensor._data) is np.ndarray or (
        tensor._adapter.has_views and not isinstance(data, np.generic)
    )


def check_writable(tensor: Tensor, what: str) -> None:
    """Raise unless `what`, such as "item assignment", may change the Tensor."""
    if not is_writable(tensor):
        raise _immutable(tensor, what)
    check_unprotected(tensor, what)


def check_unprotected(tensor: Tensor, what: str) -> None:
    """Raise if a change to the Tensor would give someone a wrong value or gradient."""
    if (alias := tensor._alias) is None:
        created_at, is_leaf = tensor._created_at, tensor._is_leaf
    else:
        created_at, is_leaf = alias.memory.created_at, alias.memory.is_leaf
    if is_leaf and MODES.get().grad:
        raise BridgeRuntimeError(
            f"The target of {what} is a leaf that requires a gradient, or a view of one, so the "
            "write cannot be recorded. Update it under gb.no_grad(), or write to its copy(), or "
            "bind a new Tensor as in y = x + 1."
        )
    if (scope := CURRENT.get()) is not None and created_at < scope.frozen_before and scope.open:
        raise BridgeTypeError(
            f"The target of {what} was made outside a function that may run again, and would "
            "then be written twice. Pass it as an argument, and return its new value."
        )
    if alias is None:
        return
    if alias.read_only:
        raise BridgeValueError(
            f"The target of {what} is a read-only view, as broadcast_to and diagonal give. "
            "Write to its copy(), or to the array that it views."
        )
    if alias.memory.exports and any(each() is not None for each in alias.memory.exports):
        raise BridgeValueError(
            f"The target of {what} was turned into a plain array, which is still in use and would "
            "not see the write. Decorate the function with gb.differentiable, or take a copy with "
            "np.array."
        )


def _immutable(tensor: Tensor, what: str) -> BridgeTypeError:
    if tensor._adapter.has_views:
        why, remedy = "This Tensor stands for one of NumPy's scalars", "Bind a new one, or write"
    else:
        why, remedy = f"Tensors over {tensor._adapter.name} never change in place", "Write"
    return BridgeTypeError(
        f"{why}, so {what} cannot change it. {remedy} x = x.at[key].set(values), or "
        "x = x.at[key].add(values) in place of +=."
    )


def refuse_overlapping_arguments(tensor: Tensor) -> None:
    """Raise if a plain call's first write to this memory would reach another argument too."""
    argument = tensor._argument if tensor._alias is None else tensor._alias.memory.argument
    if argument is not None:
        siblings, position = argument
        siblings.refuse_if_shared(position)

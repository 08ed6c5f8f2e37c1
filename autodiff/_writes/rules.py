"""Which Tensors can be written, and what to say of the others."""

import warnings

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.scope import CURRENT, WriteScope

_FUNCTIONAL = "x = x.at[key].set(values), or x = x.at[key].add(values) in place of +="


class RebindingWarning(BridgeTypeError, UserWarning):
    """An augmented assignment left memory alone that the library would have changed."""


def is_scalar(tensor: Tensor) -> bool:
    """Whether NumPy would have given a scalar, which is no array even without axes."""
    return isinstance(tensor._data, np.generic)


def is_writable(tensor: Tensor) -> bool:
    """Whether the Tensor is an array like its library's, and not a value."""
    scope = tensor._scope
    if scope is None or not scope.open:
        return False
    return type(data := tensor._data) is np.ndarray or (
        tensor._adapter.has_views and not isinstance(data, np.generic)
    )


def check_writable(tensor: Tensor, what: str) -> None:
    """Raise unless `what`, such as "item assignment", may change the Tensor."""
    if not is_writable(tensor):
        raise _refusal(tensor, what)
    scope, alias = CURRENT.get(), tensor._alias
    if scope is not tensor._scope:
        _refuse_if_run_again(scope, tensor._scope, what)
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


def _refusal(tensor: Tensor, what: str) -> BridgeTypeError:
    if not tensor._adapter.has_views:
        why, remedy = f"Tensors over {tensor._adapter.name} never change in place", "Write"
    elif tensor._scope is not None and tensor._scope.open:
        why, remedy = "This Tensor stands for one of NumPy's scalars", "Bind a new one, or write"
    else:
        why = "A Tensor is a value, unless a function that gradbridge is calling got it or made it"
        remedy = "Pass it to a function that is decorated with gb.differentiable, or write"
    return BridgeTypeError(f"{why}, so {what} cannot change it. {remedy} {_FUNCTIONAL}.")


def _refuse_if_run_again(scope: WriteScope | None, owner: WriteScope | None, what: str) -> None:
    while scope is not None and scope is not owner:
        if scope.reruns:
            raise BridgeTypeError(
                f"The target of {what} was made outside a function that may run again, and would "
                "then be written twice. Pass it as an argument, and return its new value."
            )
        scope = scope.outer


def refuse_overlapping_arguments(tensor: Tensor) -> None:
    """Raise if a plain call's first write to this memory would reach another argument too."""
    arguments, alias = tensor._scope.arguments, tensor._alias  # type: ignore[union-attr]
    key = id(tensor) if alias is None else alias.memory.origin
    if key not in arguments:
        return
    given = arguments[key][1]
    if any(_overlap(given, other) for each, (_, other) in arguments.items() if each != key):
        raise BridgeValueError(
            "The function writes to an argument that shares memory with another, but each has a "
            "gradient of its own. Pass a copy() of one of them."
        )
    del arguments[key]


def _overlap(one: object, other: object) -> bool:
    if type(one) is Tensor and type(other) is Tensor:
        if one is not other and not (one._alias and other._alias):
            return False
        if one is not other and one._alias.memory is not other._alias.memory:
            return False
        one, other = one._data, other._data
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.shares_memory(one, other)
    return one is other and not NUMPY.owns(one) and not isinstance(one, float | complex)


def warn_if_a_view(tensor: Tensor, symbol: str) -> None:
    """Warn that rebinding misses the array that the Tensor was taken from, if that is in use."""
    alias = tensor._alias
    if alias.is_view and alias.memory.is_shared(tensor):
        warnings.warn(
            f"This Tensor is a value, so `{symbol}` binds a new one. {tensor._adapter.name} would "
            "change the array that it is a view of, too. For that, pass the array to a function "
            f"that is decorated with gb.differentiable. Or write {_FUNCTIONAL}.",
            RebindingWarning,
            stacklevel=3,
        )

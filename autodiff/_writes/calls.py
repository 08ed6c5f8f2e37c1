"""Calling a user's function on Tensors of its own, so that its writes leave the caller's alone."""

import contextvars
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np

from gradbridge.adapters._calls import saved_values
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import TreeLeaf
from gradbridge.autodiff import _modes
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.overlap import CallArguments
from gradbridge.autodiff._writes.scope import CURRENT, WriteScope, current_scope

R = TypeVar("R")


def run_inside(
    fn: Callable[..., R],
    leaves: Sequence[TreeLeaf],
    *,
    given: Sequence[TreeLeaf] | None = None,
    reruns: bool = False,
    is_guest: bool = False,
) -> R:
    """`fn(*leaves)`, with a snapshot in place of each Tensor, so that no write reaches `leaves`.

    Nothing is copied before it is written. `fn` may keep a result and write to it later, so pass
    each result through `as_value`.

    Args:
        given: What the user passed for each leaf, if that was something else. It shows which were
            scalars, and which overlap.
        reruns: `fn` may run again, so it must not write to a Tensor that is older than this call.
        is_guest: `fn` is the guest of a wrapped call.
    """
    scope = WriteScope(current_scope(), reruns=reruns, is_guest=is_guest)
    siblings = CallArguments(leaves if given is None else given)

    def call() -> R:
        CURRENT.set(scope)
        arguments = [_argument(*each, scope) for each in zip(leaves, siblings.given, strict=True)]
        for position, argument in enumerate(arguments if len(arguments) > 1 else ()):
            if type(argument) is Tensor:
                argument._argument = siblings, position
        return fn(*arguments)

    try:
        return contextvars.copy_context().run(call)  # so no interrupt can leave the caller inside
    finally:
        scope.open, scope.numbers, siblings.given = False, [], ()


def _argument(leaf: TreeLeaf, original: TreeLeaf, scope: WriteScope) -> TreeLeaf:
    if type(leaf) is not Tensor:
        return leaf
    argument = leaf._snapshot()
    if leaf._adapter is NUMPY and isinstance(original, float | complex | np.generic):
        argument._data = argument._data[()]
        if not isinstance(original, np.generic):
            scope.numbers.append(argument)
    return argument


def as_value(leaf: TreeLeaf) -> TreeLeaf:
    """A Tensor's present value and node, which later writes leave alone. Others pass through."""
    return leaf._snapshot() if type(leaf) is Tensor else leaf


def kept_for_later(leaf: TreeLeaf) -> TreeLeaf:
    """`as_value`, but a scalar that cannot change stays itself.

    It may stand for a Python number, which a copy would not: beside float32 it would give float64.
    """
    is_fixed = type(leaf) is Tensor and isinstance(leaf._data, np.generic) and not leaf._is_leaf
    return leaf if is_fixed else as_value(leaf)


def is_inside() -> bool:
    """Whether the calling code runs in a function that we called."""
    return current_scope() is not None


class _TensorEdits:
    """Lets a snapshot of a function's state notice and undo a write to a Tensor."""

    def edit_mark(self, tensor: Tensor, *, thorough: bool) -> Hashable:
        return id(tensor._stable() if tensor._alias else tensor._data)  # each write replaces this

    def backup(self, tensor: Tensor, *, thorough: bool) -> Tensor:
        return tensor._snapshot()

    def overwrite(self, tensor: Tensor, backup: Tensor) -> None:
        with _modes.changed(grad=False):
            tensor[...] = backup


saved_values.EDITABLE[Tensor] = _TensorEdits()

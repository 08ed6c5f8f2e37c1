"""Calling a user's function so that it can write to its Tensors."""

import contextvars
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import TreeLeaf
from gradbridge.autodiff._tensor import Tensor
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
    """`fn(*leaves)`, with a writable Tensor of its own in place of each Tensor.

    Nothing is copied before it is written, and no write reaches `leaves`. Once `fn` has returned,
    all that it made is a value. Pass each of its results through `as_value`.

    Args:
        given: What the user passed for each leaf, if that was something else. It shows which were
            scalars, and which overlap.
        reruns: `fn` may run again, so it must not write to the Tensors of an enclosing call.
        is_guest: `fn` is the guest of a wrapped call.
    """
    scope = WriteScope(current_scope(), reruns=reruns, is_guest=is_guest)
    originals = leaves if given is None else given

    def call() -> R:
        CURRENT.set(scope)
        arguments = [_argument(*each, scope) for each in zip(leaves, originals, strict=True)]
        if len(arguments) > 1:
            scope.arguments = {id(x[0]): x for x in zip(arguments, originals, strict=True)}
        return fn(*arguments)

    try:
        return contextvars.copy_context().run(call)  # so no interrupt can leave the caller inside
    finally:
        scope.open, scope.arguments, scope.numbers = False, {}, []
        if scope.outer is None:
            scope.adopted.clear()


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


def is_inside() -> bool:
    """Whether the calling code runs in a function that we called."""
    return current_scope() is not None


def as_writable(leaf: TreeLeaf) -> TreeLeaf:
    """Inside, a Tensor that can be written: this one, or a copy if it was made outside."""
    if type(leaf) is not Tensor or (leaf._scope is not None and leaf._scope.open):
        return leaf
    return leaf._snapshot()

"""Where writes are allowed: a Tensor is writable until the call that it was made in returns."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from gradbridge.adapters._contract.types import TreeLeaf

R = TypeVar("R")


class WriteScope:
    """One call of a user's function."""

    __slots__ = (
        "adopted",
        "arguments",
        "holders",
        "is_guest",
        "numbers",
        "open",
        "outer",
        "reruns",
    )

    def __init__(self, outer: "WriteScope | None", *, reruns: bool, is_guest: bool = False) -> None:
        self.open, self.outer = True, outer
        self.is_guest = is_guest  # of `wrap`, so its graph goes on after it has returned
        self.reruns = reruns  # so its writes to what an outer call made would happen twice
        # The function's Tensor and the caller's array, by the former's id, until it is written.
        self.arguments: dict[int, tuple[TreeLeaf, TreeLeaf]] = {}
        self.numbers: list[TreeLeaf] = []  # the Tensors for arguments that were Python's numbers
        self.adopted: dict[int, Any] = {} if outer is None else outer.adopted  # by allocation
        # By id, the differentiable functions that have run and the objects that they were given.
        self.holders: dict[int, object] = {} if outer is None or reruns else outer.holders


# Where it is None, as in a thread that the function started, a result takes its operands' scope.
CURRENT: ContextVar[WriteScope | None] = ContextVar("gradbridge write scope", default=None)
_CLOSED = WriteScope(None, reruns=False)
_CLOSED.open = False


def current_scope() -> WriteScope | None:
    """The call that this code runs in. A task that was started in one may outlive it."""
    scope = CURRENT.get()
    return scope if scope is not None and scope.open else None


def outside(fn: Callable[..., R], *args: object) -> R:
    """`fn(*args)`, where every new Tensor is a value."""
    if CURRENT.get() is None:
        return fn(*args)
    context = copy_context()
    context.run(CURRENT.set, _CLOSED)
    return context.run(fn, *args)

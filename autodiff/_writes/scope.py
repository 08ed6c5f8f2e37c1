"""The calls of users' functions that are running, such as those under `gb.grad` and `gb.wrap`."""

from contextvars import ContextVar
from typing import Any

from gradbridge.adapters._contract.types import TreeLeaf
from gradbridge.autodiff._engine.graph import clock


class WriteScope:
    """One call of a user's function."""

    def __init__(self, outer: "WriteScope | None", *, reruns: bool, is_guest: bool = False) -> None:
        self.open, self.outer, self.start = True, outer, clock()
        self.reruns = reruns
        self.is_guest = is_guest  # `gb.wrap` made the call, so its graph outlives the call
        # A function that may run again would repeat its writes. So memory that is older than this
        # time, the start of the innermost such call, cannot be written.
        self.frozen_before: int = self.start if reruns else outer.frozen_before if outer else -1
        self.numbers: list[TreeLeaf] = []  # the Tensors for arguments that were Python's numbers
        # The places in which differentiable functions have stored arrays.
        self.stores: dict[Any, Any] = {} if outer is None or reruns else outer.stores


CURRENT: ContextVar[WriteScope | None] = ContextVar("gradbridge write scope", default=None)


def current_scope() -> WriteScope | None:
    """The innermost running call. A task that was started in a call may outlive it."""
    scope = CURRENT.get()
    return scope if scope is not None and scope.open else None

"""Where crossings, stores and replays are announced, for `gb.trace` to hear.

Callers test `if listeners:` first, so that nothing is computed while nobody listens.
"""

import contextlib
import functools
import sys
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._contract.built_in import BUILT_IN
from gradbridge.adapters._contract.types import Array

# The dtypes that overflow, or flush to zero, where float32 does not. Their losses are reported.
SHORT_RANGE = NARROW - {"bfloat16"}


class Site(NamedTuple):
    direction: str  # "forward" or "backward"
    op: str
    line: str  # the user's, of the forward call
    layer: str = ""


class Listener(Protocol):
    def crossed(
        self,
        before: Array,
        after: Array,
        copied_because: str | None,
        between: tuple[str, str] | None = None,
    ) -> None:
        """The array `before` moved and became `after`; the reason is None if they share memory.

        `between` names their libraries, for views that stand for another library's arrays.
        """

    def narrowed(self, site: Site, exact: Array, rounded: Array) -> None:
        """An op or its derivative gave `rounded`, which a wider dtype has as `exact`."""

    def made_nan(self, site: Site, count: int) -> None:
        """An op or its derivative gave so many NaN, and was given none."""

    def stored(self, op: str, nbytes: int, key: int, array: Array = None) -> None:
        """`op` keeps the buffer `key`. If it may be announced again, `array` is a view of it."""

    def packed(self, op: str, nbytes: int, compressed: int, offloaded: int) -> None:
        """`op` keeps `nbytes`. They stand for `compressed` bytes; `offloaded` are on the host."""

    def replayed(self, op: str, nbytes: int) -> None:
        """Backward recomputed a result of `op`."""


# Process-wide, because torch and XLA run backward on threads of their own.
listeners: list[Listener] = []

# Set while this thread runs a backward pass, so that its crossings count as those of gradients.
IN_BACKWARD = ContextVar("gradbridge in backward", default=False)

# Set while this thread reverses or replays a crossing: which of the two, and that crossing's line.
ORIGIN: ContextVar[tuple[str, str] | None] = ContextVar("gradbridge origin", default=None)

_NOT_THE_USERS = {"gradbridge", "numpy", *BUILT_IN, "contextlib", "threading"}


def users_line() -> str:
    """The innermost line on the stack that is not in gradbridge or an array library."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def origin(direction: str, line: str | None) -> contextlib.AbstractContextManager[None]:
    """Credit the block's crossings to the forward crossing that was made on `line`, if known."""
    return Block(functools.partial(_credit, direction, line or "")) if listeners else _NOTHING


_NOTHING = contextlib.nullcontext()


def _credit(direction: str, line: str, undo: Undo) -> None:
    undo.append(functools.partial(ORIGIN.set, ORIGIN.get()))
    ORIGIN.set((direction, line))

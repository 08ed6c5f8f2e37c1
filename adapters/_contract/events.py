"""The events that `gb.trace` reports: crossings, lost values, and what is stored or recomputed.

Callers test `if listeners:` first, so that nothing is computed while nobody listens.
"""

import contextlib
import functools
import sys
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple, Protocol

from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._contract.blocks import NOTHING, Block, Undo
from gradbridge.adapters._contract.built_in import BUILT_IN
from gradbridge.adapters._contract.types import Array

# The dtypes that overflow, or flush to zero, where float32 does not. Their losses are reported.
SHORT_RANGE = NARROW - {"bfloat16"}


class Site(NamedTuple):
    """Where an op ran, as a report names it."""

    direction: str  # "forward" or "backward"
    op: str
    line: str  # the user's line of the forward call, as "file:number"
    layer: str = ""


class Listener(Protocol):
    """Receives the events, from any thread."""

    def crossed(
        self,
        before: Array,
        after: Array,
        copied_because: str | None,
        between: tuple[str, str] | None = None,
    ) -> None:
        """The array `before` moved and became `after`; the reason is None if they share memory.

        `between` overrides the names of the two libraries. It is for a view of foreign memory,
        such as a NumPy view of an XLA buffer, which the report should call JAX's.
        """

    def narrowed(self, site: Site, exact: Array, rounded: Array) -> None:
        """An op or its derivative gave `rounded`, where a wider dtype would have given `exact`."""

    def made_nan(self, site: Site, count: int) -> None:
        """An op or its derivative gave `count` NaN elements, although its operands had none."""

    def stored(self, op: str, nbytes: int, key: int, array: Array = None) -> None:
        """`op` stored `nbytes` for backward, in the buffer that `key` identifies.

        If other ops may store the same buffer, pass it as `array`. The key then counts only once
        while that array lives.
        """

    def packed(self, op: str, nbytes: int, compressed: int, offloaded: int) -> None:
        """`op` stored `nbytes` for backward, under `compress=` or `offload=`.

        `compressed` is the size before compression, and `offloaded` is the size that moved to the
        host. Each is 0 if that did not happen.
        """

    def replayed(self, op: str, nbytes: int) -> None:
        """Backward recomputed a result of `op`."""


# Process-wide, because torch and XLA run backward on threads of their own.
listeners: list[Listener] = []

# Set while this thread runs a backward pass, so that its crossings count as those of gradients.
IN_BACKWARD = ContextVar("gradbridge in backward", default=False)

# Set while this thread repeats a crossing: "backward" or "replay", and the forward crossing's line.
ORIGIN: ContextVar[tuple[str, str] | None] = ContextVar("gradbridge origin", default=None)

_LIBRARIES = {"gradbridge", "numpy", *BUILT_IN, "contextlib", "threading"}


def announce_crossing(
    before: Array, after: Array, copied_because: str | None, between: tuple[str, str] | None = None
) -> None:
    """Tell each listener that an array has `crossed`."""
    for listener in tuple(listeners):
        listener.crossed(before, after, copied_because, between)


def users_line() -> str:
    """The innermost line on the stack that is not in gradbridge or an array library."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def origin(direction: str, line: str | None) -> contextlib.AbstractContextManager[None]:
    """Credit the block's crossings to the forward crossing that was made on `line`, if known."""
    return Block(functools.partial(_set_origin, direction, line or "")) if listeners else NOTHING


def _set_origin(direction: str, line: str, undo: Undo) -> None:
    undo.append(functools.partial(ORIGIN.set, ORIGIN.get()))
    ORIGIN.set((direction, line))

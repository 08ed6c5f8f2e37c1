"""Where crossings, stores and replays are announced, for `gb.trace` to hear.

Callers test `if listeners:` first, so that nothing is computed while nobody listens.
"""

from contextvars import ContextVar
from typing import Any, Protocol


class Listener(Protocol):
    def crossed(self, before: Any, after: Any, copied_because: str | None) -> None:
        """The array `before` moved and became `after`; the reason is None if they share memory."""

    def narrowed(self, before: Any, after: Any) -> None:
        """A gradient was rounded to a narrower dtype inside one library, outside any crossing."""

    def stored(self, op: str, nbytes: int, key: int) -> None:
        """`op` keeps a buffer for backward; `key` tells one live buffer from another."""

    def replayed(self, op: str, nbytes: int) -> None:
        """Backward recomputed a result of `op`."""


# Process-wide, because torch and XLA run backward on threads of their own.
listeners: list[Listener] = []

# Set while this thread runs a backward pass, so that its crossings count as those of gradients.
IN_BACKWARD = ContextVar("gradbridge in backward", default=False)

"""Blocks that may end in any order, over a library's state that can only be restored in reverse.

A generator or an asyncio task can leave its `with` block before a block that began later has ended.
"""

import threading
from typing import Generic, Protocol, TypeVar


class StackedBlock(Protocol):
    ended: bool

    def apply(self) -> None:
        """Change the library's state."""

    def withdraw(self) -> None:
        """Restore the state that `apply` found."""


B = TypeVar("B", bound=StackedBlock)


class BlockStack(threading.local, Generic[B]):
    """The blocks that are applied on the current thread, outermost first."""

    def __init__(self) -> None:
        self.blocks: list[B] = []

    def remove_ended(self) -> None:
        """Withdraw each block that has ended. Later blocks are withdrawn too, and applied again."""
        blocks = self.blocks
        first = next((at for at, each in enumerate(blocks) if each.ended), len(blocks))
        for each in reversed(blocks[first:]):
            each.withdraw()
        blocks[first:] = [each for each in blocks[first:] if not each.ended]
        for each in blocks[first:]:
            each.apply()

"""What gradbridge needs of a library that connects several processes."""

from collections.abc import Sequence
from typing import Protocol

from gradbridge.adapters._contract.types import Array


class Ranks(Protocol):
    """A group of processes. Every one of them makes the same calls, in the same order."""

    size: int

    def device_for(self, device: str) -> str:
        """Where to put an array that is now on `device`, for `add` to take it."""

    def add(self, array: Array) -> None:
        """Replace the values of one of the library's arrays by their sum over the ranks."""

    def largest(self, numbers: Sequence[float]) -> list[float]:
        """Each number's maximum over the ranks."""

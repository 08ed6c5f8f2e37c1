"""The adapter's role for a library with an autograd of its own. Every member has a default."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from gradbridge.adapters._contract.arrays import ArrayRole
from gradbridge.adapters._contract.graph import Autograd
from gradbridge.adapters._contract.ranks import Ranks
from gradbridge.adapters._contract.types import Array


class BudgetPlan(Protocol):
    """What `gb.memory_budget` returns. It prints as a description of the latest step's plan."""

    def remove(self) -> None:
        """Take the budget off the model."""


class AutogradRole(ArrayRole):
    autograd: Autograd | None = None  # set if its arrays carry a graph of their own
    index_dtype = "int32"  # what int32 becomes, from a `wrap` host without wider integers
    takes_recording_arrays = False  # its ops take others' arrays, and drop their gradient

    def recording(self, array: Array) -> bool:
        """Whether the library is now recording gradients for this array."""
        return False

    def traced(self, array: Array) -> str | None:
        """A description for errors, if the array is a transformation's tracer, and else None."""
        return None

    def refuse_unmarked(self, array: Array) -> None:
        """Raise if the array may be a tracer that `traced` misses. Called before an export."""

    def detach(self, array: Array) -> Array:
        """The same array or stand-in, cut off from the library's own differentiation."""
        return array

    def move_natively(self, array: Array, device: str, dtype: str) -> Array:
        """A cast or device move that the library differentiates itself, or None if it cannot."""
        return None

    def checkpointing(self, strategy: str) -> AbstractContextManager[Any]:
        """Apply a checkpointing strategy to the library's own autograd."""
        return contextlib.nullcontext()

    def memory_budget(
        self, model: object, nbytes: int | None, compress: bool, offload: bool
    ) -> BudgetPlan | None:
        """If this is a model of the library, keep its steps within so many bytes from now on."""
        return None

    def offer(self, array: Array, remake: Callable[[], Any], nbytes: int) -> None:
        """Let the library's autograd keep `remake`, which pins `nbytes`, in place of `array`."""

    def ranks(self, group: object) -> "Ranks | None":
        """The processes of a group, or of the default one, if the library has connected any."""
        return None

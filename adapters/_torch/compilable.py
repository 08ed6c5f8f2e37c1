"""What `torch.compile` needs of a wrapped function, and the names by which its graphs find one."""

import os
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from gradbridge.adapters._contract.types import Array, Tree


class Compilable(Protocol):
    """What `dynamo.py` needs of a wrapped function. `bridge/_wrap/` supplies it."""

    function: Any  # its `WrappedFunction`, which cannot be imported from this low a layer

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree: ...

    def without_edits(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
        """The same call, which raises if the function changes its arguments."""

    def placed(self, given: Sequence[Array], array: Array, leaving: bool) -> Array:
        """An argument or a result, where it belongs in a call with the guest's own arrays."""

    def holds_arrays(self, objects: Sequence[object]) -> bool: ...


# A graph can hold a string, but no other Python object.
calls: weakref.WeakValueDictionary[str, Compilable] = weakref.WeakValueDictionary()


def register(call: Compilable) -> str:
    """Enter a call in `calls`, under a random name that no graph in a disk cache can have used."""
    key = os.urandom(12).hex()
    calls[key] = call
    return key

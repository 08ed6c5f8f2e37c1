"""The adapter's role in autocast, and in reporting overflows. Every member has a default."""

from contextlib import AbstractContextManager

from gradbridge.adapters._contract.arrays import ArrayRole
from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._contract.events import Listener


class PrecisionRole(ArrayRole):
    def autocast(self, dtype: str | None, undo: Undo) -> None:
        """Until `undo` is run, give the library's own products this half dtype, or none if None.

        It applies to the calling thread. A library that has no such policy runs as it is.
        """

    def open_checkpoints(self) -> list[object]:
        """A handle on each running function that the library's backward will run again."""
        return []

    def rerun_under(self, checkpoint: object, block: AbstractContextManager[None]) -> bool:
        """Have that second run take place in the block, or return False if it has begun."""
        return False

    def watch(self, undo: Undo) -> None:
        """Until `undo` is run, report what the library's ops lose under `gb.amp.autocast`."""

    def watch_layers(self, model: object, listener: Listener, undo: Undo) -> bool:
        """If this is a model of the library, report what its ops round away until `undo` is run."""
        return False

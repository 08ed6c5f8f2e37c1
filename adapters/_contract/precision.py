"""What only a library with an autograd of its own has to say about low precision."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from gradbridge.adapters._contract.arrays import ArrayRole
from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Array

if TYPE_CHECKING:
    from gradbridge.adapters._contract.events import Listener

Stage: TypeAlias = Callable[..., list[Array]]  # from a library's flat arrays to the same


class PrecisionRole(ArrayRole):
    def autocast(self, dtype: str | None, undo: Undo) -> None:
        """Until `undo` is run, give the library's own products this half dtype, or none if None.

        It applies to the calling thread. A library that has no such policy runs as it is.
        """

    def scale_gradients(
        self, stage: Stage, arrays: Sequence[Array], *, native: bool
    ) -> list[Array]:
        """`stage(*arrays)`, whose backward is scaled by `scaling.factor_for` its incoming gradient.

        A `native` stage is written in this library, and so may close over its tracked arrays.
        """
        raise BridgeTypeError(
            f"A stage cannot scale the gradients of {self.name}. Leave scale_gradients off, and "
            "scale the loss."
        )

    def watch(self, undo: Undo) -> None:
        """Until `undo` is run, report what the library's ops lose under `gb.amp.autocast`."""

    def watch_layers(self, model: object, listener: "Listener", undo: Undo) -> bool:
        """If this is a model of the library, report what its ops round away until `undo` is run."""
        return False

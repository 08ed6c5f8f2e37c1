"""How the tape joins a library whose arrays carry their own graph.

The library orders the work and decides when it is freed, but the tape's gradients never pass
through it. Each tape node is represented there by a *token*, an array without data.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from gradbridge.adapters._contract.types import Array, TreeLeaf


@dataclass
class Sweep:
    """One backward call of the library. It is dropped when that call ends, however it ends."""

    retain_graph: bool
    create_graph: bool
    state: Any = None  # the tape's own


class Autograd(Protocol):
    """What the tape needs of such a library's autograd. Only torch's adapter supplies one."""

    def enabled(self) -> bool:
        """Whether the library's grad mode is on."""

    def enable(self) -> AbstractContextManager[Any]:
        """A block in which the library's grad mode is on."""

    def refusing_exports(self) -> AbstractContextManager[Any]:
        """A block that raises at its end if a recording array was asked for through DLPack."""

    def in_backward(self) -> bool:
        """Whether this thread is running one of the library's backward calls."""

    def sweep(self) -> Sweep | None:
        """That backward call, if there is one."""

    def rerun_depth(self, *, opaque: bool) -> int:
        """A number that grows with each region around the caller that backward will run again.

        With `opaque`, only regions count whose insides the library's graph does not show.
        """

    def observe(self, array: Array, see: Callable[[Any], None]) -> None:
        """Have backward show `see` the array's gradient."""

    def enter(self, array: Array, pull: Callable[[Sweep], Any]) -> Array:
        """A token that depends on `array`. In backward, `pull` gives that array's gradient."""

    def step(self, tokens: Sequence[Any], run: Callable[[Sweep], None]) -> Array:
        """A token that depends on `tokens`. With none it is a leaf, run only by a full backward."""

    def leave(self, token: Array, value: object, push: Callable[[Sweep, Any], None]) -> Array:
        """`value`, made to depend on `token`. In backward, `push` receives its gradient."""

    def backward(
        self, root: Array, inputs: Sequence[Array] | None, *, retain_graph: bool, create_graph: bool
    ) -> None:
        """Run backward from a token: to every leaf, or only as far as the tokens `inputs`."""

    def reaches_leaves(self, root: Array, besides: Sequence[Any]) -> bool:
        """Whether a token depends on any leaf other than the leaf tokens `besides`."""

    def is_leaf(self, array: Array) -> bool:
        """Whether the array was not computed from one that is recording."""

    def takes_gradient(self, leaf: TreeLeaf) -> bool:
        """Whether the leaf has a gradient, or backward could give it one."""

    def gradient_memory(self, leaf: TreeLeaf) -> dict[Any, Any]:
        """The dense arrays that hold this process's share of the leaf's gradient, to be edited.

        Two leaves that share such an array give it the same key.
        """

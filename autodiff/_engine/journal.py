"""The record that lets part of a backward pass run again, with masks. See `passes.py`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gradbridge.adapters._contract.kernels import Guard
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.graph import Ghost, Node, OpNode
from gradbridge.autodiff._engine.replay import Recipe
from gradbridge.autodiff._engine.saved import Saved
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand


class Seed(NamedTuple):
    """A gradient that did not come from one of the journal's nodes."""

    target: Ghost
    grad: Result
    used: Callable[[], Array] | None  # gives the mask of its used elements, unless all are


class Journal:
    """What a pass has done since its first node that left an element out.

    The pass gives up ownership of the gradients that are kept here, so none is written in place.
    """

    def __init__(self, waiting: dict[Ghost, Operand], owned: set[Ghost]) -> None:
        self.waiting, self.owned = waiting, owned  # the pass's gradients when the journal began
        self.seeds: list[Seed] = []  # the gradients that came later from outside the pass
        self.nodes: list[Node] = []  # in order, with some that have not run yet
        self.results: dict[Node, list[Result]] = {}  # of the rules that must run only once
        # For a pass that is itself recorded: from the node of each product of a gradient and a
        # slope, to the op that has this slope and the position of its operand.
        self.products: dict[Node | None, tuple[Node, int]] = {}
        self.saved: dict[OpNode, Saved | None] = {}  # what the pass has freed since
        self._guards_and_replays: dict[OpNode, tuple[tuple[Guard, ...], tuple[Recipe, ...]]] = {}

    def keep(self, node: OpNode) -> None:
        """Hold what a node has saved, before the pass frees it."""
        self.saved[node] = node.saved
        if node.guards or node.replays:
            self._guards_and_replays[node] = node.guards, node.replays

    @contextlib.contextmanager
    def unfreed(self) -> Iterator[None]:
        """A block in which the nodes get back the saved values that the pass has freed."""
        try:
            for node, saved in self.saved.items():
                node.saved = saved
            for node, pair in self._guards_and_replays.items():
                node.guards, node.replays = pair
            yield
        finally:
            for node in self.saved:
                node.release()

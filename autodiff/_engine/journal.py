"""What it takes to run part of a backward pass a second time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.graph import Ghost, Node, OpNode
from gradbridge.autodiff._engine.saved import Saved
from gradbridge.autodiff._tensor import Operand


class Seed(NamedTuple):
    """A gradient that did not come from one of the journal's nodes."""

    target: Ghost
    grad: Operand
    used: Callable[[], Array] | None  # gives the mask of its used elements, unless all are


class Journal:
    """A pass since the first node that left an element out. Nothing here is written in place."""

    def __init__(self, waiting: dict[Ghost, Operand], owned: set[Ghost]) -> None:
        self.waiting, self.owned = waiting, owned  # the pass's gradients when the journal began
        self.seeds: list[Seed] = []  # those that came later
        self.nodes: list[Node] = []  # in order, with some that have not run yet
        self.results: dict[Node, list[Operand]] = {}  # of the rules that must run only once
        # In a recorded pass, the call and the operand of each gradient that a slope went into.
        self.products: dict[Node | None, tuple[Node, int]] = {}
        self.saved: dict[OpNode, Saved | None] = {}  # what the pass has freed since
        self._sources: dict[OpNode, tuple[Any, Any]] = {}  # and their guards and recipes, if any

    def keep(self, node: OpNode) -> None:
        """Hold what a node has saved, before the pass frees it."""
        self.saved[node] = node.saved
        if node.guards or node.replays:
            self._sources[node] = node.guards, node.replays

    @contextlib.contextmanager
    def unfreed(self) -> Iterator[None]:
        """A block in which the nodes have again what the pass has freed."""
        try:
            for node, saved in self.saved.items():
                node.saved = saved
            for node, sources in self._sources.items():
                node.guards, node.replays = sources
            yield
        finally:
            for node in self.saved:
                node.release()

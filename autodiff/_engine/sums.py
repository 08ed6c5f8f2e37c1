"""Summing the gradients that reach each node, and passing on those of nodes without rules."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.accumulator import Accumulator
from gradbridge.autodiff._engine.graph import Ghost, Node, OutputNode, Read, Write
from gradbridge.autodiff._engine.places import WHOLE, Place
from gradbridge.autodiff._engine.replay import Recipe, Stored
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand


def within(node: Ghost | Stored | Recipe) -> contextlib.AbstractContextManager[object]:
    """A block that runs on the device and stream of a node, or of a value that was kept."""
    return NOTHING if node.scope is None else node.scope()


class Patch(NamedTuple):
    """A gradient that is zero except at one place.

    A rule may return one, so that a loop over an array's rows does not fill a whole array per row.
    """

    place: Place
    values: Result


class Sums:
    """The gradient so far of each node: a raw array or, if the pass is itself recorded, a Tensor.

    A gradient is *owned* if the pass allocated it and nobody else has seen it. Only those are
    written in place, and only those are handed out without a copy.
    """

    def __init__(self, *, create_graph: bool) -> None:
        self.create_graph = create_graph
        self.wanted: set[Node] | None = None  # the only nodes that need gradients, if not all do
        self._grads: dict[Ghost, Any] = {}
        self._owned: set[Ghost] = set()

    def _add(self, target: Ghost, grad: Operand, owned: bool) -> None:
        """Add a gradient that fits its target."""
        held = self._grads.get(target)
        if type(held) is Accumulator:
            held.add(WHOLE, grad)
            return
        if held is not None:
            if self.create_graph:  # a recorded sum would not reuse memory
                grad, owned = held + grad, True
            elif target.adapter.computes_in_numpy:
                grad, owned = target.adapter.add(held, grad), True
            elif target in self._owned:
                held += grad
                grad = held
            elif owned:
                grad += held
            else:
                grad, owned = held + grad, True
        self._grads[target] = grad
        if owned:
            self._owned.add(target)

    def take(self, target: Ghost) -> tuple[Result, bool]:
        """The summed gradient, or None, and whether it is owned."""
        grad = self._grads.pop(target, None)
        return (grad.value(), True) if type(grad) is Accumulator else (grad, target in self._owned)

    def take_owned(self, target: Ghost) -> Array:
        """The summed gradient as a raw array that shares memory with nothing, or None."""
        grad, owned = self.take(target)
        if type(grad) is Tensor:
            grad, owned = grad._checked(), False
        if grad is None or owned or target.adapter.immutable:
            return grad
        return target.adapter.clone(grad)

    def _hand_on(self, node: Any) -> None:
        """Pass a node's gradient on unchanged, as a transform's argument or an op's output does."""
        if node.parents and node in self._grads:
            self._add(
                node.output if type(node) is OutputNode else node.parents[0], *self.take(node)
            )

    def _wants(self, node: Node | None) -> TypeGuard[Node]:
        return node is not None and (self.wanted is None or node in self.wanted)

    def _accumulator(self, target: Node, like: Operand | None) -> Accumulator:
        """The target's gradient so far, in a form that can be changed in place."""
        held = self._grads.get(target)
        if type(held) is Accumulator:
            return held
        if held is None:
            total = Accumulator.empty(target, like, recorded=self.create_graph)
        else:
            node = held._node if type(held) is Tensor else None
            # NumPy's own copy is quicker than the adapter's, which aligns the memory.
            borrowed = type(held) is np.ndarray and target not in self._owned and target.parents
            array = held.copy() if borrowed else self.take_owned(target)
            if type(array) is not np.ndarray:
                array = target.adapter.values(array)  # a scalar becomes an array
            total = Accumulator(target, array, node, recorded=self.create_graph)
        self._grads[target] = total
        return total

    def _add_at(self, node: Node, parent: Node, place: Place, grad: Operand) -> None:
        if parent.scope is None or parent.scope is node.scope:
            self._accumulator(parent, grad).add(place, grad)
        else:
            with parent.scope():
                self._accumulator(parent, grad).add(place, grad)

    def _read_vjp(self, node: Read) -> None:
        """Add a `Read`'s gradient at its place in the parent's."""
        grad, parent = self.take(node)[0], node.parents[0]
        if grad is None or not self._wants(parent):
            return
        if type(total := self._grads.get(parent)) is Accumulator and parent.scope is None:
            total.add(node.place, grad)  # a fast path, for loops over elements
        else:
            self._add_at(node, parent, node.place, grad)

    def _write_vjp(self, node: Write) -> None:
        """Split a `Write`'s gradient: the place goes to `values`, and the rest to `before`."""
        if node not in self._grads:
            return
        total, (before, values) = self._accumulator(node, None), node.parents
        del self._grads[node]
        if self._wants(values):
            self._send_unchanged(node, values, total.extract(node.place))
        if not self._wants(before):
            return
        if not node.adds:
            total.clear(node.place)
        if type(before) is Write and before not in self._grads and before.scope is node.scope:
            self._grads[before] = total
        else:
            self._send_unchanged(node, before, total.value())

    def _send_unchanged(self, node: Node, parent: Node, grad: Operand) -> None:
        """Send an owned gradient that fits."""
        if parent.scope is None or parent.scope is node.scope:
            self._add(parent, grad, True)
        else:
            with parent.scope():
                raw = type(grad) is not Tensor
                self._add(parent, parent.adapter.clone(grad) if raw else grad, True)


# How each kind of node without rules passes its gradient on, if not unchanged to its one parent.
ROUTES: dict[type, Callable[[Any, Any], None]] = {Read: Sums._read_vjp, Write: Sums._write_vjp}

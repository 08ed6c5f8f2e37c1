"""A gradient that is summed in place, so that each read or write of a part costs that part."""

import math

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, Index
from gradbridge.autodiff._engine.graph import Ghost, Node, Read, Write
from gradbridge.autodiff._engine.places import Place, Window, is_row_major
from gradbridge.autodiff._tensor import Result, Tensor, data_of
from gradbridge.autodiff._types import Operand


class Accumulator:
    """The gradient of one node, in memory that only the pass has.

    In a pass that is itself recorded, each change is a `Write` and each extract a `Read`. The two
    are each other's derivatives, so every order costs the same.
    """

    __slots__ = ("_ghost", "_node", "_recorded", "_row_major", "array")

    def __init__(self, ghost: Ghost, array: Array, node: Node | None, *, recorded: bool) -> None:
        self._ghost, self.array, self._node, self._recorded = ghost, array, node, recorded
        self._row_major = False

    @classmethod
    def empty(cls, ghost: Ghost, like: Operand | None, *, recorded: bool) -> "Accumulator":
        """No gradient yet. `like` is on the right device."""
        adapter = ghost.adapter
        if adapter is NUMPY:
            zeros = np.zeros(ghost.shape, dtype=ghost.dtype)
        else:
            device = adapter.native_device(data_of(like))
            zeros = adapter.xp.zeros(ghost.shape, dtype=ghost.dtype, device=device)
        total = cls(ghost, zeros, None, recorded=recorded)
        total._row_major = True
        return total

    def add(self, place: Place, grad: Operand) -> None:
        window, key, gathers = place
        if type(grad) is Tensor:
            if grad._node is not None:
                self._node = Write(self._ghost, self._node, grad._node, place, adds=True)
            grad = grad._checked()
        if window is not None and window.repeats:
            self._add_one_by_one(window, key, grad)
            return
        view = self.array if window is None else self._view(place)
        if gathers:
            self._ghost.adapter.add_at(view, key, grad)
        else:
            view = view[key]
            if view.ndim:
                view += grad
            else:
                self._view(place)[key] = view + grad

    def _add_one_by_one(self, window: Window, key: Index, grad: Array) -> None:
        """`+=` on a view whose elements overlap would count only one of them."""
        ghost, adapter = self._ghost, self._ghost.adapter
        flat = self._view(Place(Window(0, (math.prod(ghost.shape),), (1,), window.part), ...))
        if adapter is NUMPY:  # for which one axis is several times as quick
            np.add.at(flat, window.positions(key).ravel(), grad.ravel())
        else:
            adapter.add_at(flat, (adapter.from_host(window.positions(key), ghost.device),), grad)

    def extract(self, place: Place) -> Result:
        """A copy of the gradient at a place."""
        adapter = self._ghost.adapter
        part = self._view(place)[place.key]
        part = part if place.gathers else adapter.copy_in_order(part)
        if not self._recorded:
            return part
        return Tensor(part, adapter, self._node and Read(part, self._node, place))

    def clear(self, place: Place) -> None:
        self._view(place)[place.key] = 0
        if self._node is not None:
            self._node = Write(self._ghost, self._node, None, place, adds=False)

    def value(self) -> Result:
        """The sum so far, after which the Accumulator must not change."""
        return Tensor(self.array, self._ghost.adapter, self._node) if self._recorded else self.array

    def _view(self, place: Place) -> Array:
        """The array to which the place's key applies. A window needs row-major memory."""
        if place.window is None:
            return self.array
        adapter = self._ghost.adapter
        if not self._row_major and not is_row_major(self.array, adapter):
            self.array = adapter.clone(self.array)
        self._row_major = True
        return place.window.of(self.array, adapter)

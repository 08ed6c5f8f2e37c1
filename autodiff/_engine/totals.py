"""A gradient that is summed in place, so that each read or write of a part costs that part."""

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.graph import Ghost, Node, Read, Write
from gradbridge.autodiff._engine.places import Place, is_row_major
from gradbridge.autodiff._tensor import Operand, Tensor

_MARKS = {"real": ("bool", True), "complex": ("complex64", 1 + 1j)}  # a mark for each part


class Total:
    """The gradient of one node, in memory that only the pass has.

    In a pass that is itself recorded, each change is a `Write` and each extract a `Read`. The two
    are each other's derivatives, so every order costs the same.

    Zeros times an infinite slope are NaN, so a write that nobody read must get no gradient at all.
    A gradient of zero does not show that, and `_reached` marks the elements that were read.
    """

    __slots__ = ("_ghost", "_node", "_reached", "_recorded", "_row_major", "array")

    def __init__(self, ghost: Ghost, array: Array, node: Node | None, *, recorded: bool) -> None:
        self._ghost, self.array, self._node, self._recorded = ghost, array, node, recorded
        self._reached: Array = None  # stands for all
        self._row_major = False

    @classmethod
    def empty(cls, ghost: Ghost, like: Operand, *, recorded: bool) -> "Total":
        """No gradient yet. `like` is on the right device."""
        adapter = ghost.adapter
        device = adapter.native_device(like._data if type(like) is Tensor else like)
        zeros = adapter.xp.zeros(ghost.shape, dtype=ghost.dtype, device=device)
        total = cls(ghost, zeros, None, recorded=recorded)
        total._row_major = True
        if type(ghost) is Write:
            total._reached = total._marks(False)
        return total

    def add(self, place: Place, grad: Operand) -> None:
        window, key, gathers = place
        if type(grad) is Tensor:
            if grad._node is not None:
                self._node = Write(self._ghost, self._node, grad._node, place, adds=True)
            grad = grad._checked()
        view = self.array if window is None else self._view(place)
        if gathers:
            self._ghost.adapter.add_at(view, key, grad)
        else:
            view = view[key]
            if view.ndim:
                view += grad
            else:
                self._view(place)[key] = view + grad
        if self._reached is not None:
            marks = self._marks_in(place)
            marks[key] = self._mark(marks)

    def add_everywhere(self, place: Place, grad: Operand) -> None:
        self._reached = None
        self.add(place, grad)

    def extract(self, place: Place) -> Operand:
        """A copy of the gradient at a place, or None if nothing there was read."""
        adapter = self._ghost.adapter
        if self._reached is not None and not self._marks_in(place)[place.key].any():
            return None
        part = self._view(place)[place.key]
        part = part if place.gathers else adapter.copy_in_order(part)
        if not self._recorded:
            return part
        return Tensor(part, adapter, self._node and Read(part, self._node, place))

    def clear(self, place: Place) -> None:
        self._view(place)[place.key] = 0
        if self._node is not None:
            self._node = Write(self._ghost, self._node, None, place, adds=False)
        if self._reached is None:
            self._reached = self._marks(True)
        self._marks_in(place)[place.key] = False

    def is_reached(self) -> bool:
        return self._reached is None or bool(self._reached.any())

    def value(self) -> Operand:
        """The sum so far, after which the Total must not change."""
        return Tensor(self.array, self._ghost.adapter, self._node) if self._recorded else self.array

    def _view(self, place: Place) -> Array:
        if place.window is None:
            return self.array
        adapter = self._ghost.adapter
        if not self._row_major and not is_row_major(self.array, adapter):
            self.array = adapter.clone(self.array)
        self._row_major = True
        return place.window.of(self.array, adapter)

    def _marks(self, reached: bool) -> Array:
        adapter = self._ghost.adapter
        name, mark = _MARKS[KIND[self._ghost.dtype_name]]
        dtype, device = adapter.native_dtype(name), adapter.native_device(self.array)
        if reached:
            return adapter.xp.full(self._ghost.shape, mark, dtype=dtype, device=device)
        return adapter.xp.zeros(self._ghost.shape, dtype=dtype, device=device)

    def _marks_in(self, place: Place) -> Array:
        window = place.window
        return self._reached if window is None else window.of(self._reached, self._ghost.adapter)

    @staticmethod
    def _mark(marks: Array) -> bool | complex:
        return 1 + 1j if marks.itemsize == 8 else True

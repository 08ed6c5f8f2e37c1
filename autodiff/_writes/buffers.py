"""Plain NumPy arrays that hold tracked values.

An array stays NumPy's own until a tracked value is written to it. Its whole allocation then becomes
a `Buffer`, which adds a gradient to that memory. Writes go to the array itself, so it always has
the values of the plain call. `read` gives the Tensor for any view of the memory, however that view
was made.
"""

import threading
import weakref
from typing import Protocol

import numpy as np

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.graph import Ghost, Node
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._writes.assign import open_for_writes
from gradbridge.autodiff._writes.exports import PlainBase
from gradbridge.autodiff._writes.memory import Alias, SharedMemory, overlaps_itself, written_view


class Claim(Protocol):
    """An entry of `CLAIMS`, which says that an allocation may hold tracked values."""

    def buffer(self) -> "Buffer | None":
        """The buffer that the allocation is at present, if it is one."""


# By the id of the array that owns the memory. One table serves all threads, so that no followed
# code can take a buffer for a constant.
CLAIMS: dict[int, Claim] = {}


class Buffers(dict[int, "Buffer"]):
    """The buffers of one call, by the id of each root. A buffer leaves when its root is freed."""

    def __init__(self) -> None:
        self.is_open = True  # cleared in one step, so an interrupt leaves no array claimed
        self.writer: int | None = threading.get_ident()  # the only thread that may write

    def add(self, buffer: "Buffer") -> "Buffer":
        self[buffer.key] = CLAIMS[buffer.key] = buffer
        return buffer

    def reopen(self) -> None:
        """Claim the arrays again, for reading only."""
        self.is_open, self.writer = True, None
        CLAIMS.update(self)

    def withdraw(self) -> None:
        """Remove the claims of a call that has ended."""
        for buffer in list(self.values()):
            if CLAIMS.get(buffer.key) is buffer:
                del CLAIMS[buffer.key]


class Buffer:
    """A plain allocation that holds tracked values. `root` is the array that owns its memory.

    The buffer's Tensors view the root's own memory, unless it has a `storage`: an array with the
    same layout, which is on another device or belonged to a Tensor first.
    """

    def __init__(self, array: np.ndarray, call: Buffers) -> None:
        root = NUMPY.root(array)
        key = self.key = id(root)
        self.call, self.root = call, weakref.ref(root, lambda _: _forget(key, call))
        self._dtype = root.dtype if root.dtype.kind in "fc" else array.dtype
        offset = 0 if array is root else NUMPY.address(array) - NUMPY.address(root)
        self._start = offset % array.itemsize  # the bytes before the first whole element
        self._layout = self.memory = _memory_at(self._whole(root), NUMPY, None)
        self.storage: Array = None
        self.is_stale = False  # whether the plain memory misses the writes

    def buffer(self) -> "Buffer | None":
        return self if self.call.is_open else None

    def _whole(self, root: np.ndarray) -> np.ndarray:
        """The allocation as a row-major array. Aligned memory is allocated as bytes."""
        if root.dtype != self._dtype:
            count = (root.size - self._start) // self._dtype.itemsize
            return np.ndarray((count,), self._dtype, root, self._start)
        return root if root.flags.c_contiguous else root.ravel("K")

    def tensor(self, view: np.ndarray) -> Tensor:
        """The Tensor for a view of the plain memory."""
        flags, whole = view.flags, self._layout.ghost
        if view.dtype != self._dtype and view.dtype != np.empty(0, self._dtype).real.dtype:
            raise cannot_hold(f"A view of {self._dtype} as {view.dtype}", "Use astype")
        is_whole = view.shape == whole.shape and flags.c_contiguous and view.dtype == self._dtype
        read_only = not flags.writeable or self.call.writer != threading.get_ident()
        alias = Alias(self.memory, True, read_only or not (is_whole or _is_disjoint(view)))
        if self.storage is None:
            tensor = written_view(view, alias)
        elif is_whole:
            tensor = written_view(self.storage, alias)
        else:
            window, adapter = self._layout.window_of(view), self.memory.ghost.adapter
            if adapter is not NUMPY and min(window.strides, default=0) < 0:
                raise cannot_hold(f"A reversed view, in {adapter.name},", "Use np.flip")
            tensor = written_view(window.of(self.storage, adapter), alias)
        if is_whole:
            tensor._alias.window = None
        return tensor

    def move_to(self, adapter: Adapter, device: str | None = None) -> None:
        """Continue in a copy of the memory, which the plain array no longer sees."""
        whole = self._whole(self.root())  # type: ignore[arg-type]
        self.storage = Move(whole, adapter, device, copy=True, quiet=True).array
        self.memory, self.is_stale = _memory_at(self.storage, adapter, self.memory.node), True

    def refresh(self) -> None:
        """Give the plain array the present values."""
        if self.is_stale and (root := self.root()) is not None and root.flags.writeable:
            self._whole(root)[...] = Move(self.storage, NUMPY, quiet=True).array


def buffer_of(array: np.ndarray) -> Buffer | None:
    """The buffer that the array, of any subclass, is a view of."""
    claim = CLAIMS.get(id(array if array.base is None else NUMPY.root(array)))
    return None if claim is None else claim.buffer()


def read(value: object) -> Result:
    """The Tensor for a plain view of a buffer. Any other value is returned itself."""
    if CLAIMS and type(value) is np.ndarray and (buffer := buffer_of(value)):
        return buffer.tensor(value)
    return value


def new_buffer(array: np.ndarray, call: Buffers) -> Buffer:
    """Make a buffer of the allocation that a floating array lies in."""
    root = NUMPY.root(array)
    if not array.flags.writeable:
        raise ValueError("assignment destination is read-only")
    if root.base is not None and type(root.base) is not bytes:
        # Its owner could read the memory, or hand out another array over it, unnoticed.
        owner = type(root.base).__name__
        raise cannot_hold(f"An array over the memory of a {owner}", "Write to its copy()")
    if root.dtype.kind not in "fc" and not (root.dtype == np.uint8 and root.ndim == 1):
        raise cannot_hold(f"This view of an array of {root.dtype}", "Write to an array of its own")
    return call.add(Buffer(array, call))


def plain_view(tensor: Tensor, call: Buffers) -> np.ndarray:
    """The reverse of `read`: a plain array over a Tensor's memory, which shares its writes."""
    open_for_writes(tensor)
    data, memory = tensor._data, tensor._alias.memory
    if buffer_of(data) is None:
        # A root of its own lives only as long as plain views do, whatever Tensors remain.
        whole = NUMPY.root(data)
        buffer = Buffer(root := np.asarray(PlainBase(whole)), call)
        buffer.memory, buffer.storage = memory, whole
        call.add(buffer)
        data = buffer._layout.window_of(data).of(root, NUMPY)
    view = data.view()
    view.flags.writeable &= not tensor._alias.read_only
    return view


def cannot_hold(what: str, remedy: str) -> BridgeTypeError:
    return BridgeTypeError(f"{what} cannot hold tracked values. {remedy}.")


def _memory_at(whole: Array, adapter: Adapter, node: Node | None) -> SharedMemory:
    memory = SharedMemory(Tensor(None, adapter, node))
    memory.open_at(whole, Ghost(whole, adapter))
    return memory


def _forget(key: int, call: Buffers) -> None:
    call.pop(key, None)
    CLAIMS.pop(key, None)


def _is_disjoint(view: np.ndarray) -> bool:
    return view.flags.forc or not overlaps_itself(view, NUMPY)

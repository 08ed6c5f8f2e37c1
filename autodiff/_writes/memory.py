"""Memory that several Tensors view, and how each of them follows a write.

Backward, recipes and other libraries may hold a Tensor's array, and count on its values. So the
first write moves the Tensor and all its views to a private copy. From then on that memory is
`BORROWED`: it changes in place, and whoever keeps a part of it must copy that part.
"""

import operator
import weakref
from typing import Any

from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.graph import Ghost, Leaf, Node, Read, Write, clock
from gradbridge.autodiff._engine.places import Place, RecentPlaces, Window, is_row_major
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import BORROWED, Tensor

_UNKNOWN: Any = object()


class SharedMemory:
    """One allocation, and the node of its present contents."""

    __slots__ = (
        "_first", "_itemsize", "_limit", "_start", "_views", "argument", "created_at", "exports",
        "ghost", "is_leaf", "node", "places", "since", "written",
    )  # fmt: skip

    def __init__(self, base: Tensor) -> None:
        self._first = base._data  # the array from whose address the windows are counted
        self.node = base._node
        self.created_at, self.argument = base._created_at, base._argument  # as the base Tensor's
        self.is_leaf = base._is_leaf  # then a write changes the values, and the node stays
        self.written = False
        self.since = 0  # the clock at the last write
        self.exports: tuple[weakref.ref[object], ...] = ()  # plain arrays that would miss a write
        self._views: list[weakref.ref[Tensor]] = []  # once written, only those that have a node
        self._limit = 16  # the length of `_views` at which the dead references are dropped

    def add_view(self, view: Tensor) -> None:
        self._views.append(weakref.ref(view))
        if len(self._views) > self._limit:
            self._views = [each for each in self._views if each() is not None]
            self._limit = 16 + 2 * len(self._views)

    def views(self) -> list[Tensor]:
        found = {id(view): view for view in map(operator.call, self._views)}.values()
        return [x for x in found if x is not None and x._alias and x._alias.memory is self]

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether anything but this Tensor could see a write."""
        if self.written:
            return True
        for each in self._views:
            view = each()
            if view is not None and view is not tensor and view._alias is not None:
                return True
        return False

    def open_at(self, whole: Array, ghost: Ghost) -> None:
        """From now on, writes go to this row-major array."""
        self.ghost, self.written = ghost, True
        self._count_from(whole, 0)
        self.places = RecentPlaces()

    def move(self, writer: Tensor) -> None:
        """Prepare for the first write: copy the memory, and point every view at the copy.

        Each view keeps its strides, since those decide whether a later reshape is a view too.
        """
        adapter, first = writer._adapter, self._first
        writer._checked()
        self.ghost = Ghost(first, adapter)
        compact = is_row_major(first, adapter)
        before, size = (0, 0) if compact else _span(first, adapter)
        whole = adapter.copy_in_order(first) if compact else adapter.zeros((size,), first)
        self._count_from(first, before)
        if not compact:
            place = Place(self.window_of(first), ...)
            place.window.of(whole, adapter)[...] = first  # type: ignore[union-attr]
            if self.node is not None:
                self.node = Write(Ghost(whole, adapter), None, self.node, place, adds=False)
        for view in self.views():
            alias = view._alias
            if compact and view._data is first:
                view._data, alias.window = whole, None
            else:
                alias.window = self.window_of(view._data)
                view._data = alias.window.of(whole, adapter)
            view._guards, view._source = BORROWED, None
        self.open_at(whole, Ghost(whole, adapter))

    def _count_from(self, array: Array, before: int) -> None:
        """Count the offsets of windows from `before` elements ahead of the array's first."""
        self._first, self._start, self._itemsize = array, -before * array.itemsize, array.itemsize
        if self.ghost.adapter is NUMPY:  # whose memory never moves, as a lazy clone of torch's does
            self._first, self._start = None, self._start + NUMPY.address(array)

    def window_of(self, view: Array) -> Window:
        """Where a raw view lies in this memory."""
        adapter, size = self.ghost.adapter, self._itemsize
        start = self._start if self._first is None else self._start + adapter.address(self._first)
        offset, inside = divmod(adapter.address(view) - start, size)
        part = None if view.itemsize == size else "imag" if inside else "real"
        strides = tuple([stride // size for stride in adapter.strides(view)])
        return Window(offset, tuple(view.shape), strides, part)

    def changed(self, node: Node | None) -> None:
        """Note a write. Each view gets its new node when it is next asked for one."""
        self.node, self.since = self.node if self.is_leaf else node, clock()
        for each in self._views:
            view = each()
            if view is not None and (alias := view._alias) is not None and alias.is_current:
                view._known_node, alias.is_current, alias.kept = None, False, None
        self._views = []


class Alias:
    """What ties one Tensor to a SharedMemory: where it lies, and whether its node is up to date."""

    __slots__ = ("is_current", "kept", "leaf", "memory", "read_only", "since", "tracks", "window")

    def __init__(self, memory: SharedMemory, tracks: bool, read_only: bool) -> None:
        self.memory, self.read_only = memory, read_only
        self.tracks = tracks  # it was not made under no_grad
        self.since = 0  # the clock when the Tensor was made, if it was made without a node
        self.leaf: Leaf | None = None  # a leaf keeps this node through every write
        self.window: Window | None = _UNKNOWN  # None if the Tensor is the whole memory
        self.is_current = True  # no write has come since the Tensor's `_known_node` was set
        self.kept: Array = None  # the copy that `Tensor._stable` hands out until the next write

    def window_of(self, view: Tensor) -> Window | None:
        if self.window is _UNKNOWN:
            self.window = self.memory.window_of(view._data)
        if self.read_only and self.window and overlaps_itself(view._data, view._adapter):
            return self.window._replace(repeats=True)
        return self.window

    def node_of(self, view: Tensor) -> Node | None:
        """Give the Tensor its node for the present contents."""
        node = self.memory.node if self.tracks else None
        if self.leaf is not None:
            node = self.leaf
        elif node is not None and (window := self.window_of(view)) is not None:
            node = Read(view._data, node, Place(window, ...))
            node.order = max(self.since, self.memory.since)  # as if it had been made at once
        view._known_node, self.is_current = node, True
        self.memory.add_view(view)
        return node


def alias_of(tensor: Tensor) -> Alias:
    """The Tensor's Alias. One that has no views yet is the whole of a new SharedMemory."""
    if tensor._alias is None:
        memory = SharedMemory(tensor)
        tensor._alias = Alias(memory, True, False)
        tensor._alias.leaf = tensor._node if tensor._is_leaf else None
        memory.add_view(tensor)
    return tensor._alias


def link(view: Tensor, base: Tensor) -> Tensor:
    """Note that a new Tensor, which has its node, lies in another's memory."""
    of = base._alias or alias_of(base)
    view._alias = Alias(of.memory, of.tracks and MODES.get().grad, of.read_only)
    of.memory.add_view(view)
    return view


def is_written(tensor: Tensor) -> bool:
    """Whether the Tensor lies in memory that has been moved for writing, and changes in place."""
    return tensor._alias is not None and tensor._alias.memory.written


def written_view(data: Array, alias: Alias) -> Tensor:
    """A view of written memory. It reads that directly, however many views led to it."""
    view = Tensor(data, alias.memory.ghost.adapter, None, BORROWED)
    view._alias = Alias(alias.memory, alias.tracks and MODES.get().grad, alias.read_only)
    view._alias.is_current, view._alias.since = False, view._created_at
    return view


def overlaps_itself(array: Array, adapter: Adapter) -> bool:
    """Whether two elements may share bytes, or lie a fraction of an element apart."""
    if 0 in array.shape:
        return False
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, adapter.strides(array)), array.shape, strict=True)):
        if length > 1 and (stride < reach or stride % array.itemsize):
            return True
        reach += stride * (length - 1)
    return False


def _span(array: Array, adapter: Adapter) -> tuple[int, int]:
    """How many elements of the array's memory lie before its first, and how many in all."""
    if overlaps_itself(array, adapter):
        raise BridgeValueError(
            "This array's elements overlap in memory, as those of a broadcast array do, so it "
            "cannot be written through a view. Write to its copy()."
        )
    axes = zip(adapter.strides(array), array.shape, strict=True)
    reaches = [stride // array.itemsize * (length - 1) for stride, length in axes]
    return -sum(each for each in reaches if each < 0), 1 + sum(map(abs, reaches))

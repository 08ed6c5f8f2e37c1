"""`trace`: listening to every crossing, store and replay."""

import contextlib
import threading
import weakref
from typing import Any

import numpy as np

from gradbridge._trace.report import Crossing, Place, Report, Rounding
from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract import events, registry
from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._tensor import Operand


def trace() -> Block[Report]:
    """Report the crossings in the block, forward and backward, and what was stored and replayed.

    It hears every thread, because libraries run backward on their own. It keeps no array.
    """
    return _Trace(_listen)


class _Trace(Block[Report], contextlib.ContextDecorator):
    pass


def _listen(undo: Undo) -> Report:
    listener = _Reporter()

    def stop() -> None:
        with contextlib.suppress(ValueError):
            events.listeners.remove(listener)

    undo.append(stop)
    events.listeners.append(listener)
    return listener.report


class _Reporter:
    def __init__(self) -> None:
        self.report = Report()
        self._lock = threading.Lock()
        self._counted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def crossed(
        self,
        before: Array,
        after: Array,
        copied_because: str | None,
        between: tuple[str, str] | None = None,
    ) -> None:
        direction, line = events.ORIGIN.get() or (_direction(), "")
        source, target = map(_place, (before, after), between or (None, None))
        lost = (0, 0)
        if direction == "backward" and target.dtype == "float16" != source.dtype:
            lost = _lost(before, after)
        nbytes, shape = registry.owner_of(after).nbytes(after), tuple(after.shape)
        line = line or events.users_line()
        crossing = Crossing(direction, source, target, shape, nbytes, copied_because, line, *lost)
        self.report.crossings.append(crossing)

    def narrowed(self, op: str, exact: Array, rounded: Array) -> None:
        if _place(rounded).dtype == "float16" and any(lost := _lost(exact, rounded)):
            self.report.roundings.append(Rounding(op, *lost))

    def stored(self, op: str, nbytes: int, key: int, array: Operand = None) -> None:
        with self._lock:
            if key in self._counted:
                return
            with contextlib.suppress(TypeError):  # None and NumPy's scalars have no weak references
                self._counted[key] = array
            self.report.stored[op] = self.report.stored.get(op, 0) + nbytes

    def packed(self, op: str, nbytes: int, compressed: int, offloaded: int) -> None:
        with self._lock:
            self.report.stored[op] = self.report.stored.get(op, 0) + nbytes
            for sizes, size in (
                (self.report.compressed, compressed),
                (self.report.offloaded, offloaded),
            ):
                if size:
                    sizes[op] = sizes.get(op, 0) + size

    def replayed(self, op: str, nbytes: int) -> None:
        with self._lock:
            self.report.replayed[op] = self.report.replayed.get(op, 0) + nbytes


def _direction() -> str:
    backward = events.IN_BACKWARD.get() or any(graph.in_backward() for graph in registry.graphs())
    return "backward" if backward else "forward"


def _place(array: Operand, library: str | None = None) -> Place:
    adapter = registry.owner_of(array)
    return Place(library or adapter.name, adapter.device_of(array), adapter.dtype_of(array))


def _lost(exact: Array, rounded: Array) -> tuple[int, int]:
    """How many elements overflowed, and how many were flushed to zero."""
    if dtypes.KIND[_place(exact).dtype] != "real":
        return 0, 0
    exact, rounded = (Move(each, registry.NUMPY, quiet=True).array for each in (exact, rounded))
    overflowed = np.isfinite(exact) & ~np.isfinite(rounded)
    return int(overflowed.sum()), int(((exact != 0) & (rounded == 0)).sum())

"""`trace`: listening to every crossing, store and replay."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from gradbridge._trace.report import Crossing, Fault, Location, Report, Rounding
from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._arrays.move import Move, shape_of
from gradbridge.adapters._contract import events, registry
from gradbridge.adapters._contract.blocks import Block, Undo
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand


def trace(*modules: object) -> Block[Report]:
    """Report the block's crossings, what was stored and replayed, and where numbers went bad.

    It covers every thread, because libraries run backward on threads of their own, and it keeps no
    array. Inside JAX code it sees only the ops that this thread runs under `gb.amp.autocast`.

    Args:
        modules: torch modules whose layers are watched too, on this thread and in its backward.

    Returns:
        A context manager, which gives a `Report` and fills it until the block ends.

    Raises:
        BridgeTypeError: On entering the block, if one of `modules` is not a torch module.

    Example:
        >>> with gb.trace() as report:
        ...     half = gb.convert(np.array([1.0, 1e6]), "numpy", dtype="float16")
        >>> report.bytes_copied, report.faults[0].kind
        (4, 'overflow')
    """
    return _Trace(functools.partial(_listen, modules))


class _Trace(Block[Report], contextlib.ContextDecorator):
    pass


def _listen(modules: Sequence[object], undo: Undo) -> Report:
    listener = _Reporter()

    def stop() -> None:
        with contextlib.suppress(ValueError):
            events.listeners.remove(listener)

    undo.append(stop)
    events.listeners.append(listener)
    for adapter in registry.in_use():
        adapter.watch(undo)
    for module in modules:
        if not any(adapter.watch_layers(module, listener, undo) for adapter in registry.in_use()):
            raise BridgeTypeError(
                f"trace cannot watch the layers of a {type(module).__name__}. Pass a "
                "torch.nn.Module, or nothing."
            )
    return listener.report


class _Reporter:
    """The `events.Listener` that fills a report."""

    def __init__(self) -> None:
        self.report = Report()
        self._lock = threading.Lock()
        self._counted: weakref.WeakValueDictionary[int, Result] = weakref.WeakValueDictionary()

    def crossed(
        self,
        before: Array,
        after: Array,
        copied_because: str | None,
        between: tuple[str, str] | None = None,
    ) -> None:
        direction, line = events.ORIGIN.get() or (_direction(), "")
        source, target = map(_location_of, (before, after), between or (None, None))
        lost = (0, 0)
        line = line or events.users_line()
        is_narrowed = target.dtype != source.dtype and target.dtype in events.SHORT_RANGE
        if direction != "replay" and is_narrowed:
            lost = self._record_losses(events.Site(direction, "cast", line), before, after)
        nbytes, shape = registry.owner_of(after).nbytes(after), shape_of(after)
        crossing = Crossing(direction, source, target, shape, nbytes, copied_because, line, *lost)
        self.report.crossings.append(crossing)

    def narrowed(self, site: events.Site, exact: Array, rounded: Array) -> None:
        short = _location_of(rounded).dtype in events.SHORT_RANGE
        if short and any(lost := self._record_losses(site, exact, rounded)):
            self.report.roundings.append(Rounding(site.op, *lost))

    def made_nan(self, site: events.Site, count: int) -> None:
        self._add_fault("nan", site, count)

    def _record_losses(self, site: events.Site, exact: Array, rounded: Array) -> tuple[int, int]:
        """Add the faults of one rounding to the report, and return what `_lost` counts."""
        overflowed, flushed = _lost(exact, rounded)
        self._add_fault("overflow", site, overflowed)
        self._add_fault("flush", site, flushed)
        return overflowed, flushed

    def _add_fault(self, kind: str, site: events.Site, count: int) -> None:
        if count:
            fault = Fault(kind, site.direction, site.op, site.layer, site.line, count)
            self.report.faults.append(fault)

    def stored(self, op: str, nbytes: int, key: int, array: Operand | None = None) -> None:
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


def _location_of(array: Operand, library: str | None = None) -> Location:
    adapter = registry.owner_of(array)
    return Location(library or adapter.name, adapter.device_of(array), adapter.dtype_of(array))


def _lost(exact: Array, rounded: Array) -> tuple[int, int]:
    """How many elements overflowed, and how many were flushed to zero."""
    if dtypes.KIND[_location_of(exact).dtype] == "complex":
        return 0, 0
    exact, rounded = (Move(each, registry.NUMPY, quiet=True).array for each in (exact, rounded))
    rounded = rounded.astype(np.float32)
    overflowed = np.isfinite(exact) & ~np.isfinite(rounded)
    return int(overflowed.sum()), int(((exact != 0) & (rounded == 0)).sum())

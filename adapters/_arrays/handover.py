"""Handing one GPU's memory from library to library, in order.

DLPack makes the consumer's stream wait for the producer's. It orders nothing after that, and
allocators reuse memory as soon as the host lets go of it. So a hand-over is one of three kinds:

- Both libraries are on one stream, which orders everything, and they share the memory.
- The consumer copies, and the producer's stream waits for that copy.
- The memory is *leased*: it outlives the consumer's array until the consumer's stream has caught
  up. That is for a caller who insists on sharing, and a producer whose stream is out of reach.

`loans.py` has a cheaper way for the guest of `wrap`, whose host's stream orders the whole call.
"""

import atexit
import contextlib
import functools
import queue
import threading
import time
import weakref
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

from gradbridge.adapters._arrays import cuda
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.types import Array

CUDA = 2  # kDLCUDA
_GATHER_SECONDS = 0.002  # ended leases pile up this long, so that the thread seldom takes the GIL


class _EndedLease(NamedTuple):
    """An array whose view the consumer has dropped, but may still be reading on these streams."""

    consumer: Adapter
    gpu: int
    streams: tuple[cuda.Stream | None, ...]
    array: Array


_LeaseQueue: TypeAlias = queue.SimpleQueue[_EndedLease | None]  # None stops its thread


def together(source: Adapter, target: Adapter, index: int) -> bool:
    """Whether the next work of both libraries will run on one stream."""
    if source.streams is None or target.streams is None:
        return False
    return source.streams.current(index).handle == target.streams.current(index).handle


def refuse_under_capture(
    source: Adapter, target: Adapter, here: str, there: str, *, waits: bool
) -> None:
    """Raise if a CUDA graph is being captured, and could not repeat this move."""
    on_gpu = cuda.index_of(here) is not None or cuda.index_of(there) is not None
    if not on_gpu or (capturer := cuda.capturer()) is None:
        return
    if here != there:
        raise cuda.not_capturable(f"a move from {here} to {there}")
    if waits:
        raise cuda.not_capturable("copy=True, which waits for the GPU")
    for adapter in source, target:
        if adapter.streams is not capturer and cuda.open_scope(adapter.streams) is None:
            raise cuda.not_capturable(f"this move from {source.name} to {target.name}")


def share(
    array: Array, source: Adapter | None, target: Adapter, index: int, *, lease: bool
) -> Array:
    """The target's view of the array. A foreign array has no `source`."""
    view = _view(array, source, target, index)
    if lease:
        hold(array, view, target, index, _current(target, index))
    return view


def hold(
    array: Array, view: Array, target: Adapter, index: int, stream: cuda.Stream | None
) -> None:
    """Lease the array's memory to a view that the target has made on this stream."""
    arguments = _lease_queue(), target, index, stream, array
    weakref.finalize(target.memory(view), _end_lease, *arguments).atexit = False


def copy(array: Array, source: Adapter | None, target: Adapter, index: int) -> Array:
    """The array in the target's own memory. The source may be written or freed at once."""
    if source is None or source.streams is None:
        return target.clone(share(array, source, target, index, lease=True))
    result = target.clone(_view(array, source, target, index))
    if not together(source, target, index):
        # The protocol in reverse is the one way to wait for a library that hides its stream.
        with _on(source, index):
            _Export(result, target, index).__dlpack__(stream=source.streams.current(index).handle)
    return result


def _view(array: Array, source: Adapter | None, target: Adapter, index: int) -> Array:
    with _on(target, index):
        return target.from_dlpack(_Export(array, source, index))


def _on(adapter: Adapter | None, index: int) -> AbstractContextManager[object]:
    streams = adapter and adapter.streams
    return streams.device(index) if streams else contextlib.nullcontext()


class _Export:
    """An array whose `__dlpack__` runs on its own GPU, and gets a stream that it accepts.

    A producer exports on the *current* GPU, or refuses, and few consumers make that the right one.
    """

    def __init__(self, array: Array, owner: Adapter | None, index: int) -> None:
        self._array, self._owner, self._index = array, owner, index

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._index

    def __dlpack__(self, *, stream: int | None = None, **options: object) -> object:
        with _on(self._owner, self._index):
            producer = self._owner.to_dlpack(self._array) if self._owner else self._array
            return producer.__dlpack__(stream=cuda.handle_of(stream), **options)


def _end_lease(
    leases: _LeaseQueue, target: Adapter, index: int, first: cuda.Stream | None, array: Array
) -> None:
    """Queue a lease to be released. This is a finalizer, so it must neither wait nor lock."""
    # torch's engine may have taken the view to another stream, on which it is now dropped.
    leases.put(_EndedLease(target, index, (first, _current(target, index)), array))


def _current(adapter: Adapter, index: int) -> cuda.Stream | None:
    return None if adapter.streams is None else adapter.streams.current(index)


@functools.cache
def _lease_queue() -> _LeaseQueue:
    """The queue of ended leases, with the thread that serves it."""
    leases: _LeaseQueue = queue.SimpleQueue()

    def serve() -> None:
        while _release(leases):
            pass

    thread = threading.Thread(target=serve, name="gradbridge leases", daemon=True)
    thread.start()
    atexit.register(thread.join)  # a thread that is still inside CUDA at exit can abort the process
    atexit.register(leases.put, None)
    return leases


def _release(leases: _LeaseQueue) -> bool:
    """Let go of all ended leases after one wait per stream, and say whether more may come."""
    ended = [leases.get()]
    time.sleep(_GATHER_SECONDS)
    ended += [leases.get() for _ in range(leases.qsize())]
    waits = {
        (target, index, stream and stream.handle)
        for target, index, streams, _ in filter(None, ended)
        for stream in streams
    }
    for target, index, handle in waits:
        with contextlib.suppress(RuntimeError):  # a failed GPU fails the user's next call too
            if target.streams is None or handle is None:
                target.drain(f"cuda:{index}")
            else:
                target.streams.drain(index, handle)
    return all(ended)

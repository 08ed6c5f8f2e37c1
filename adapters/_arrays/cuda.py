"""CUDA streams: how a library's are reached, and how work moves onto one and back in order.

A stream is named by its GPU's index and its handle, which every library understands.
"""

import abc
import contextlib
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

LEGACY = 1  # the default stream, as DLPack spells it
_PER_THREAD = 2


def index_of(device: str) -> int | None:
    """The index of a single GPU, or None for any other device."""
    kind, _, index = device.partition(":")
    return int(index) if kind == "cuda" and index.isdigit() else None


def handle_of(pointer: int | None) -> int:
    """A stream as it may be given to any library, on any thread.

    DLPack forbids 0. torch refuses 2, which also means another stream on each thread; but CUDA
    orders all of those with the legacy stream, so that can stand for them.
    """
    return LEGACY if pointer in (None, 0, _PER_THREAD) else pointer


class Stream(NamedTuple):
    handle: int
    owner: Any = None  # keeps the stream from being destroyed


class Streams(abc.ABC):
    """The streams of a library that has a current device, and a current stream on each."""

    @abc.abstractmethod
    def current(self, index: int) -> Stream:
        """The stream on which this thread's next call on that GPU would run."""

    @abc.abstractmethod
    def device(self, index: int) -> AbstractContextManager[Any]:
        """Make a GPU current."""

    @abc.abstractmethod
    def using(self, index: int, handle: int) -> AbstractContextManager[Any]:
        """Make a stream of the current GPU current, without ordering anything."""

    @abc.abstractmethod
    def order(self, index: int, first: int, then: int) -> None:
        """Have the stream `then` wait for the work now queued on `first`. The host goes on."""

    @abc.abstractmethod
    def drain(self, index: int, handle: int) -> None:
        """Sleep until the work now queued on a stream is done. Only a helper thread calls this."""

    def scope(self, index: int, stream: Stream) -> "Scope":
        key = self, index, stream.handle
        return _scopes.get(key) or _scopes.setdefault(key, Scope(self, index, stream))


class Scope:
    """A library on one stream. Calling it gives a block that runs there, on any thread.

    The block waits for the stream that it leaves and for each stream that a live graph was recorded
    on, and all of those then wait for the block. So a backward pass has one order, whichever
    streams and threads it visits, and no allocator reuses what another stream has yet to read.
    With one stream in use, nothing waits.
    """

    __slots__ = ("__weakref__", "_index", "_stream", "_streams")

    def __init__(self, streams: Streams, index: int, stream: Stream) -> None:
        self._streams, self._index, self._stream = streams, index, stream

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        streams, index, handle = self._streams, self._index, self._stream.handle
        live = [reference() for reference in _scopes.valuerefs()]
        with streams.device(index):
            known = [streams.current(index), *(x._stream for x in live if x and x._index == index)]
            others = {stream.handle for stream in known} - {handle}
            for other in others:
                streams.order(index, other, handle)
            try:
                with streams.using(index, handle):
                    yield
            finally:
                for other in others:
                    streams.order(index, handle, other)


_scopes: weakref.WeakValueDictionary[Any, Scope] = weakref.WeakValueDictionary()

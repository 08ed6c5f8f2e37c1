"""CUDA streams: how a library's are reached, and how work moves onto one and back in order.

A stream is named by its GPU's index and its handle, which every library understands.
"""

import abc
import contextlib
import functools
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from gradbridge.adapters._contract.blocks import NOTHING
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array, Shape
from gradbridge.adapters._saving.link import Link

LEGACY = 1  # the default stream, as DLPack spells it
_PER_THREAD, _NO_WAIT = 2, -1


@functools.cache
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
    """A CUDA stream's handle, which is 1 for the default stream, and the object that owns it."""

    handle: int
    owner: object = None  # keeps the stream from being destroyed


class Streams(abc.ABC):
    """The streams of a library that has a current device, and a current stream on each."""

    takes_capsules = False  # its `from_dlpack` also takes a bare capsule, and then orders nothing

    @abc.abstractmethod
    def current(self, index: int) -> Stream:
        """The stream on which this thread's next call on that GPU would run."""

    @abc.abstractmethod
    def device(self, index: int) -> AbstractContextManager[object]:
        """Make a GPU current."""

    @abc.abstractmethod
    def using(self, index: int, handle: int) -> AbstractContextManager[object]:
        """Make a stream of the current GPU current, without ordering anything."""

    @abc.abstractmethod
    def order(self, index: int, first: int, then: int) -> None:
        """Have the stream `then` wait for the work now queued on `first`. The host goes on."""

    @abc.abstractmethod
    def drain(self, index: int, handle: int) -> None:
        """Sleep until the work now queued on a stream is done. Only a helper thread calls this."""

    def is_on(self, index: int, handle: int) -> bool:
        """Whether this thread's work is known to go to that stream, as things stand."""
        return self.current(index).handle == handle

    def capsule(self, array: Array) -> object:
        """An array on the current GPU as a DLPack capsule, for a consumer on the same stream."""
        return array.__dlpack__(stream=_NO_WAIT)

    def link(self, index: int) -> Link | None:
        """How arrays are offloaded from a GPU, if they can be. It is the same object each time."""
        return None

    # Optional: one library's allocator may serve another, as it must in a CUDA graph.

    def is_capturing(self) -> bool:
        """Whether this thread's work goes into a CUDA graph. Only `CAPTURERS` are asked."""
        return False

    def allocate(self, index: int, nbytes: int) -> tuple[int, object] | None:
        """The address of new memory on the current stream, and a block that holds it."""
        return None

    def array_in(self, block: Any, dtype: str, shape: Shape) -> Array:
        """A row-major array over the whole of a block from `allocate`."""
        raise NotImplementedError(f"{type(self).__name__} has allocate without array_in.")

    def allocating_from(
        self, lender: "Streams", index: int, handle: int
    ) -> AbstractContextManager[object]:
        """A block in which this thread's new arrays on that stream lie in the lender's blocks."""
        return NOTHING

    def block_of(self, array: Array, lender: "Streams") -> object | None:
        """The lender's block that a row-major array fills, if there is one."""
        return None

    def scope(self, index: int, stream: Stream) -> "Scope":
        key = self, index, stream.handle
        return _scopes.get(key) or _scopes.setdefault(key, Scope(self, index, stream))


class Scope:
    """A library on one stream. Calling it gives a block that runs there, on any thread.

    The block waits for the stream that it leaves and for each stream that a live graph was recorded
    on, and all of those then wait for the block. So a backward pass has one order, whichever
    streams and threads it visits, and no allocator reuses what another stream has yet to read.
    With one stream in use, nothing waits. Nor does it while a CUDA graph is captured, which may
    neither wait for outside work nor use memory that its own library does not hold for it.
    """

    __slots__ = ("__weakref__", "index", "stream", "streams")

    def __init__(self, streams: Streams, index: int, stream: Stream) -> None:
        self.streams, self.index, self.stream = streams, index, stream

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        streams, index, handle = self.streams, self.index, self.stream.handle
        with streams.device(index):
            others = set()
            memory: AbstractContextManager[object] = NOTHING
            if (lender := capturer()) is None:
                others.add(streams.current(index).handle)
                if len(_scopes) > 1:
                    live = [reference() for reference in _scopes.valuerefs()]
                    others.update(x.stream.handle for x in live if x and x.index == index)
                others.discard(handle)
            elif lender.current(index).handle != handle:
                raise not_capturable("work that began on another stream")
            elif lender is not streams:
                memory = streams.allocating_from(lender, index, handle)
            for other in others:
                streams.order(index, other, handle)
            token = _OPEN.set((*_OPEN.get(), self))
            try:
                with streams.using(index, handle), memory:
                    yield
            finally:
                _OPEN.reset(token)
                for other in others:
                    streams.order(index, handle, other)


_scopes: weakref.WeakValueDictionary[tuple[Streams, int, int], Scope] = (
    weakref.WeakValueDictionary()
)

_OPEN: ContextVar[tuple[Scope, ...]] = ContextVar("gradbridge streams", default=())
CAPTURERS: list[Streams] = []  # the libraries that can capture a CUDA graph add themselves


def open_scope(streams: Streams | None) -> Scope | None:
    """The innermost block in which this thread has put a library on a stream."""
    for scope in reversed(_OPEN.get()):
        if scope.streams is streams:
            return scope
    return None


def capturer() -> Streams | None:
    """The library that is capturing this thread's work in a CUDA graph."""
    for streams in CAPTURERS:
        if streams.is_capturing():
            return streams
    return None


def not_capturable(what: str) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"A CUDA graph is being captured, and it cannot hold {what}. It can hold a CuPy function "
        "that is called through gb.wrap with tensors of that GPU, and a bridge within torch on "
        "one GPU. Do anything else outside the graph."
    )

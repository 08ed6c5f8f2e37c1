"""GPU memory that a host lends to a guest of `wrap` which only reads it, and the guest's results.

A guest that has `streams` works on the host's stream and in the host's memory, so nothing is copied
and nothing waits. Any other guest waits for each array that it gets. The host's stream then waits
for its results, and so for every read that they came from.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from gradbridge.adapters._arrays import cuda, handover
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.types import Array


class Views(NamedTuple):
    """The guest's views of the host's arrays, valid for as long as those keep these addresses."""

    arrays: list[Array]
    addresses: list[int]


def loan_between(host: Adapter, guest: Adapter, device: str) -> "Loan | None":
    """A loan on the host's current stream, if both libraries can take part in one there."""
    index, streams = cuda.index_of(device), host.streams
    if index is None or streams is None or not streams.takes_capsules:
        return None
    stream = streams.current(index)
    captured = stream.handle != cuda.LEGACY and cuda.capturer() is not None
    able = not captured if guest.streams is None else guest.streams.takes_capsules
    if not able or device not in guest.devices():
        return None
    return Loan(host, streams, guest, device, index, stream, captured)


class Loan:
    """The arrays that are lent during one pass, forward or backward.

    A method returns None for an array that cannot be lent. The caller then uses a `Move`.
    """

    __slots__ = (
        "_captured",
        "_device",
        "_guest",
        "_host",
        "_index",
        "_lent",
        "_stream",
        "_streams",
    )

    def __init__(
        self,
        host: Adapter,
        streams: cuda.Streams,
        guest: Adapter,
        device: str,
        index: int,
        stream: cuda.Stream,
        captured: bool,
    ) -> None:
        self._host, self._streams, self._guest, self._device = host, streams, guest, device
        self._index, self._stream, self._captured = index, stream, captured
        self._lent: dict[int, Array] = {}  # the guest's views, by the ids of the host's arrays

    def block(self) -> AbstractContextManager[object]:
        """The block in which the whole pass must run."""
        streams, index, handle = self._guest.streams, self._index, self._stream.handle
        if streams is None:
            return self._streams.device(index)  # or the host would refuse to export
        memory = streams.allocating_from(self._streams, index, handle)
        if streams.is_on(index, handle) and not self._captured:
            return memory
        return _nested(streams.scope(index, self._stream)(), memory)

    def to_guest(self, array: Array, dtype: str) -> Array:
        """The guest's view of the host's array, which has this dtype."""
        host, guest = self._host, self._guest
        if not guest.holds(dtype) or (plain := host.exportable(array, self._device)) is None:
            return None
        if guest.streams is not None:
            view = guest.from_dlpack(self._streams.capsule(plain))
        elif guest.imports_strides or host.compact(plain):
            view = guest.borrow(plain, self._device)
        else:
            return None
        self._lent[id(array)] = view
        return view

    def note_copy(self, array: Array, copy: Array) -> None:
        """Note the guest's copy of one of the host's arrays, which came to it in a pack."""
        self._lent[id(array)] = copy

    def views(self, arrays: Sequence[Array]) -> Views | None:
        """What `to_guest` made of these arrays, if it took them all."""
        try:
            views = [self._lent[id(each)] for each in arrays]
        except KeyError:
            return None
        return Views(views, list(map(self._host.address, arrays)))

    def to_host(self, array: Array, dtype: str) -> Array:
        """The host's array for a result of this dtype, which nobody else has seen."""
        host, guest, index, handle = self._host, self._guest, self._index, self._stream.handle
        if not host.holds(dtype):
            return None
        if guest.streams is not None:
            if not guest.streams.is_on(index, handle):  # the function has left it
                return None
            if (block := guest.streams.block_of(array, self._streams)) is not None:
                return self._streams.array_in(block, dtype, guest.shape_of(array))
        if (plain := guest.exportable(array, self._device)) is None:
            return None
        if guest.streams is not None:
            return host.from_dlpack(guest.streams.capsule(plain))
        view = host.from_dlpack(guest.to_dlpack(plain).__dlpack__(stream=handle))
        handover.hold(plain, view, host, index, self._stream)
        return view


@contextlib.contextmanager
def _nested(
    outer: AbstractContextManager[object], inner: AbstractContextManager[object]
) -> Iterator[None]:
    with outer, inner:
        yield

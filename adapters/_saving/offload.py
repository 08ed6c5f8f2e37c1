"""Offloading: stored arrays wait in pinned host memory, while their GPU goes on computing.

Every copy runs on the one side stream of a `Link`, which so orders each reuse of host memory. GPU
memory is freed only after its own stream has been made to wait for the copy, so no allocator can
reuse it early. The host never waits. If the kernels get ahead of the copies they are held up, which
bounds the peak.
"""

import collections
import functools
import itertools
import threading
import weakref
from collections.abc import Sequence

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.kernels import Guard
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._saving.host_limits import host_limits
from gradbridge.adapters._saving.link import Event, Link

PAGE = 8 << 20  # bytes. With one size, any page serves any array.
WINDOW = 4  # how many of the newest arrays stay on the GPU, and how many are reloaded ahead
_RESERVE = 1 / 8  # of the machine's memory, and of a container's, that pinning leaves available


class HostPool:
    """The pinned pages of one link. They are reused, and never outgrow a budget.

    Pinned memory cannot be swapped out, so the pool also stops growing while the host is short.
    """

    def __init__(self, link: Link, budget: int) -> None:
        self.link, self._pages_left = link, budget // PAGE
        self._free: collections.deque[Array] = collections.deque()

    def take(self, nbytes: int) -> list[Array] | None:
        """Enough pages for so many bytes, or None if the pool cannot have them."""
        missing = -(-nbytes // PAGE) - len(self._free)
        if missing > 0 and (missing > self._pages_left or not _host_can_spare(missing * PAGE)):
            return None
        pages: list[Array] = []
        while len(pages) * PAGE < nbytes:
            if (page := self._page()) is None:
                self.give_back(pages)
                return None
            pages.append(page)
        return pages

    def _page(self) -> Array | None:
        try:
            return self._free.pop()
        except IndexError:
            page = self.link.pin(PAGE) if self._pages_left > 0 else None
            self._pages_left = 0 if page is None else self._pages_left - 1
            return page

    def give_back(self, pages: list[Array]) -> None:
        self._free.extend(pages)


def _host_can_spare(nbytes: int) -> bool:
    return all(each.available - nbytes >= _RESERVE * each.total for each in host_limits())


@functools.cache
def pool_of(link: Link, gpus: int) -> HostPool:
    """A link's pool. The GPUs share half of the host's memory, even from separate processes."""
    return HostPool(link, min(each.total for each in host_limits()) // 2 // gpus)


class Offloader:
    """The arrays that one block has offloaded, in order. Backward wants them in reverse."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._arrays: weakref.WeakValueDictionary[int, Offloaded] = weakref.WeakValueDictionary()
        self._serials = itertools.count()

    def offload(self, pool: HostPool, data: Array, guards: Sequence[Guard]) -> "Offloaded | None":
        """Start to copy a flat array of bytes. None if the host has no room for it."""
        with self.lock:
            if (pages := pool.take(data.shape[0])) is None:
                return None
            serial = next(self._serials)
            offloaded = self._arrays[serial] = Offloaded(self, serial, pool, pages, data, guards)
            if (older := self._arrays.get(serial - WINDOW)) is not None:
                older.evict()
            return offloaded

    def reload_before(self, serial: int) -> None:
        """Start to upload the arrays that backward will want after this one."""
        for earlier in range(serial - 1, serial - 1 - WINDOW, -1):
            if (offloaded := self._arrays.get(earlier)) is not None:
                offloaded.reload()


class Offloaded:
    """An array's bytes in pinned pages. It also holds the GPU's copy while a transfer may run."""

    def __init__(
        self,
        offloader: Offloader,
        serial: int,
        pool: HostPool,
        pages: list[Array],
        data: Array,
        guards: Sequence[Guard],
    ) -> None:
        self._offloader, self._serial, self._pool, self._pages = offloader, serial, pool, pages
        self._nbytes, self._stream = data.shape[0], pool.link.current()
        self._guards, self._write_error = guards, ""
        self._copying: tuple[Array, Event] | None = None
        self._copy(data, to_host=True)

    def _copy(self, data: Array, *, to_host: bool) -> None:
        link = self._pool.link
        link.wait(link.side, link.record(self._stream))  # for the values, or the memory's last user
        try:
            for start, page in zip(range(0, self._nbytes, PAGE), self._pages, strict=True):
                part = data[start : start + PAGE]
                if to_host:
                    link.download(part, page[: part.shape[0]])
                else:
                    link.upload(page[: part.shape[0]], part)
        finally:
            self._copying = data, link.record(link.side)

    def reload(self) -> None:
        if self._copying is None:
            self._copy(self._pool.link.empty(self._nbytes, self._stream), to_host=False)

    def evict(self) -> Array | None:
        """Drop the GPU's copy and return it. A later write to that copy cannot reach the pages."""
        with self._offloader.lock:
            if self._copying is None:
                return None
            data, copied = self._copying
            self._pool.link.wait(self._stream, copied)
            guards, self._guards, self._copying = self._guards, (), None
        try:
            for guard in guards:
                guard.check()
        except BridgeRuntimeError as error:  # the write may have overtaken the copy
            self._write_error = str(error)
        return data

    def read(self) -> Array:
        """The bytes, for the stream that they were stored on."""
        with self._offloader.lock:
            self.reload()
            self._offloader.reload_before(self._serial)
            data = self.evict()
        if self._write_error:
            raise BridgeRuntimeError(self._write_error)
        return data

    def __del__(self) -> None:
        if self._copying is not None:
            self._pool.link.wait(self._stream, self._copying[1])
        self._pool.give_back(self._pages)

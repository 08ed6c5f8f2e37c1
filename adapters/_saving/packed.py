"""A stored array that has left its own memory: it is compressed, offloaded, or both."""

import contextlib
from collections.abc import Sequence

from gradbridge.adapters._arrays import cuda, pinned
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.kernels import Guard
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._saving.codecs import Codec
from gradbridge.adapters._saving.offload import HostPool, Offloaded, Offloader, pool_of


def host_pool(adapter: Adapter, array: Array) -> HostPool | None:
    """Where the array would be offloaded to, if it is on a GPU and large enough."""
    index = cuda.index_of(adapter.device_of(array))
    if index is None or adapter.streams is None or adapter.nbytes(array) < pinned.SMALLEST:
        return None
    link = adapter.streams.link(index)
    gpus = sum(device.startswith("cuda") for device in adapter.devices())
    return None if link is None else pool_of(link, gpus)


class Packed:
    """A flat array in compressed or offloaded form, which `read` restores.

    Without a codec, an offload reads the array itself for a while, so `guards` watch it for writes.
    """

    def __init__(
        self,
        adapter: Adapter,
        flat: Array,
        codec: Codec | None,
        offloader: Offloader | None,
        guards: Sequence[Guard] = (),
    ) -> None:
        self._adapter, self._codec, self._scope = adapter, codec, adapter.scope(flat)
        self._size, self._dtype = flat.shape[0], flat.dtype
        with self._on_own_stream():
            parts = (flat,) if codec is None else codec.encode(adapter, flat)
        self._dtypes = [part.dtype for part in parts]
        self.compressed = 0 if codec is None else adapter.nbytes(flat)
        self.nbytes, self.offloaded = sum(map(adapter.nbytes, parts)), 0
        self._parts: list[Array | Offloaded] = list(parts)
        for index, part in enumerate(parts):
            if offloader and (pool := host_pool(adapter, part)):
                data = part.view(adapter.xp.uint8)
                if offloaded := offloader.offload(pool, data, () if codec else guards):
                    self._parts[index] = offloaded
                    self.offloaded += data.shape[0]

    @property
    def independent(self) -> bool:
        """False if there was no codec and no room on the host, so that this is the array itself."""
        return bool(self.compressed or self.offloaded)

    def _on_own_stream(self) -> contextlib.AbstractContextManager[object]:
        """A block on the array's own GPU and stream."""
        return self._scope() if self._scope else contextlib.nullcontext()

    def before_write(self) -> None:
        """Make it safe to overwrite the array that this was made from."""
        if self._codec is None and isinstance(self._parts[0], Offloaded):
            with self._on_own_stream():
                self._parts[0].evict()

    def read(self) -> Array:
        with self._on_own_stream():
            parts = [
                part.read().view(dtype) if isinstance(part, Offloaded) else part
                for part, dtype in zip(self._parts, self._dtypes, strict=True)
            ]
            if self._codec is None:
                return parts[0]
            return self._codec.decode(self._adapter, self._size, self._dtype, *parts)

    def announce(self, op: str) -> None:
        """Report the sizes to any `gb.trace`."""
        for listener in tuple(events.listeners):
            listener.packed(op, self.nbytes, self.compressed, self.offloaded)

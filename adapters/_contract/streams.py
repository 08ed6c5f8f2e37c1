"""The adapter's role for a library that runs on CUDA. Every member has a default."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gradbridge.adapters._arrays import cuda
from gradbridge.adapters._contract.arrays import ArrayRole
from gradbridge.adapters._contract.types import Array, Pool


class StreamRole(ArrayRole):
    streams: cuda.Streams | None = None  # set if its user chooses the CUDA stream
    imports_strides = True  # `from_dlpack` takes more than `compact` arrays

    def compact(self, array: Array) -> bool:
        """Whether the array is known to lie in memory as a new row-major one would."""
        return False

    def exportable(self, array: Array, device: str) -> Array:
        """The plain array, if it is on that device and its memory can leave as it is; else None."""
        array = self.values(array)
        return None if self.device_of(array) != device or self.export_obstacle(array) else array

    def borrow(self, array: Array, device: str) -> Array:
        """A shortcut: `from_dlpack` of what is known to be on that GPU, and fit to be shared."""
        return self.from_dlpack(array)

    def memory(self, array: Array) -> object:
        """An object that lives as long as any view of what `from_dlpack` returned."""
        return array

    def owns_memory(self, array: Array) -> bool:
        """Whether it is known that nothing reaches the array's memory but through the array."""
        return type(array) is np.ndarray and array.flags.owndata

    def pools(self) -> list[Pool]:
        """What the library holds on each GPU. Asking must not make it start on one."""
        return []

    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether this is the library's error for a failed allocation on a GPU."""
        return False

    def drain(self, device: str) -> None:
        """Wait for the work queued on a device. A library without `streams` has just one queue."""
        self.finish(self.clone(self.from_host(np.zeros(1, np.float32), device)))

    def scope(self, array: Array) -> Callable[[], AbstractContextManager[Any]] | None:
        """How to restore, on any thread, the device and stream that `array` was just made on."""
        if self.streams is None or (index := cuda.index_of(self.device_of(array))) is None:
            return None
        return self.streams.scope(index, self.streams.current(index))

    def on_stream(self, device: str, host: "StreamRole | int") -> AbstractContextManager[Any]:
        """A block that runs on a GPU, in order, on a host's current stream or on a given handle."""
        index = cuda.index_of(device)
        if self.streams is None or index is None or device not in self.devices():
            return contextlib.nullcontext()
        if isinstance(host, int):
            return self.streams.scope(index, cuda.Stream(cuda.handle_of(host)))()
        reaches = host.streams is not None and device in host.devices()
        streams: Any = host.streams if reaches else self.streams
        return self.streams.scope(index, streams.current(index))()

"""Warp's CUDA streams. Its current device and stream belong to the process, not to a thread."""

import functools
from contextlib import AbstractContextManager

import warp as wp

from gradbridge.adapters import Stream, Streams

_LEGACY = 1  # the default stream, as DLPack spells it


class WarpStreams(Streams):
    def current(self, index: int) -> Stream:
        stream = wp.get_cuda_device(index).stream
        return Stream(stream.cuda_stream or _LEGACY, stream)

    def device(self, index: int) -> AbstractContextManager[object]:
        return wp.ScopedDevice(wp.get_cuda_device(index))

    def using(self, index: int, handle: int) -> AbstractContextManager[object]:
        return wp.ScopedStream(_stream(index, handle), sync_enter=False)

    def order(self, index: int, first: int, then: int) -> None:
        _stream(index, then).wait_stream(_stream(index, first))

    def drain(self, index: int, handle: int) -> None:
        wp.synchronize_stream(_stream(index, handle))


def _stream(index: int, handle: int) -> wp.Stream:
    device = wp.get_cuda_device(index)
    if handle == device.stream.cuda_stream:
        return device.stream
    return device.null_stream if handle == _LEGACY else _borrowed(index, handle)


@functools.cache
def _borrowed(index: int, handle: int) -> wp.Stream:
    """Another library's stream. Cached, as Warp unregisters a stream when any wrapper dies."""
    return wp.Stream(wp.get_cuda_device(index), cuda_stream=handle)

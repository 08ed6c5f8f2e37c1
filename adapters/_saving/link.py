"""What a library supplies so that its arrays can be offloaded from one GPU."""

import abc
from typing import TypeAlias

from gradbridge.adapters._contract.types import Array

# A library's own objects, which other code only passes back to its Link.
NativeStream: TypeAlias = object
Event: TypeAlias = object


class Link(abc.ABC):
    """Copies between a GPU and pinned host memory. No method makes the host wait for the GPU."""

    side: NativeStream  # carries every copy, and is in no implicit order with any other stream

    @abc.abstractmethod
    def current(self) -> NativeStream:
        """The stream on which this thread's next call on the GPU would run."""

    @abc.abstractmethod
    def record(self, stream: NativeStream) -> Event:
        """An event that follows the work now queued on the stream."""

    @abc.abstractmethod
    def wait(self, stream: NativeStream, event: Event) -> None:
        """Have the stream's later work wait for the event."""

    @abc.abstractmethod
    def pin(self, nbytes: int) -> Array | None:
        """A flat array of bytes in pinned host memory, or None if the system will pin no more."""

    @abc.abstractmethod
    def empty(self, nbytes: int, stream: NativeStream) -> Array:
        """A flat array of bytes, allocated for this stream."""

    @abc.abstractmethod
    def download(self, device: Array, host: Array) -> None:
        """Queue, on the side stream, a copy between two flat arrays of as many bytes."""

    @abc.abstractmethod
    def upload(self, host: Array, device: Array) -> None:
        """The reverse of `download`."""

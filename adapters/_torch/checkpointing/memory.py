"""Memory that a replay reads: safely on any CUDA stream, and through any view."""

from typing import Final, TypeAlias

import torch

from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.watch import Watch

# How a tensor lies in its storage: shape, strides, offset, dtype, conjugated, negated.
Layout: TypeAlias = tuple[torch.Size, tuple[int, ...], int, torch.dtype, bool, bool]
DTYPE: Final = 3  # the dtype's position in a `Layout`, which is a plain tuple for speed

PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def plain_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The tensor's storage, if that and a `Layout` say all there is to say about the tensor."""
    if (
        type(tensor) not in PLAIN_TYPES
        or tensor.is_nested
        or tensor.is_quantized
        or tensor.is_inference()
        or private.is_zero_tensor(tensor)
        or private.is_functorch_tensor(tensor)
    ):
        return None
    try:
        return tensor.untyped_storage()
    except NotImplementedError:  # it is sparse, or opaque
        return None


class WatchedMemory(Watch):
    """A tensor that raises if it is read after a write, and remembers the stream that made it."""

    __slots__ = ("_stream",)

    def __init__(self, alias: torch.Tensor, storage: torch.UntypedStorage | None) -> None:
        Watch.__init__(self, alias, storage)
        self._stream = _current_stream(alias.get_device()) if alias.is_cuda else None

    def read(self) -> torch.Tensor:
        """The tensor, unchanged, for use on whichever stream is current by then."""
        if not self.intact():
            self.check()
        if self._stream is not None:
            stream = _current_stream(self.tensor.get_device())
            if stream != self._stream:
                stream.wait_stream(self._stream)
            # Forward made no such read, so nothing else keeps the allocator off this memory.
            self.tensor.record_stream(stream)
        return self.tensor


_current_stream = torch.accelerator.current_stream


def layout_of(tensor: torch.Tensor) -> Layout:
    return (
        tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj(),
        tensor.is_neg(),
    )  # fmt: skip


def stamp_of(tensor: torch.Tensor) -> tuple[int, bool]:
    """A pair that changes when a storage may have been written, for one that is not copy-on-write.

    NumPy's writes bump no version, but a storage stops being resizable when NumPy gets a view.
    """
    return private.version(tensor), tensor.untyped_storage().resizable()


def viewed(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The view of the tensor's storage that has this layout."""
    own = layout_of(tensor)
    if own == layout:
        return tensor
    shape, strides, offset, dtype, conjugated, negated = layout
    if own[DTYPE:] == layout[DTYPE:] and not (conjugated or negated):
        return tensor.as_strided(shape, strides, offset)
    view = private.reinterpret(tensor, dtype, offset, shape, strides)
    private.set_conjugated(view, conjugated)
    private.set_negated(view, negated)
    return view


def whole(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor's whole storage, as a flat tensor."""
    size = tensor.untyped_storage().nbytes() // dtype.itemsize
    return viewed(tensor, (torch.Size([size]), (1,), 0, dtype, False, False))

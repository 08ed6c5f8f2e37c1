"""Memory that a replay reads: safely on any CUDA stream, and through any view."""

from typing import NamedTuple

import torch

from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.watch import Watch


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a storage and a `Layout` say all there is to say about the tensor."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_inference())
        and not (private.is_functorch_tensor(tensor) or private.is_zero_tensor(tensor))
        and private.has_storage(tensor)
    )


class Memory(Watch):
    """A watched tensor that is ready on the stream that is current now."""

    __slots__ = ("_stream",)

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def read(self) -> torch.Tensor:
        """The tensor, unchanged, for use on whichever stream is current by then."""
        self.check()
        if self._stream is not None:
            stream = torch.cuda.current_stream(self.tensor.device)
            if stream != self._stream:
                stream.wait_stream(self._stream)
            # Forward made no such read, so nothing else keeps the allocator off this memory.
            self.tensor.record_stream(stream)
        return self.tensor


class Layout(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool
    negated: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return cls(tensor.dtype, *geometry, tensor.is_conj(), tensor.is_neg())

    def over(self, tensor: torch.Tensor) -> torch.Tensor:
        """This view of the tensor's storage."""
        if self == Layout.of(tensor):
            return tensor
        view = private.reinterpret(tensor, self.dtype, self.offset, self.shape, self.strides)
        private.set_conjugated(view, self.conjugated)
        private.set_negated(view, self.negated)
        return view

    def over_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """This view of a copy of the tensor's whole storage."""
        nbytes = tensor.untyped_storage().nbytes()
        return self.over(Layout(torch.uint8, 0, (nbytes,), (1,), False, False).over(tensor).clone())

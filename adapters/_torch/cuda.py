"""torch on CUDA: its streams, and its transfers to and from the host."""

import contextlib
import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils.dlpack

from gradbridge.adapters._arrays import cuda, pinned
from gradbridge.adapters._contract.types import Shape
from gradbridge.adapters._torch.link import TorchLink

_CHUNK = 8 << 20  # bytes


class TorchStreams(cuda.Streams):
    takes_capsules = True

    def __init__(self) -> None:
        if torch.version.cuda is not None:
            cuda.CAPTURERS.append(self)

    def current(self, index: int) -> cuda.Stream:
        # torch never destroys a stream, so there is no owner to keep.
        return cuda.Stream(cuda.handle_of(torch.cuda.current_stream(index).cuda_stream))

    def device(self, index: int) -> AbstractContextManager[Any]:
        return torch.cuda.device(index)

    def using(self, index: int, handle: int) -> AbstractContextManager[Any]:
        if self.current(index).handle == handle:
            return contextlib.nullcontext()
        return torch.cuda.stream(_stream(index, handle))

    def order(self, index: int, first: int, then: int) -> None:
        _stream(index, then).wait_stream(_stream(index, first))

    def drain(self, index: int, handle: int) -> None:
        _stream(index, handle).record_event(torch.cuda.Event(blocking=True)).synchronize()

    capsule = staticmethod(torch.utils.dlpack.to_dlpack)
    link = staticmethod(functools.cache(TorchLink))

    def is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def allocate(self, index: int, nbytes: int) -> tuple[int, torch.Tensor]:
        block = torch.empty(nbytes, dtype=torch.uint8, device=index)
        return block.data_ptr(), block

    def array_in(self, block: torch.Tensor, dtype: str, shape: Shape) -> torch.Tensor:
        # No view of the block, which autograd would not let the caller write to.
        array = block.new_empty(0, dtype=getattr(torch, dtype))
        return array.set_(block.untyped_storage(), 0, shape)


def _stream(index: int, handle: int) -> Any:
    if handle == cuda.LEGACY:
        return torch.cuda.default_stream(index)
    return torch.cuda.get_stream_from_external(handle, index)


def upload(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """A finished copy of a CPU tensor on another device."""
    large = tensor.nbytes >= 2 * _CHUNK and cuda.index_of(device) is not None
    if not large or not _is_flat(tensor) or tensor.is_pinned():
        return tensor.to(device)
    # torch's threads fill each pinned chunk while the GPU reads the one before it.
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    stream, count = torch.cuda.current_stream(result.device), _CHUNK // tensor.itemsize
    stream.synchronize()  # or chunks would pile up behind the work that is queued already
    for into, chunk in zip(result.view(-1).split(count), tensor.view(-1).split(count), strict=True):
        into.copy_(chunk.pin_memory(), non_blocking=True)
    stream.synchronize()
    return result


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A finished copy of a device's tensor on the CPU."""
    if not (tensor.is_cuda and _is_flat(tensor) and pinned.pays(tensor.nbytes)):
        return tensor.cpu()
    try:
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    except RuntimeError:  # the system will pin no more
        return tensor.cpu()
    pinned.charge(result.untyped_storage(), result.nbytes)
    return result.copy_(tensor)


def _is_flat(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())

"""torch on CUDA: its streams, and its transfers to and from the host."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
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
    is_staged = cuda.index_of(device) is not None and _needs_staging(tensor, 2 * _CHUNK)
    return upload_all([tensor], device)[0] if is_staged else tensor.to(device)


def upload_all(tensors: Sequence[torch.Tensor], device: str) -> list[torch.Tensor]:
    """Finished copies of CPU tensors on a GPU."""
    stream, results = torch.cuda.current_stream(device), []
    staged = [_needs_staging(each, pinned.SMALLEST) for each in tensors]
    if sum(x.nbytes for x in itertools.compress(tensors, staged)) >= 2 * _CHUNK:
        stream.synchronize()  # or chunks would pile up behind the work that is queued already
    for tensor, is_staged in zip(tensors, staged, strict=True):
        if not is_staged:
            results.append(tensor.to(device, non_blocking=True))
            continue
        # torch's threads fill each pinned chunk while the GPU reads the one before it.
        results.append(result := torch.empty(tensor.shape, dtype=tensor.dtype, device=device))
        count = _CHUNK // tensor.itemsize
        targets, chunks = result.view(-1).split(count), tensor.view(-1).split(count)
        for into, chunk in zip(targets, chunks, strict=True):
            into.copy_(chunk.pin_memory(), non_blocking=True)
    stream.synchronize()
    return results


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A finished copy of a device's tensor on the CPU."""
    result = _pinned_like(tensor) if tensor.is_cuda else None
    return tensor.cpu() if result is None else result.copy_(tensor)


def download_all(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Finished copies on the CPU of tensors that are on one GPU."""
    results = []
    for tensor in tensors:
        if (result := _pinned_like(tensor)) is None:
            result = torch.empty_like(tensor, device="cpu")
        results.append(result.copy_(tensor, non_blocking=True))
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return results


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor | None:
    """Pinned memory for the tensor to land in, if that pays."""
    if not (_is_flat(tensor) and pinned.pays(tensor.nbytes)):
        return None
    try:
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    except RuntimeError:  # the system will pin no more
        return None
    pinned.charge(result.untyped_storage(), result.nbytes)
    return result


def _needs_staging(tensor: torch.Tensor, smallest: int) -> bool:
    """Whether to upload the tensor through chunks of pinned memory, which pays if it is large."""
    return tensor.nbytes >= smallest and _is_flat(tensor) and not tensor.is_pinned()


def _is_flat(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())

"""Telling that a tensor was edited in place, whether or not its version counter saw that."""

import ctypes
import zlib
from collections.abc import Hashable

import torch

from gradbridge.adapters._calls import saved_values
from gradbridge.adapters._contract.edits import SMALL
from gradbridge.adapters._torch import private

_CHUNK = 2**24  # elements in each piece of a GPU checksum, which needs a temporary of that size


def mark(tensor: torch.Tensor, thorough: bool) -> Hashable:
    """A value that changes when the tensor is edited.

    A write through `.data` or NumPy bumps no version, so only a checksum shows it. That is taken
    for a small CPU tensor, or for any if `thorough`.
    """
    version = 0 if tensor.is_inference() else private.version(tensor)
    if not _is_plain(tensor):
        return version
    is_cheap = tensor.is_cpu and tensor.nbytes <= SMALL
    return version, tensor.data_ptr(), _checksum(tensor) if thorough or is_cheap else None


def backup(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy from which an edit can be undone, or None for a tensor that is large or unusual."""
    if not _is_plain(tensor) or tensor.nbytes > SMALL:
        return None
    with private.unobserved():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor with memory of its own."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_nested or tensor.is_quantized or not private.has_storage(tensor):
        return False
    return not private.is_functorch_tensor(tensor) and tensor.data_ptr() != 0


def _checksum(tensor: torch.Tensor) -> int:
    """A checksum of the memory from the tensor's first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    if tensor.is_cpu:  # read in place, since `numpy()` would forbid resizing its storage for good
        memory = ctypes.c_char * (length * tensor.itemsize)
        return zlib.crc32(memory.from_address(tensor.data_ptr()))
    with private.unobserved():
        start, count = tensor.storage_offset() * tensor.itemsize, length * tensor.itemsize
        bits = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), start, [count])
        words = bits if (start | count) % 4 else bits.view(torch.int32)
        # A sum of running sums depends on the order of the words too.
        return sum(int(x.cumsum(0, dtype=torch.int32).sum()) for x in words.split(_CHUNK))


class OwnGenerators:
    """Detects and undoes draws from a user's own `torch.Generator`. It is an `Editable`."""

    def edit_mark(self, value: torch.Generator, *, thorough: bool) -> Hashable:
        with private.unobserved():
            return value.get_state().numpy().tobytes()

    def backup(self, value: torch.Generator, *, thorough: bool) -> torch.Generator:
        return value.clone_state()

    def overwrite(self, value: torch.Generator, backup: torch.Generator) -> None:
        value.set_state(backup.get_state())


saved_values.EDITABLE[torch.Generator] = OwnGenerators()

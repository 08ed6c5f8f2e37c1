"""Whether anything else can reach a tensor's memory, by the counts that torch and Python keep.

torch's own backward decides in this way whether `.grad` may take over a gradient. Any further
reference raises a count, so a mistake can only cost a copy.
"""

import sys
import weakref
from collections.abc import Sequence

import torch

from gradbridge.adapters._torch import private


def is_alone(tensors: Sequence[torch.Tensor], index: int) -> bool:
    """Whether this tensor fills host memory that can be reached only through the sequence."""
    if not _fills_own_memory(tensors[index]):
        return False
    with private.unobserved():
        new = [tensors[index].new_empty(1)]
    return _references(tensors, index) == _references(new, 0)


def _fills_own_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.is_cpu
    if not (is_plain and private.has_storage(tensor)) or private.transforming():
        return False
    storage = tensor.untyped_storage()  # which cannot be resized once NumPy has a part in it
    is_own = storage.resizable() and not storage.is_shared()
    return is_own and tensor.is_contiguous() and storage.nbytes() == tensor.nbytes


def _references(tensors: Sequence[torch.Tensor], index: int) -> tuple[int, ...]:
    tensor = tensors[index]
    storage = tensor.untyped_storage()
    strong = sys.getrefcount(tensor), sys.getrefcount(storage)
    weak = weakref.getweakrefcount(tensor), weakref.getweakrefcount(storage)
    return *strong, *weak, *private.count_holders(tensor, storage)

"""Converting between Tensors and the plain arrays that CuPy's own code takes and gives."""

import weakref
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.graph import any_leaves
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._scipy.values import SciPyValue, each_leaf, tensors_in
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes import permissions
from gradbridge.autodiff._writes.assign import open_for_writes
from gradbridge.autodiff._writes.memory import written_view


def raw_values(value: object) -> SciPyValue:
    """The value with the present array of each Tensor, still on its device. None may be written."""
    return each_leaf(lambda x: x.detach()._data if type(x) is Tensor else x, value)


def beside(like: Tensor, value: object) -> SciPyValue:
    """The value with each of NumPy's arrays, raw or as a Tensor, on the device of `like`."""
    adapter, device = like._adapter, like._adapter.device_of(like._data)

    def moved(leaf: object) -> SciPyValue:
        if type(leaf) is Tensor and leaf._adapter is NUMPY:
            return transfer(leaf, adapter, device, None)
        return Move(leaf, adapter, device).array if isinstance(leaf, np.ndarray) else leaf

    return value if adapter is NUMPY else each_leaf(moved, value)


def as_buffer(array: object) -> SciPyValue:
    """A new floating array as a Tensor, if anything is tracked that might be written to it."""
    modes, owner = MODES.get(), adapter_of(array)
    if owner is None or not modes.grad or (modes.functional_depth is None and not any_leaves()):
        return array
    return Tensor(array, owner) if owner.dtype_of(array) in INEXACT else array


def call_on_memory(function: Function, args: object, kwargs: object) -> SciPyValue:
    """Call CuPy's own code with no gradient at stake. A kernel may write to any of its arrays."""
    writable = [x for x in tensors_in((args, kwargs)) if _may_be_written(x)]
    for tensor in writable:
        open_for_writes(tensor)
        tensor._alias.memory.changed(None)

    def lowered(leaf: object) -> SciPyValue:
        if type(leaf) is not Tensor:
            return leaf
        is_writable = any(leaf is each for each in writable)
        return leaf._data if is_writable else leaf._adapter.copy_in_order(leaf._checked())

    def raised(leaf: object) -> SciPyValue:
        for tensor in writable:
            if leaf is tensor._data:
                return tensor
            if tensor._adapter.owns(leaf) and tensor._adapter.lies_in(leaf, tensor._data):
                return written_view(leaf, tensor._alias)
        return leaf

    args, kwargs = each_leaf(lowered, (args, kwargs))
    result = function(*args, **kwargs)
    if isinstance(function, type) and hasattr(result, "__weakref__"):
        for (
            tensor
        ) in writable:  # a sparse matrix, say, would read later writes without their gradient
            tensor._alias.memory.exports += (weakref.ref(result),)
    return each_leaf(raised, result)


def _may_be_written(tensor: Any) -> bool:
    alias = tensor._alias
    if tensor._node is not None or not permissions.is_writable(tensor):
        return False
    return alias is None or not (alias.read_only or alias.memory.node)

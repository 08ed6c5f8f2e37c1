"""Plain NumPy arrays that share memory with a Tensor, and must not go stale."""

import weakref
from typing import Any

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.memory import (
    Alias,
    SharedMemory,
    alias_of,
    overlaps_itself,
    written_view,
)
from gradbridge.autodiff._writes.scope import CURRENT


def adopt(array: np.ndarray) -> Tensor:
    """Inside a call, a writable Tensor over the array's own memory, which only Tensors write.

    The whole allocation is followed until the outermost call returns, or until it is freed.
    """
    scope: Any = CURRENT.get()
    root = NUMPY.root(array)
    if id(root) not in scope.adopted:
        if not (root.flags.c_contiguous or root.flags.f_contiguous):
            raise _unfollowed("lies in memory with gaps that NumPy does not own")
        whole = root if root.flags.c_contiguous else root.T
        memory, table, key = SharedMemory(Tensor(None, NUMPY)), scope.adopted, id(root)
        memory.open_at(whole, Ghost(whole, NUMPY))
        memory.adopted = weakref.ref(root, lambda _: table.pop(key, None))
        table[key] = memory
    memory = scope.adopted[id(root)]
    if array.dtype not in (root.dtype, root.real.dtype):
        raise _unfollowed(f"has dtype {array.dtype}, in memory of dtype {root.dtype}")
    alias = Alias(memory, True, not array.flags.writeable or overlaps_itself(array, NUMPY))
    view = written_view(array, alias)
    if array is root and root.flags.c_contiguous and root.shape == memory.ghost.shape:
        view._alias.window = None
    return view


def _unfollowed(reason: str) -> BridgeValueError:
    return BridgeValueError(
        f"This array {reason}, so the gradient of what is written to it cannot be followed. "
        "Write to its copy()."
    )


class _PlainBase:
    """The base of a plain array and of all its views, which lives as long as any of them."""

    def __init__(self, host: np.ndarray) -> None:
        self.host, self.__array_interface__ = host, host.__array_interface__


def exported(tensor: Tensor, host: np.ndarray) -> np.ndarray:
    """`np.asarray` of a Tensor. The array would miss writes, so they raise while it lives."""
    if not tensor._adapter.has_views or isinstance(tensor._data, np.generic):
        return host
    export, memory = _PlainBase(host), alias_of(tensor).memory
    memory.exports = (*(x for x in memory.exports if x() is not None), weakref.ref(export))
    return np.asarray(export).view(host.dtype)  # the interface cannot name ml_dtypes' types

"""`np.asarray` of a Tensor: a plain array that shares its memory, and must not go stale."""

import weakref

import numpy as np

from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.memory import alias_of


class PlainBase:
    """The `base` of a plain array and of all its views. A weak reference shows if any is alive."""

    def __init__(self, host: np.ndarray) -> None:
        self.host, self.__array_interface__ = host, host.__array_interface__


def exported(tensor: Tensor, host: np.ndarray) -> np.ndarray:
    """`np.asarray` of a Tensor. The array would miss writes, so they raise while it lives."""
    if not tensor._adapter.has_views or isinstance(tensor._data, np.generic):
        return host
    export, memory = PlainBase(host), alias_of(tensor).memory
    memory.exports = (*(x for x in memory.exports if x() is not None), weakref.ref(export))
    return np.asarray(export).view(host.dtype)  # the interface cannot name ml_dtypes' types

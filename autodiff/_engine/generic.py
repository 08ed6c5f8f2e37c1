"""Functions that take a Tensor or a raw array of any library alike."""

from collections.abc import Container

import numpy as np

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Namespace, NativeDevice, Shape
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._tensor import Result, Tensor, data_of
from gradbridge.autodiff._types import Operand


def dtype_of(array: object) -> str:
    data = array._data if type(array) is Tensor else array
    return (NUMPY if type(data) is np.ndarray else owner_of(data)).dtype_of(data)


def shape_of(array: Operand) -> Shape:
    return owner_of(data := data_of(array)).shape_of(data)


def native_device(array: Operand) -> NativeDevice:
    return owner_of(data := data_of(array)).native_device(data)


def namespace_of(array: Operand) -> Namespace:
    """`gb.xp` for a Tensor, and its library's namespace for a raw array."""
    return array.__array_namespace__() if type(array) is Tensor else owner_of(array).xp


def cast(array: Operand, dtype: str, *, only_from: Container[str] = KIND) -> Result:
    """A raw array or a Tensor in this dtype; itself if it has it, or has none of `only_from`."""
    found = dtype_of(array)
    if found == dtype or found not in only_from:
        return array
    if type(array) is Tensor:
        return transfer(array, array._adapter, None, dtype)
    return owner_of(array).cast(array, dtype)

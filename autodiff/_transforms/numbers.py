"""Arrays of any library as NumPy's widest numbers, for the checks that compare derivatives."""

import numpy as np

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._tensor import Tensor


def in_double(array: Tensor | Array) -> np.ndarray:
    wide = "complex128" if KIND[dtype_of(array)] == "complex" else "float64"
    data = array._checked() if type(array) is Tensor else array
    return Move(data, NUMPY, quiet=True).array.astype(wide)


def placed_like(array: Array, host: np.ndarray) -> Array:
    """NumPy's values in the library, on the device and in the dtype of a raw array."""
    owner = owner_of(array)
    return Move(host, owner, owner.device_of(array), dtype_of(array), quiet=True).array


def real_products(grad: np.ndarray, change: np.ndarray) -> np.ndarray:
    """What each element of a change adds to a real function that has this gradient."""
    with np.errstate(all="ignore"):
        return np.ravel(np.real(np.conj(grad) * change))

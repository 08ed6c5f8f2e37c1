"""The adapter for NumPy."""

import functools
import importlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._arrays import dtypes, host_memory
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.edits import SMALL, checksum
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Array, DTypeLike, Namespace, NativeDType, Shape
from gradbridge.adapters._scipy_sparse import SciPySparse

_PLAIN = frozenset({np.ndarray})
_ARRAYS, _STRINGS = (np.ndarray, np.generic), (str, bytes)


class NumPyAdapter(Adapter):
    name = "numpy"
    can_pack = True
    # The tape reads both for every op, so they are getters that run in C.
    shape_of, native_dtype_of = map(operator.attrgetter, ("shape", "dtype"))  # type: ignore[assignment]
    honours_read_only = True
    sparse = SciPySparse()
    writes_in_place = True
    has_views = True
    indexes_leading_axes = True
    narrow_matmul = False  # BLAS has no half precision, and NumPy's own loop is 100 times slower

    @functools.cached_property
    def xp(self) -> Namespace:
        return importlib.import_module("array_api_compat.numpy")

    def owns(self, array: object) -> bool:
        return isinstance(array, _ARRAYS) and not isinstance(array, _STRINGS)

    def native_dtype(self, name: str) -> NativeDType:
        return dtypes.numpy_dtype(name)

    def dtype_name(self, dtype: DTypeLike) -> str | None:
        return dtypes.numpy_name(dtype) if isinstance(dtype, np.dtype | type | str) else None

    def device_of(self, array: np.ndarray) -> str:
        return "cpu"

    def values(self, array: Array) -> Array:
        if type(array) is np.ndarray:
            return array
        if isinstance(array, np.ma.MaskedArray):
            raise BridgeTypeError(
                "A masked array would lose its mask. Pass array.filled(value), and the mask as an "
                "array of its own."
            )
        return np.asarray(array)

    def export_obstacle(self, array: np.ndarray) -> str | None:
        return None if array.dtype.isnative else "a foreign byte order"

    def read_only(self, array: Array) -> bool:
        # Not flags.writeable, which warns for the results of np.broadcast_arrays.
        return bool(array.__array_interface__["data"][1])

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def import_obstacle(self, host: np.ndarray) -> str | None:
        return None

    def from_host(self, host: np.ndarray, device: str) -> np.ndarray:
        return host

    def from_dlpack(self, array: Array) -> Array:
        return np.from_dlpack(array)

    def cast(self, array: Array, dtype: str) -> Array:
        wanted = self.native_dtype(dtype)
        if not np.can_cast(array.dtype, wanted, "unsafe"):
            array = array.astype(np.float32)  # ml_dtypes lacks casts between some of its own types
        result = host_memory.aligned_copy(array, wanted)
        return result[()] if isinstance(array, np.generic) else result

    def clone(self, array: np.ndarray) -> np.ndarray:
        return host_memory.aligned_copy(array)

    def peek(self, array: Array) -> np.ndarray | None:
        return array if type(array) is np.ndarray else None

    def peek_all(self, arrays: Sequence[Array]) -> list[np.ndarray | None]:
        is_plain = _PLAIN.issuperset(map(type, arrays))
        return list(arrays if is_plain else map(self.peek, arrays))

    def kernel(self, name: str) -> Callable[..., Any] | None:
        return getattr(np, name, None) or _special(name)

    def masked(self, array: np.ndarray, keep: np.ndarray) -> np.ndarray:
        if array.size < 1024 or array.itemsize > 8:
            return np.where(keep, array, 0)
        # np.where branches on each element, and on a random mask that is several times slower.
        return (array.view(f"i{array.itemsize}") * keep).view(array.dtype)

    def add_at(
        self, array: np.ndarray, indices: tuple[np.ndarray, ...], values: np.ndarray
    ) -> np.ndarray:
        np.add.at(array, indices, values)
        return array

    def address(self, array: np.ndarray) -> int:
        return host_memory.address(array)

    def strided(
        self, whole: np.ndarray, offset: int, shape: Shape, strides: tuple[int, ...]
    ) -> np.ndarray:
        size = whole.itemsize
        if 0 in shape:  # its offset may lie anywhere
            return np.empty(shape, whole.dtype)
        return np.ndarray(shape, whole.dtype, whole, offset * size, [n * size for n in strides])

    def copy_in_order(self, array: np.ndarray) -> np.ndarray:
        return array.copy("K") if array.dtype.isnative else self.clone(array)

    def freeze(self, array: Array) -> Array:
        view = np.asarray(array).view()
        view.setflags(write=False)
        return view

    def edit_mark(self, array: Array, *, thorough: bool) -> Hashable:
        if self.constant(array) or (self.read_only(array) and self.read_only(self.root(array))):
            return None
        is_masked = isinstance(array, np.ma.MaskedArray)
        return checksum(np.asarray(array)), is_masked and checksum(np.ma.getmaskarray(array))

    def backup(self, array: np.ndarray, *, thorough: bool) -> np.ndarray | None:
        return array.copy("K") if thorough or array.nbytes <= SMALL else None

    def constant(self, array: Array) -> bool:
        """A read-only flag shows nothing: an earlier view, or whoever set it, can still write."""
        return isinstance(array, np.generic)

    def lies_in(self, result: Array, operand: Array) -> bool:
        if (base := result.base) is None:
            return result is operand
        return base is operand or base is operand.base or self.root(result) is self.root(operand)

    def buffer(self, array: Array) -> tuple[int, int]:
        root = self.root(array)
        return id(root), root.nbytes

    def root(self, array: Array) -> Array:
        """The array that this one is a view of, even through `as_strided`, or else itself."""
        while (base := array.base) is not None:
            if not isinstance(base, np.ndarray):
                base = base.obj if type(base) is memoryview else getattr(base, "base", None)
                if not isinstance(base, np.ndarray):
                    break
            array = base
        return array


@functools.cache
def _special(name: str) -> Callable[..., Any] | None:
    try:
        return getattr(importlib.import_module("scipy.special"), name, None)
    except ImportError:
        return None

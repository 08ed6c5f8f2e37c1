"""The sparse matrices of `cupyx.scipy.sparse`, which are CuPy's kind."""

import types

import cupy

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.sparse import SparseArray, SparseLayout, SparseParts
from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.adapters._scipy_sparse import SciPySparse


class CuPySparse(SciPySparse):
    module = "cupyx.scipy.sparse"
    compressed = ("csr", "csc")
    chunk = 2**31  # all at once, since each chunk would wait for the GPU

    def take_apart(self, array: SparseArray) -> SparseParts:
        with array.data.device:
            return super().take_apart(array)

    def build(self, parts: SparseParts) -> SparseArray:
        with parts.values.device:
            return super().build(parts)

    def namespace(self) -> Namespace:
        return types.SimpleNamespace(
            arange=lambda count, dtype, device: cupy.arange(count, dtype=dtype),
            astype=cupy.ndarray.astype,
            broadcast_to=cupy.broadcast_to,
            reshape=cupy.reshape,
            searchsorted=cupy.searchsorted,
        )

    def check(self, layout: SparseLayout, values: Array) -> None:
        # CuPy would narrow wider indices without a check.
        fits = len(layout.shape) == 2 and max(*layout.shape, values.size) < 2**31
        if not fits or values.dtype.char not in "?fdFD":
            raise BridgeTypeError(
                f"CuPy has no sparse array of shape {layout.shape} and dtype {values.dtype}. It "
                "takes matrices with 32-bit indices, of booleans or of single or double precision."
            )

    def class_for(self, format: str, layout: SparseLayout) -> type:
        name = f"{format}_{layout.scipy_class.partition('_')[2]}"
        return getattr(self.library(), name, None) or getattr(self.library(), f"{format}_matrix")

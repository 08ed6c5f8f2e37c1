"""SciPy's sparse arrays and matrices, which are NumPy's kind. CuPy has the same interface."""

import importlib
import sys
from types import ModuleType

import numpy as np

from gradbridge.adapters._arrays import dtypes, sparse_formats
from gradbridge.adapters._contract.errors import BridgeImportError, BridgeTypeError
from gradbridge.adapters._contract.sparse import SparseArray, SparseKind, SparseLayout, SparseParts
from gradbridge.adapters._contract.types import Array, Namespace

_UNSUPPORTED = {"float16", *dtypes.EXTENDED}


class SciPySparse(SparseKind):
    module = "scipy.sparse"
    compressed: tuple[str, ...] = ("csr", "csc", "bsr")
    chunk = 2**16  # entries whose order is checked at a time, so that they stay in the cache

    def owns(self, value: object) -> bool:
        return (sparse := sys.modules.get(self.module)) is not None and sparse.issparse(value)

    def take_apart(self, array: SparseArray) -> SparseParts:
        layout = SparseLayout(array.format, tuple(map(int, array.shape)))
        layout = layout._replace(scipy_class=type(array).__name__)
        if array.format in self.compressed and len(array.shape) == 2:
            is_canonical, count = bool(array.has_canonical_format), int(array.indptr[-1])
            layout = layout._replace(is_sorted=is_canonical, is_unique=is_canonical)
            return SparseParts(layout, array.data[:count], [array.indptr, array.indices[:count]])
        coo = array.tocoo(copy=False)
        indices = coo.coords if hasattr(coo, "coords") else (coo.row, coo.col)
        # SciPy also sets this flag for entries that are distinct but unsorted, as in a dok_array.
        is_unique = bool(coo.has_canonical_format)
        starts = range(0, len(coo.data), self.chunk)
        chunks = ([each[i : i + self.chunk + 1] for each in indices] for i in starts)
        is_sorted = is_unique and all(map(sparse_formats.is_increasing, chunks))
        layout = layout._replace(format="coo", is_sorted=is_sorted, is_unique=is_unique)
        return SparseParts(layout, coo.data, indices)

    def build(self, parts: SparseParts) -> SparseArray:
        layout, values, _ = parts
        self.check(layout, values)
        is_matrix = not (layout.batch_axes or layout.dense_axes)
        if layout.format in self.compressed and is_matrix and not _has_padding(parts):
            matrix = self._from_compressed(parts)
        else:
            matrix = self._from_coordinates(parts)
        wanted = layout.scipy_class.partition("_")[0]
        if not wanted or not hasattr(self.library(), f"{wanted}_matrix"):
            is_kept = layout.format in ("csr", "csc") and is_matrix
            wanted = layout.format if is_kept else matrix.format
        if wanted != matrix.format:
            layout.check_may_copy(f"the {wanted} format")
        return matrix.asformat(wanted)

    def library(self) -> ModuleType:
        try:
            return importlib.import_module(self.module)
        except ImportError as error:
            raise BridgeImportError(
                f"Sparse arrays need {self.module} here, which cannot be imported ({error}). "
                "Install scipy with pip."
            ) from error

    def namespace(self) -> Namespace:
        """The array API functions that `sparse_formats` calls."""
        return np

    def check(self, layout: SparseLayout, values: Array) -> None:
        """Raise if the library has no such sparse array."""
        if values.dtype.kind not in "biufc" or values.dtype.name in _UNSUPPORTED:
            raise BridgeTypeError(
                f'{self.module} has no {values.dtype}. Pass dtype="float32" to widen the values.'
            )

    def class_for(self, format: str, layout: SparseLayout) -> type:
        """The class of this format: a `*_matrix` if the source was one, and else an `*_array`."""
        kind = "matrix" if layout.scipy_class.endswith("_matrix") else "array"
        return getattr(self.library(), f"{format}_{kind}")

    def _from_compressed(self, parts: SparseParts) -> SparseArray:
        layout, values, (starts, minor) = parts
        matrix = self.class_for(layout.format, layout)((values, minor, starts), shape=layout.shape)
        if layout.is_canonical:
            matrix.has_canonical_format = True
        elif not matrix.has_canonical_format:  # a solver would sort the shared memory in place
            layout.check_may_copy("unsorted or repeated indices")
            return matrix.copy()
        return matrix

    def _from_coordinates(self, parts: SparseParts) -> SparseArray:
        layout, values, given = parts
        is_plain = layout.format == "coo" and not (layout.batch_axes or layout.dense_axes)
        integer = given[0].dtype if is_plain and not layout.is_padded else np.int64
        indices, shape = sparse_formats.coordinates(parts, self.namespace(), integer)
        values, indices = sparse_formats.without_padding(parts, values.reshape(shape), indices)
        return self.class_for("coo", layout)((values, tuple(indices)), shape=layout.shape)


def _has_padding(parts: SparseParts) -> bool:
    layout, values, (starts, minor) = parts
    if not layout.is_padded or not len(values):
        return False
    return bool(starts[-1] != len(values) or minor.max() >= layout.minor_size or minor.min() < 0)

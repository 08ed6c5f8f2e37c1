"""Sparse arrays whose stored values are Tensors.

Over NumPy, such an array is the stand-in for SciPy's classes, with all of their arithmetic and
solvers. Over any other library it is a `TrackedSparse`, which can cross again and multiply.
"""

import sys
from typing import NoReturn

import numpy as np

from gradbridge.adapters._arrays import sparse, sparse_formats
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.sparse import SparseArray, SparseKind, SparseLayout, SparseParts
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._ops.indexing import scatter_add
from gradbridge.autodiff._tensor import Tensor

_STAND_INS = "gradbridge.autodiff._scipy.sparse.matrix"  # which imports SciPy


class TrackedSparse:
    """A sparse array of torch, JAX, CuPy or TensorFlow, while the tape follows its values."""

    __array_ufunc__ = None

    def __init__(self, parts: SparseParts) -> None:
        self.parts, self.shape, self.data = parts, parts.layout.shape, parts.values
        self.format, self.dtype, self.ndim = parts.layout.format, self.data.dtype, len(self.shape)

    def __matmul__(self, dense: Tensor | Array) -> Tensor:
        if self.ndim != 2 or len(dense.shape) not in (1, 2) or dense.shape[0] != self.shape[1]:
            raise BridgeValueError(
                f"Cannot multiply a tracked sparse array of shape {self.shape} by one of shape "
                f"{tuple(dense.shape)}. Pass a matrix, and a dense vector or matrix that fits it."
            )
        values, (rows, columns) = _entries(self.parts)
        terms = values.reshape(-1, *[1] * (len(dense.shape) - 1)) * dense[columns]
        return scatter_add(terms, (rows,), (self.shape[0], *dense.shape[1:]))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A tracked sparse array has shape, data and @, but no {name!r}. Pass it to a function "
            "from gb.wrap, which gets its own library's sparse array."
        )

    def __repr__(self) -> str:
        return f"<tracked sparse {self.format} array of shape {self.shape}>"


class _OnTape(SparseKind):
    def owns(self, value: object) -> bool:
        stand_in = getattr(sys.modules.get(_STAND_INS), "SparseTensor", None)
        return type(value) in (TrackedSparse, stand_in)

    def take_apart(self, array: SparseArray) -> SparseParts:
        if type(array) is TrackedSparse:
            return array.parts._replace(values=array.data)
        (values, pattern), format = array.entries, array.format
        layout = SparseLayout("coo", array.shape, scipy_class=array.__class__.__name__)
        if format not in ("csr", "csc") or array.ndim != 2:
            return SparseParts(layout, values, pattern.coords)
        major, minor = pattern.coords[:: -1 if format == "csc" else 1]
        starts = np.searchsorted(major, np.arange(array.shape[format == "csc"] + 1))
        indices = [starts.astype(minor.dtype), minor]
        return SparseParts(layout._replace(format=format), values, indices)

    def build(self, parts: SparseParts) -> SparseArray:
        layout, values, indices = parts
        if type(values) is not Tensor:
            raise BridgeTypeError(
                f"A {type(values).__name__} has no adapter, and so cannot be a sparse array's "
                "values. Convert it with gb.convert first."
            )
        adapter = values._adapter
        device = adapter.device_of(values._data)
        # Copied, since backward reads them, and the caller may go on to edit its own matrix.
        raw = (each.data if type(each) is Tensor else each for each in indices)
        own = [Move(x, adapter, device, unshared="indices", quiet=True).array for x in raw]
        parts = parts._replace(indices=own)
        # A constant matrix of SciPy's or CuPy's stays one, since compiled code may need that.
        if layout.scipy_class and not values.requires_grad and adapter.sparse is not None:
            return adapter.sparse.build(parts._replace(values=adapter.clone(values.data)))
        if adapter is not NUMPY:
            return TrackedSparse(parts)
        from gradbridge.autodiff._scipy.sparse.entries import Entries, Pattern
        from gradbridge.autodiff._scipy.sparse.matrix import SparseTensor

        values, coords = _entries(parts)
        format = layout.scipy_class.partition("_")[0]
        if format not in ("coo", "csr", "csc", "bsr", "dia", "dok", "lil"):
            format = layout.format if len(layout.sparse_shape) == len(layout.shape) else "coo"
        entries = Entries(values, Pattern(tuple(coords), layout.shape))
        legacy = layout.scipy_class.endswith("_matrix")
        return SparseTensor(entries, format, is_spmatrix=legacy, pruned=False)


def _entries(parts: SparseParts) -> tuple[Tensor, list[Array]]:
    """The values as a vector, and their indices along each axis."""
    adapter = parts.values._adapter
    integer = adapter.native_dtype("int64" if adapter.holds("int64") else "int32")
    device = adapter.native_device(parts.indices[0])
    coords, shape = sparse_formats.coordinates(parts, adapter.xp, integer, device)
    return sparse_formats.without_padding(parts, parts.values.reshape(shape), coords)


sparse.ON_TAPE.append(_OnTape())

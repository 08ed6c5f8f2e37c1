"""JAX's sparse arrays: BCOO, BCSR, and the older COO, CSR and CSC. All of this can be traced."""

import functools
import importlib
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradbridge.adapters._arrays import sparse_formats
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.sparse import SparseArray, SparseKind, SparseLayout, SparseParts
from gradbridge.adapters._contract.types import Shape

_MODULE = "jax.experimental.sparse"  # slow to import


class JaxSparse(SparseKind):
    def owns(self, value: object) -> bool:
        sparse = sys.modules.get(_MODULE)
        return sparse is not None and isinstance(
            value, sparse.BCOO | sparse.BCSR | sparse.COO | sparse.CSR | sparse.CSC
        )

    def take_apart(self, array: SparseArray) -> SparseParts:
        if not hasattr(array, "n_batch"):
            return _parts_of_older(array)
        is_csr = hasattr(array, "indptr")
        layout = SparseLayout(
            "csr" if is_csr else "coo",
            tuple(array.shape),
            array.n_batch,
            array.n_dense,
            index_axis=None if is_csr else -1,
            is_sorted=array.indices_sorted,
            is_unique=array.unique_indices,
            is_padded=True,
        )
        indices = [array.indptr, array.indices] if is_csr else [array.indices]
        return SparseParts(layout, array.data, indices)

    def build(self, parts: SparseParts) -> SparseArray:
        (layout, values, indices), sparse = parts, importlib.import_module(_MODULE)
        if isinstance(layout.treedef, jax.tree_util.PyTreeDef):
            return layout.treedef.unflatten([values, *_swapped(layout.format, indices)])
        # To JAX, sorted means by rows, which the entries of a sorted "csc" or "bsr" are not.
        is_sorted = layout.is_sorted and layout.format in ("coo", "csr")
        known = {"indices_sorted": is_sorted, "unique_indices": layout.is_unique}
        if max(layout.shape) > jnp.iinfo(jnp.result_type(int)).max:
            raise BridgeValueError(
                f"JAX cannot index a sparse array of shape {layout.shape} with 32 bits, because "
                "x64 is off. Set jax_enable_x64."
            )
        if layout.format == "csr":
            return sparse.BCSR((values, indices[1], indices[0]), shape=layout.shape, **known)
        if layout.format == "coo" and layout.index_axis is not None:
            stacked = indices[0] if layout.index_axis == -1 else indices[0].T
        else:
            stacked = _coordinates(layout, tuple(values.shape), list(indices))
            values = values.reshape(
                len(stacked), *layout.shape[len(layout.shape) - layout.dense_axes :]
            )
        return sparse.BCOO((values, stacked), shape=layout.shape, **known)


def _parts_of_older(array: SparseArray) -> SparseParts:
    """A COO, CSR or CSC matrix. It keeps its class for as long as it stays in JAX."""
    (values, *indices), treedef = jax.tree.flatten(array)
    sparse = sys.modules[_MODULE]
    format = next(x for x in ("coo", "csr", "csc") if isinstance(array, getattr(sparse, x.upper())))
    layout = SparseLayout(format, tuple(array.shape), is_padded=True, treedef=treedef)
    return SparseParts(layout, values, _swapped(format, indices))


def _swapped(format: str, indices: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Between the order of JAX's leaves and that of `SparseParts`, which has `indptr` first."""
    return indices if format == "coo" else indices[::-1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _coordinates(layout: SparseLayout, stored: Shape, indices: list[jax.Array]) -> jax.Array:
    """BCOO's indices. One compiled program, as each op would otherwise compile for each size."""
    parts = SparseParts(layout, jax.ShapeDtypeStruct(stored, bool), indices)
    found, _ = sparse_formats.coordinates(parts, jnp, jnp.result_type(int), keeps_dense_axes=True)
    return jnp.stack(found, -1)

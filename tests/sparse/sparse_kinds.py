"""Sparse arrays of each library, made and read by that library alone."""

import sys
import warnings

import jax.numpy as jnp
import numpy as np
import scipy.sparse
import torch
from jax.experimental import sparse as jsparse

DENSE = np.array([[2, 0, 1, 0], [0, 0, 0, 0], [1, 0, 4, 5], [0, 3, 0, 0]], "float32")

with warnings.catch_warnings(action="ignore"):  # torch says once that these are in beta
    torch.eye(1).to_sparse_csr()
torch.sparse.check_sparse_tensor_invariants.disable()  # it warns unless that is said

KINDS = {
    **{
        f"scipy {name}": getattr(scipy.sparse, name)
        for name in ["coo_array", "csr_array", "csc_array", "csr_matrix", "lil_array", "dok_array"]
    },
    "scipy bsr_array": lambda x: scipy.sparse.bsr_array(x, blocksize=(2, 2)),
    "torch coo": lambda x: torch.tensor(x).to_sparse(),
    "torch csr": lambda x: torch.tensor(x).to_sparse_csr(),
    "torch csc": lambda x: torch.tensor(x).to_sparse_csc(),
    "torch bsr": lambda x: torch.tensor(x).to_sparse_bsr((2, 2)),
    "jax bcoo": lambda x: jsparse.BCOO.from_scipy_sparse(scipy.sparse.coo_array(x)),
    "jax bcsr": lambda x: jsparse.BCSR.from_scipy_sparse(scipy.sparse.csr_array(x)),
}


def from_entries(kind, values, rows, columns, shape):
    """The entries as they are, with their duplicates and in their order where the format can."""
    if kind.endswith("csr"):
        order = np.argsort(rows, kind="stable")
        starts = np.searchsorted(rows[order], np.arange(shape[0] + 1))
        values, columns = values[order], columns[order]
    match kind:
        case "scipy coo":
            return scipy.sparse.coo_array((values, (rows, columns)), shape)
        case "scipy csr":
            return scipy.sparse.csr_array((values, columns, starts), shape)
        case "scipy csc":
            return from_entries("scipy csr", values, columns, rows, shape[::-1]).T
        case "torch coo":
            return torch.sparse_coo_tensor(np.stack([rows, columns]), values, shape)
        case "jax coo":  # padded, as JAX pads
            indices = np.stack([np.append(rows, shape[:1]), np.append(columns, shape[1:])], -1)
            return jsparse.BCOO((jnp.asarray(np.append(values, [9])), indices), shape=shape)
        case "jax csr":
            padded = jnp.asarray(np.append(values, [9])), np.append(columns, shape[1:]), starts
            return jsparse.BCSR(padded, shape=shape)
    return KINDS[kind](scipy.sparse.coo_array((values, (rows, columns)), shape).toarray())


def jax_dense(matrix):
    """Read in NumPy, as `todense` would compile for each matrix. What it claims must hold too."""
    values, indices = np.asarray(matrix.data), np.asarray(matrix.indices)
    found = np.zeros(matrix.shape, values.dtype)
    for member in np.ndindex(matrix.shape[: matrix.n_batch]):
        places = indices[member]
        if isinstance(matrix, jsparse.BCSR):
            ends = np.asarray(matrix.indptr)[member][1:]
            places = np.stack([np.searchsorted(ends, range(len(places)), "right"), places], -1)
        inside = (places < found[member].shape[: places.shape[1]]).all(-1)
        np.add.at(found[member], tuple(places[inside].T), values[member][inside])
        listed = list(map(tuple, places[inside]))
        assert not matrix.indices_sorted or listed == sorted(listed)
        assert not matrix.unique_indices or len(listed) == len(set(listed))
    return found


def dense(matrix):
    """Its values. A tensor of torch's or TensorFlow's must also pass that library's own checks."""
    if scipy.sparse.issparse(matrix):
        return matrix.toarray()
    if not torch.is_tensor(matrix):
        if isinstance(matrix, jsparse.JAXSparse):
            return jax_dense(matrix)
        return sys.modules["tensorflow"].sparse.to_dense(matrix).numpy()
    matrix = matrix.detach()
    if matrix.is_sparse:
        entries = matrix._indices(), matrix._values(), matrix.shape
        torch.sparse_coo_tensor(*entries, is_coalesced=matrix.is_coalesced(), check_invariants=True)
    else:
        by_column = matrix.layout is torch.sparse_csc
        starts = matrix.ccol_indices() if by_column else matrix.crow_indices()
        minor = matrix.row_indices() if by_column else matrix.col_indices()
        entries = starts, minor, matrix.values(), matrix.shape
        torch.sparse_compressed_tensor(*entries, layout=matrix.layout, check_invariants=True)
    return matrix.to_dense().numpy()


def format_of(matrix):
    if torch.is_tensor(matrix):
        return str(matrix.layout).removeprefix("torch.sparse_")
    return getattr(matrix, "format", None) or type(matrix).__name__.lower().removeprefix("b")

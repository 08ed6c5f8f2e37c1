"""A sparse matrix of ten million entries through `convert`, against glue written by hand."""

import harness

harness.one_core()
harness.keep_freed_memory()

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import torch
from jax.experimental.sparse import BCSR

import gradbridge as gb

PER_ROW = 10
warnings.filterwarnings("ignore", "Sparse")  # torch's notes on its own constructors


def banded(entries):
    rows = entries // PER_ROW
    starts = np.arange(rows + 1, dtype="int32") * PER_ROW
    columns = (np.arange(entries) // PER_ROW + np.arange(entries) % PER_ROW).astype("int32")
    values = np.random.default_rng(0).random(entries, "float32")
    return scipy.sparse.csr_array((values, columns, starts), (rows, rows + PER_ROW))


def scipy_to_jax(matrix):
    arrays = map(jnp.array, (matrix.data, matrix.indices, matrix.indptr))
    return BCSR(tuple(arrays), shape=matrix.shape)


def jax_to_torch(matrix):
    """With copies, since torch could otherwise write to JAX's memory."""
    arrays = (torch.from_dlpack(x).clone() for x in (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*arrays, matrix.shape)


def coo_to_torch(matrix):
    indices = torch.from_numpy(np.array(matrix.coords, "int64"))
    return torch.sparse_coo_tensor(indices, torch.from_numpy(matrix.data), matrix.shape)


def csr_to_torch(matrix):
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*arrays, matrix.shape)


def torch_to_scipy(matrix):
    arrays = matrix.values(), matrix.col_indices(), matrix.crow_indices()
    return scipy.sparse.csr_array(tuple(each.numpy() for each in arrays), matrix.shape)


def timed(**runs):
    ready = {name: lambda run=run: jax.block_until_ready(run()) for name, run in runs.items()}
    return harness.interleaved(ready, rounds=7)


def main():
    large, small = banded(10**7), banded(10**6)
    unchecked = scipy.sparse.coo_array((large.data, large.tocoo().coords), large.shape)
    for label, matrix, library, by_hand in [
        ("CSR, SciPy to JAX", large, "jax", scipy_to_jax),
        ("CSR, JAX to torch", gb.convert(large, "jax"), "torch", jax_to_torch),
        ("COO, SciPy to torch", unchecked, "torch", coo_to_torch),
        ("canonical COO, SciPy to torch", large.tocoo(), "torch", coo_to_torch),
        ("CSR, SciPy to torch, shared", large, "torch", csr_to_torch),
        ("CSR, torch to SciPy, shared", csr_to_torch(large), "numpy", torch_to_scipy),
    ]:
        times = timed(
            ours=lambda matrix=matrix, library=library: gb.convert(matrix, library),
            by_hand=lambda matrix=matrix, by_hand=by_hand: by_hand(matrix),
        )
        note = f"{times['ours'] * 1e3:.3f} ms, against {times['by_hand'] * 1e3:.3f}"
        ratio = times["ours"] / times["by_hand"]
        harness.report(f"{label}, over the route by hand", ratio, at_most=1.2, note=note)
    times = timed(large=lambda: gb.convert(large, "jax"), small=lambda: gb.convert(small, "jax"))
    harness.report("SciPy to JAX, ten times the entries", times["large"] / times["small"])


if __name__ == "__main__":
    main()
    harness.finish()

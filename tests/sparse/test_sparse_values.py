"""Sparse arrays through `convert`."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import sparse as jsparse
from numpy.testing import assert_array_equal
from sparse_kinds import DENSE, KINDS, dense, format_of, from_entries

import gradbridge as gb

TARGETS = ["numpy", "torch", "jax"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", TARGETS)
def test_the_format_is_kept_where_the_target_has_it(kind, target):
    source = KINDS[kind](DENSE)
    moved, before = gb.convert(source, target), format_of(source)
    has = {"numpy": before, "torch": "coo csr csc bsr", "jax": "coo csr"}[target]
    assert format_of(moved) == (before if before in has else "coo")
    assert_array_equal(dense(moved), DENSE)
    if kind.startswith("scipy") and target == "numpy":
        assert type(moved) is type(source)


def stored(matrix):
    """The bytes of all that a sparse array stores."""
    if torch.is_tensor(matrix):
        return str([matrix._indices(), matrix._values()] if matrix.is_sparse else matrix)
    names = ("data", "indices", "indptr", "coords")
    return pickle.dumps([np.array(getattr(matrix, name, 0)) for name in names])


SOURCES = ["scipy coo", "scipy csr", "scipy csc", "torch coo", "torch csc", "jax coo", "jax csr"]
ENTRIES = st.tuples(st.integers(-2, 2), st.integers(0, 3), st.integers(0, 2))


def check_pair(source, targets, entries):
    values, rows, columns = np.array(entries, "int64").reshape(-1, 3).T
    expected = np.zeros((4, 3), "float32")
    np.add.at(expected, (rows, columns), values)
    matrix = from_entries(source, values.astype("float32"), rows, columns, (4, 3))
    moved, before = matrix, stored(matrix)
    for target in targets:
        moved = gb.convert(moved, target)
        assert_array_equal(dense(moved), expected)
        if target == "numpy":
            moved.sum_duplicates()  # in place, as a solver does
    assert stored(matrix) == before


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=4)
@given(entries=st.lists(ENTRIES, min_size=5, max_size=5), then=st.sampled_from(["numpy", "torch"]))
def test_random_matrices_between_every_pair(source, target, entries, then):
    """They have duplicates, unsorted indices, explicit zeros and padding."""
    check_pair(source, [target, then], entries)


@pytest.mark.parametrize("source", SOURCES)
def test_no_entries(source):
    check_pair(source, ["torch", "numpy"], [])
    check_pair(source, ["numpy", "torch"], [])


@pytest.mark.tensorflow
@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=8)
@given(
    entries=st.lists(ENTRIES, max_size=6), then=st.sampled_from(["numpy", "torch", "tensorflow"])
)
def test_random_matrices_through_tensorflow(source, entries, then):
    check_pair(source, ["tensorflow", then], entries)


CUBE = np.stack([DENSE, DENSE.T, DENSE[::-1]])
SHAPED = {
    "batched csr": lambda: torch.tensor(CUBE).to_sparse_csr(),
    "batched csc": lambda: torch.tensor(CUBE).to_sparse_csc(),
    "hybrid coo": lambda: torch.tensor(CUBE).to_sparse(2),
    "hybrid csr": lambda: torch.tensor(CUBE).to_sparse_csr(dense_dim=1),
    "three axes": lambda: scipy.sparse.coo_array(CUBE),
    "padded batch": lambda: jax.jit(lambda x: jsparse.BCOO.fromdense(x, nse=8, n_batch=1))(CUBE),
    "padded csr batch": lambda: jax.jit(lambda x: jsparse.BCSR.fromdense(x, nse=8, n_batch=1))(
        CUBE
    ),
}


@pytest.mark.parametrize("make", SHAPED.values(), ids=SHAPED)
def test_batch_axes_and_dense_axes(make):
    source = make()
    for target in TARGETS:
        assert_array_equal(dense(gb.convert(source, target)), CUBE)


def test_memory_is_shared_under_the_usual_rules():
    matrix = scipy.sparse.csr_array(DENSE)
    shared, own = gb.convert(matrix, "torch", copy=False), gb.convert(matrix, "torch", copy=True)
    frozen = gb.convert(matrix, "jax")
    matrix.data *= 2
    assert [dense(each).max() for each in (shared, own, frozen)] == [10, 5, 5]
    assert np.shares_memory(shared.col_indices().numpy(), matrix.indices)
    unsorted = scipy.sparse.csr_array((np.ones(2), [1, 0], [0, 2]), (1, 2))
    with pytest.raises(BufferError, match="unsorted"):
        gb.convert(unsorted, "torch", copy=False)


@pytest.mark.parametrize("target", ["numpy", "torch"])
def test_a_cast_matrix_shares_no_indices_that_scipy_could_rewrite(target):
    matrix = scipy.sparse.csr_array(DENSE)
    bridge = gb.AutodiffBridge("numpy", gb.Backend("torch", dtype="float64"))
    moved = gb.convert(matrix, target, dtype="float64"), bridge.into_target(matrix)
    matrix.data[0] = 0
    matrix.eliminate_zeros()
    for each in moved:
        assert_array_equal(dense(each), DENSE)


def test_in_a_tree_and_with_a_dtype():
    graph = dataclasses.make_dataclass("Graph", ["edges"])(scipy.sparse.csr_array(DENSE))
    moved = gb.convert({"graph": graph}, "torch", dtype="bfloat16")["graph"].edges
    assert (moved.dtype, moved.col_indices().dtype) == (torch.bfloat16, torch.int32)
    counts = gb.convert(graph.edges.astype(int), "jax", dtype="float32")
    assert (counts.dtype, counts.indices.dtype) == (jnp.float32, jnp.int32)


def test_wide_indices_are_right_or_refused():
    matrix = scipy.sparse.coo_array((np.ones(1, "float32"), ([1], [2**40])), (2, 2**41))
    assert gb.convert(gb.convert(matrix, "torch"), "numpy").col.tolist() == [2**40]
    with pytest.raises(gb.BridgeError, match="x64"):
        gb.convert(matrix, "jax")
    with jax.enable_x64(True):
        assert gb.convert(matrix, "jax").indices.tolist() == [[1, 2**40]]


@pytest.mark.parametrize(
    ("message", "source", "target"),
    [
        ("mlx has no sparse arrays", lambda: scipy.sparse.csr_array(DENSE), "mlx"),
        ("has no bfloat16", lambda: torch.eye(2).bfloat16().to_sparse(), "numpy"),
        ("recording gradients", lambda: torch.eye(2).to_sparse().requires_grad_(), "numpy"),
        ("to_sparse", lambda: torch.eye(2).to_sparse_bsc((1, 1)), "numpy"),
    ],
)
def test_refusals(message, source, target):
    with pytest.raises(gb.BridgeError, match=message):
        gb.convert(source(), target)

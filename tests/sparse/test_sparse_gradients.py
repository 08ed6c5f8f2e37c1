"""The stored values of a sparse array get their gradient, in the array's own pattern."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from jax.experimental import sparse as jsparse
from libraries import close
from scipy.sparse.linalg import spsolve
from sparse_kinds import DENSE, KINDS, dense, format_of, from_entries

import gradbridge as gb

X = np.array([1, 2, 3, 4], "float32")
PATTERN = DENSE != 0
SLOPES = 2 * np.outer(DENSE @ X, X)  # of the sum of the squares of DENSE @ X


def pattern_of(kind):
    return PATTERN if "bsr" not in kind else np.ones_like(PATTERN)


@pytest.mark.parametrize("kind", KINDS)
def test_grad(kind):
    matrix = KINDS[kind](DENSE)
    x = gb.convert(X, {"scipy": "numpy"}.get(library := kind.split()[0], library))
    slopes = gb.grad(lambda a: ((a @ x) ** 2).sum())(matrix)
    assert type(slopes) is type(matrix) and format_of(slopes) == format_of(matrix)
    close(dense(slopes), SLOPES * pattern_of(kind))


def test_the_other_transforms():
    matrix = scipy.sparse.csr_array(DENSE.astype(float))
    out, pull = gb.vjp(lambda a: a.multiply(a), matrix)
    close(dense(out), DENSE**2)
    close(dense(pull(matrix)[0]), 2 * DENSE**2)
    close(dense(gb.jvp(lambda a: 3 * a.T, [matrix], [2 * matrix])[1]), 6 * DENSE.T)
    gb.check_grads(gb.checkpoint(lambda a: a @ a), [matrix], order=2)
    with pytest.raises(gb.BridgeError, match="other indices"):
        pull(matrix.T.tocsr())
    with pytest.raises(gb.BridgeError, match="cannot hold a Jacobian"):
        gb.jacobian(lambda a: a @ X)(matrix)


def test_a_bridge_to_a_solver_and_back():
    full, bridge = (
        torch.tensor(DENSE + np.eye(4), requires_grad=True),
        gb.AutodiffBridge("torch", "numpy"),
    )
    matrix = full.detach().to_sparse_csr().requires_grad_()
    there = bridge.into_target(matrix)
    solution = bridge.from_target(gb.differentiable(spsolve)(there, X))
    (solution.sum() + bridge.from_target(2 * there).values().sum()).backward()
    (torch.linalg.solve(full, torch.tensor(X).double()).sum() + 2 * full.sum()).backward()
    close(dense(matrix.grad), (full.grad * (full != 0)).detach().numpy())


ROWS, COLUMNS = DENSE.nonzero()
PRODUCTS = {
    "torch": lambda a, x: torch.sparse.mm(a, x[:, None])[:, 0],
    "jax": lambda a, x: a @ x,
    "numpy": lambda a, x: a @ x,
}


@pytest.mark.parametrize(
    ("kind", "guest"),
    [
        *(("torch coo", guest) for guest in PRODUCTS),
        *(("torch csr", guest) for guest in PRODUCTS),
        ("torch csc", "jax"),
        ("torch bsr", "numpy"),
    ],
)
def test_torch_as_the_host(kind, guest):
    matrix, x = KINDS[kind](DENSE).requires_grad_(), torch.tensor(X, requires_grad=True)
    loss = gb.wrap(PRODUCTS[guest], guest)(matrix, x).square().sum()
    slopes = torch.autograd.grad(loss, [matrix, x])
    assert slopes[0].layout is matrix.layout
    close(dense(slopes[0]), SLOPES * pattern_of(kind))
    close(slopes[1], 2 * DENSE.T @ DENSE @ X)


def test_duplicates_each_get_the_gradient_of_their_place():
    values = torch.ones(3, requires_grad=True)
    matrix = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], values, (2, 2))
    gb.wrap(jax.jit(PRODUCTS["jax"]), "jax")(matrix, torch.tensor([2.0, 3.0])).sum().backward()
    assert values.grad.tolist() == [2, 3, 2] and not matrix.is_coalesced()


@pytest.mark.parametrize("kind", ["jax coo", "jax csr"])
@pytest.mark.parametrize("guest", ["torch", "numpy"])
def test_jax_as_the_host_under_jit_and_vmap(kind, guest):
    rows, columns = np.array([2, 0, 0, 2]), np.array([3, 2, 0, 3])  # unsorted, with a duplicate
    matrix = from_entries(kind, np.array([1, 2, 3, 4], "float32"), rows, columns, (4, 4))
    structure, indices = jax.tree.structure(matrix), jax.tree.leaves(matrix)[1:]

    def slopes(product):
        def loss(values):
            return (product(structure.unflatten([values, *indices]), jnp.asarray(X)) ** 2).sum()

        return jax.jit(jax.vmap(jax.grad(loss)))(jnp.stack([matrix.data, -2 * matrix.data]))

    close(slopes(gb.wrap(PRODUCTS[guest], guest)), slopes(lambda a, x: a.todense() @ x))


@pytest.mark.parametrize("guest", ["torch", "numpy"])
def test_a_guest_returns_a_sparse_array_under_jit(guest):
    matrix, square = KINDS["jax bcoo"](DENSE), gb.wrap(lambda a: a * a, guest)

    def loss(values):
        out = square(jsparse.BCOO((values, matrix.indices), shape=matrix.shape))
        return (out @ X).sum()

    close(jax.jit(jax.grad(loss))(matrix.data), 2 * DENSE[PATTERN] * X[COLUMNS])


def test_a_scipy_guest_solves_with_a_matrix_from_torch_to_second_order():
    values = torch.tensor([4.0, 1.0, 3.0], dtype=torch.float64, requires_grad=True)
    solve = gb.wrap(gb.differentiable(spsolve), "numpy")
    indices = torch.tensor([[0, 0, 1], [0, 1, 1]])
    total = solve(torch.sparse_coo_tensor(indices, values, (2, 2)), torch.ones(2).double()).sum()
    close(torch.autograd.grad(total, values)[0], [-1 / 24, -1 / 12, -1 / 12])
    inverse = gb.wrap(lambda a: torch.linalg.inv(a.to_dense()), "torch")
    gb.check_grads(inverse, [scipy.sparse.csr_array(DENSE + np.eye(4))], order=2)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_array])
def test_second_order_and_forward_mode_through_a_sparse_result(kind):
    matrix, same = kind(DENSE.astype(float)), gb.wrap(lambda a: a.clone(), "torch")
    gb.check_grads(lambda a: same(a).multiply(a), [matrix], order=2)
    close(dense(gb.jvp(same, [matrix], [2 * matrix])[1]), 2 * DENSE)


def test_a_second_derivative_of_a_torch_guest_that_gets_a_compressed_matrix():
    matrix = KINDS["jax bcsr"](DENSE)
    cubes = gb.wrap(lambda a: ((a @ torch.eye(4)) ** 3).sum(), "torch")

    def loss(values):
        return cubes(jsparse.BCSR((values, matrix.indices, matrix.indptr), shape=matrix.shape))

    close(jax.grad(lambda x: jax.grad(loss)(x).sum())(matrix.data), 6 * DENSE[PATTERN])


def test_a_write_to_the_values_before_backward_is_not_missed():
    matrix = KINDS["torch csr"](DENSE).requires_grad_()
    loss = gb.wrap(lambda a: a.multiply(a).sum(), "numpy")(matrix)
    with torch.no_grad():
        matrix.mul_(2)
    with contextlib.suppress(gb.BridgeError):
        close(dense(torch.autograd.grad(loss, matrix)[0]), 2 * DENSE)


def test_nothing_is_made_dense():
    size = 10**6
    matrix = scipy.sparse.csr_array(([2.0, 3.0], ([0, 5], [7, size - 1])), (size, size))
    slopes = gb.grad(gb.wrap(lambda a: (a.values() ** 2).sum(), "torch"))(matrix)
    assert slopes.data.tolist() == [4, 6] and slopes.indices.tolist() == [7, size - 1]


def test_a_constant_matrix_arrives_as_the_guests():
    seen = []
    for guest, product in PRODUCTS.items():
        noted = gb.differentiable(lambda a, x, f=product: seen.append(a) or f(a, x))
        x = torch.tensor(X, requires_grad=True)
        f = noted if guest == "numpy" else noted.__wrapped__
        gb.wrap(f, guest)(scipy.sparse.csr_array(DENSE), x).sum().backward()
        close(x.grad, DENSE.sum(0))
    assert [type(each) for each in seen] == [torch.Tensor, jsparse.BCSR, scipy.sparse.csr_array]


@pytest.mark.parametrize("kind", ["torch coo", "torch csr"])
@pytest.mark.parametrize("role", ["buffer", "attribute", "parameter"])
def test_a_graph_network_as_a_function(kind, role):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return torch.sparse.mm(self.edges, super().forward(x))

    layer, edges = Layer(1, 1), KINDS[kind](DENSE)
    if role == "buffer":
        layer.register_buffer("edges", edges)
    else:
        layer.edges = torch.nn.Parameter(edges) if role == "parameter" else edges
    apply, params, buffers = gb.wrap_module(layer)

    def loss(bias, buffers):
        out, updated = apply(params | {"bias": bias}, buffers, jnp.ones((4, 1)))
        return out.sum(), updated

    slope, updated = jax.jit(jax.grad(loss, has_aux=True))(params["bias"], buffers)
    close(slope, [DENSE.sum()])
    if role == "buffer":
        close(dense(updated["edges"]), DENSE)


@pytest.mark.tensorflow
def test_tensorflow_as_host_and_guest():
    import tensorflow as tf

    matrix = KINDS["torch csc"](DENSE).requires_grad_()
    product = gb.wrap(lambda a, x: tf.sparse.sparse_dense_matmul(a, x[:, None]), "tensorflow")
    loss = product(matrix, torch.tensor(X)).square().sum()
    close(dense(torch.autograd.grad(loss, matrix)[0]), SLOPES * PATTERN)

    own, transposed = tf.sparse.from_dense(DENSE), gb.wrap(lambda a: a.tocsr().T, "numpy")

    def slopes(values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            out = tf.sparse.to_dense(transposed(own.with_values(values)))
            loss = tf.reduce_sum((X[None] @ out) ** 2)
        return tape.gradient(loss, values)

    for run in slopes, tf.function(slopes):
        close(run(own.values).numpy(), SLOPES[PATTERN])


@pytest.mark.parametrize("name", ["COO", "CSR", "CSC"])
def test_the_older_classes_of_jax(name):
    values = DENSE[:, :3].T if name == "CSR" else DENSE[:, :3]
    x = np.arange(1, values.shape[1] + 1, dtype="float32")
    matrix = getattr(jsparse, name).fromdense(values, nse=7)  # two of which are padding
    for target in "numpy", "torch":
        moved = gb.convert(matrix, target)
        assert format_of(moved) == name.lower()
        np.testing.assert_array_equal(dense(moved), values)

    columns = np.nonzero(values.T)[0] if name == "CSC" else np.nonzero(values)[1]
    in_torch = gb.wrap(lambda a: (a @ torch.tensor(x)).sum(), "torch")
    for found in (
        gb.grad(lambda a: (a @ jnp.asarray(x)).sum())(matrix),
        jax.grad(in_torch, allow_int=True)(matrix),
    ):
        assert jax.tree.structure(found) == jax.tree.structure(matrix)
        np.testing.assert_array_equal(found.data[:5], x[columns])

"""Decompositions at repeated values, and det at singular matrices: right, or else refused."""

import contextlib
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from libraries import STRICT
from op_inputs import GPUS, make, read

import gradbridge as gb

SWAP = np.array([[0.0, 1], [1, 0]])


def by_eigh(f, a):
    values, vectors = np.linalg.eigh(a)
    return (vectors * f(values)) @ vectors.conj().T


def by_eig(f, a):
    values, vectors = np.linalg.eig(a)
    return (vectors * f(values)) @ np.linalg.inv(vectors)


def by_svd(f, a):
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    return (u * f(values)) @ vh


def by_full_svd(f, a):
    u, values, vh = np.linalg.svd(a)
    return (u[:, : len(values)] * f(values)) @ vh[: len(values)]


def derivative(f, order):
    return gb.grad(derivative(f, order - 1)) if order else f


def right_or_refused(function, at, expected, tolerance=1e-6):
    with contextlib.suppress(gb.BridgeError):
        np.testing.assert_allclose(read(function(at)), expected, tolerance, tolerance)
        return True
    return False


@pytest.mark.parametrize("library", ["numpy", "torch", "jax", *GPUS])
@pytest.mark.parametrize("route", [by_eigh, by_eig, by_svd])
@pytest.mark.parametrize("weights", [[[0, 1], [0, 0]], [[1, 1], [1, 1]]])
def test_the_matrix_logarithm_at_the_identity_is_not_flat(library, route, weights):
    def total(a):
        return (route(np.log, a) * np.array(weights, "float32")).sum().real

    with pytest.raises(gb.BridgeError, match="repeated"):
        gb.grad(total)(make(library, np.eye(2), "float32"))


@pytest.mark.parametrize("values_of", [np.linalg.eigvalsh, np.linalg.svdvals, np.linalg.eigvals])
@pytest.mark.parametrize("power", [2, 3, 4])
def test_a_spectral_energy_at_rest_at_every_order(values_of, power):
    def energy(s):  # s ** power + (-s) ** power
        return np.sum((values_of(np.eye(2) + s * SWAP) - 1) ** power).real

    exact = [(1 + (-1) ** power) * math.factorial(power) * (n == power) for n in range(5)]
    answered = [right_or_refused(derivative(energy, n), 0.0, exact[n]) for n in range(1, 5)]
    assert answered[0]


@given(
    st.integers(0, 10_000),
    st.sampled_from([by_eigh, by_eig, by_svd]),
    st.sampled_from([0, 1e-15, 1e-14, 1e-13, 1e-12, 1e-10, 1e-6]),
    st.sampled_from([0.0, 3.0]),
)
def test_a_close_pair_gives_no_noise(seed, route, gap, shift):
    rng = np.random.default_rng(seed)
    q, (weights, step) = np.linalg.qr(rng.normal(size=(6, 6))).Q, rng.normal(size=(2, 6, 6))
    a, step = (q * [1, 1.3, 1.6, 2, 3, 3 + gap]) @ q.T, step + step.T
    linear = np.sum(step * weights)

    def rebuilt(s):
        return np.sum(route(lambda w: w - shift, (a + a.T) / 2 + s * step) * weights).real

    assert right_or_refused(gb.grad(rebuilt), 0.0, linear, 2e-3) or gap < 1e-10


@pytest.mark.parametrize("route", [by_eigh, by_eig, by_svd])
@pytest.mark.parametrize("gap", [1e-9, 1e-7, 1e-5, 1e-2])
def test_a_close_pair_gives_no_noise_at_higher_orders(route, gap):
    rng = np.random.default_rng(0)
    q, (weights, step) = np.linalg.qr(rng.normal(size=(4, 4))).Q, rng.normal(size=(2, 4, 4))
    a, step = (q * [1, 2, 3, 3 + gap]) @ q.T, step + step.T

    def square(s):
        return np.sum(route(np.square, (a + a.T) / 2 + s * step) * weights).real

    def slope(s):
        return gb.jvp(square, (s,), (1.0,))[1]

    curvature = 2 * np.sum(step @ step * weights)
    assert right_or_refused(slope, 0.0, np.sum((a @ step + step @ a) * weights), 2e-3)
    for second in derivative(square, 2), gb.grad(slope), gb.hessian(square):
        assert right_or_refused(second, 0.0, curvature, 2e-3) or gap < 1e-5
    for third in derivative(square, 3), gb.jacobian(gb.hessian(square)):
        assert right_or_refused(third, 0.0, 0, 0.1) or gap < 1e-2


@pytest.mark.parametrize(("shape", "unit"), [((4, 3), 1), ((3, 4), 1), ((3, 3), 1j)])
@pytest.mark.parametrize("smallest", [1e-11, 1e-8, 1e-2])
def test_a_small_singular_value_gives_no_noise_at_higher_orders(shape, unit, smallest):
    a, step, weights = np.random.default_rng(0).normal(size=(3, *shape))
    u, _, vh = np.linalg.svd(a + unit * weights, full_matrices=False)

    def linear(s):
        return np.sum(by_svd(lambda w: w, (u * [2, 1, smallest]) @ vh + s * step) * weights).real

    assert right_or_refused(derivative(linear, 2), 0.0, 0, 1e-3)
    assert right_or_refused(derivative(linear, 3), 0.0, 0, 1e-3) or smallest < 1e-2


def test_the_true_curvature_of_close_vectors_is_not_taken_for_noise():
    def mixing(s):  # (1 - gap / sqrt(gap ** 2 + 4 * s ** 2)) / 2
        return np.linalg.eigh(np.diag([1, 1 + 1e-8]) + s * SWAP)[1][0, 1] ** 2

    np.testing.assert_allclose(derivative(mixing, 2)(0.0) * 1e-16, 2, 1e-6)


@pytest.mark.parametrize("route", [by_svd, by_full_svd])
@pytest.mark.parametrize("unit", [1.0, 1j])
@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (3, 2), (2, 4)])
@pytest.mark.parametrize("rank", [0, 1])
def test_singular_values_of_zero_hide_no_entry(route, unit, shape, rank):
    a = np.eye(*shape) * (np.arange(shape[1]) < rank) * unit
    for entry, part in itertools.product(np.eye(a.size).reshape(-1, *shape), {1, unit}):
        slope = gb.grad(lambda a, w=entry * part: np.vdot(w, route(lambda s: s, a)).real)
        answered = right_or_refused(slope, a, entry * part)
        assert answered or (shape, rank, unit) != ((2, 2), 1, 1)


LOW_RANK = np.random.default_rng(0).normal(size=(6, 2)) @ np.random.default_rng(1).normal(
    size=(2, 5)
)


@pytest.mark.parametrize("x", [LOW_RANK, np.eye(6, 5) * [3.0, 2, 0, 0, 0]])
def test_repeated_values_that_have_no_part_do_no_harm(x):
    def components(x):
        values, vectors = np.linalg.eigh(x.T @ x)
        top = np.argsort(values)[::-1][:2]
        return vectors[:, top] ** 2 * values[top] / values.sum() + np.log(values + 1e-3).sum()

    gb.check_grads(components, (x,))
    gb.check_grads(lambda x: by_svd(lambda s: np.maximum(s - 0.5, 0), x), (x,))
    gb.check_grads(lambda x: by_eigh(lambda w: np.clip(w - 0.5, 0, None), x.T @ x), (x,))
    gb.check_grads(lambda x: np.linalg.eigvalsh(x.T @ x)[-1], (x,), order=2)
    gb.check_grads(lambda x: np.linalg.norm(x, 2), (x,), order=2)


@pytest.mark.parametrize("library", ["numpy", "torch", STRICT, *GPUS])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("full", [False, True])
def test_turned_vectors_are_still_a_decomposition(library, dtype, full):
    a = np.stack([np.eye(6, 4) * [2.0, 2, 0, 0], np.eye(6, 4) * [4.0, 3, 2, 1]])
    u, values, vh = map(read, gb.xp.linalg.svd(gb.tensor(make(library, a, dtype)), full))
    rounding = 20 * np.finfo(dtype).eps
    np.testing.assert_allclose((u[..., :4] * values[:, None]) @ vh, a, atol=rounding)
    for each in (u, vh):
        assert np.abs(each.conj().mT @ each - np.eye(each.shape[-1])).max() < rounding
    assert np.abs(np.abs(vh[1]) - np.eye(4)).max() == 0


@pytest.mark.parametrize("triangle", "LU")
def test_eigh_gives_numpys_own_vectors(triangle):
    a = np.random.default_rng(0).normal(size=(6, 6))
    for matrix in (a + a.T, a, a + 1j * a[::-1]):
        found = np.linalg.eigh(gb.tensor(matrix, requires_grad=True), triangle)
        np.testing.assert_array_equal(found[1].data, np.linalg.eigh(matrix, triangle)[1])


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_a_jordan_block_is_refused(value):
    with pytest.raises(gb.BridgeError, match="Jordan"):
        gb.grad(lambda a: np.sum(np.linalg.eigvals(a) ** 2).real)(
            np.array([[value, 1], [0, value]])
        )


def leibniz(a):
    orders = itertools.permutations(range(len(a)))
    signs = {order: np.linalg.det(np.eye(len(a))[list(order)]) for order in orders}
    return sum(sign * math.prod(a[at] for at in enumerate(order)) for order, sign in signs.items())


@given(
    st.integers(0, 10_000),
    st.lists(st.sampled_from([0, 1e-17, 1e-12, 1e-7, 1, 1, 2]), min_size=1, max_size=2),
    st.booleans(),
    st.sampled_from([0, 1j]),
)
def test_det_has_its_polynomials_derivatives_at_any_rank(seed, values, rotated, unit):
    values = [1, *values]
    real, imag = np.random.default_rng(seed).normal(size=(2, 3, len(values), len(values)))
    left, right, step = real + unit * imag
    a = (np.linalg.qr(left).Q * values) @ np.linalg.qr(right).Q if rotated else np.diag(values)
    for order in (1, 2, 3):
        ours, exact = (
            derivative(lambda s, f=f: (f(a + s * step) * (1 + unit)).real, order)
            for f in (np.linalg.det, leibniz)
        )
        assert right_or_refused(ours, 0.0, exact(0.0), 1e-3 if order == 3 else 1e-8) or order == 3


@pytest.mark.parametrize("library", ["numpy", "torch", "jax", STRICT, *GPUS])
def test_pinv_takes_a_tolerance_for_each_matrix(library):
    a, rtol = np.stack([np.diag([2.0, 0.5])] * 2), np.array([1e-9, 0.5])
    for given_as in (rtol, gb.tensor(make(library, rtol, "float32")), rtol * 1e-9):
        x = gb.tensor(make(library, a, "float32"), requires_grad=True)
        expected = np.linalg.pinv(a, rtol=read(given_as))
        np.testing.assert_allclose(read(gb.xp.linalg.pinv(x, rtol=given_as)), expected, atol=1e-6)
    assert gb.xp.linalg.matrix_rank(x, rtol=rtol).tolist() == [2, 1]
    gb.check_grads(lambda a: np.linalg.pinv(a, rtol=rtol), (a,), order=2)

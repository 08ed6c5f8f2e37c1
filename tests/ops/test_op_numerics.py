"""Accuracy at the extremes, half precision, and running without SciPy."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from libraries import LIBRARIES, STRICT, dtype_of, run_python
from op_inputs import GPUS, VALUES, make, read, tracked

import gradbridge as gb

xp = gb.xp


@pytest.mark.parametrize("library", [*LIBRARIES, *GPUS])
@pytest.mark.parametrize("function", [xp.reciprocal, lambda x: 1 / x, lambda x: x**-1])
def test_a_half_precision_reciprocal_stays_finite(library, function):
    x = tracked(library, [0.001], "float16")
    function(x).backward(make(library, [0.001], "float16"))
    np.testing.assert_allclose(read(x.grad), [-1000], rtol=5e-3)


@pytest.mark.parametrize("library", [*LIBRARIES, *GPUS])
def test_half_precision_reductions_accumulate_in_float32(library):
    x = tracked(library, np.resize([300.0, 100.0], (70_000, 1)), "float16")
    results = [
        x.mean(axis=0),
        x.std(axis=0),
        np.linalg.norm(x / 8, axis=0),
        xp.logsumexp(x, axis=0),
    ]
    assert {dtype_of(each) for each in results} == {"float16"}
    expected = [200, 100, math.sqrt(35_000 * 100_000) / 8, 300 + math.log(35_000)]
    np.testing.assert_allclose([each.item() for each in results], expected, rtol=2e-3)


@pytest.mark.parametrize("library", ["numpy", "torch", *GPUS])
def test_repeated_indices_add_half_precision_gradients_in_float32(library):
    x = tracked(library, [1.0], "float16")
    x[np.zeros(5000, int)].sum().backward()
    assert read(x.grad) == [5000]


ACTIVATIONS = {
    "sigmoid": (xp.sigmoid, [0, 1], [0, 0]),
    "log_sigmoid": (xp.log_sigmoid, [-1e30, 0], [1, 0]),
    "softplus": (xp.softplus, [0, 1e30], [0, 1]),
    "silu": (xp.silu, [0, 1e30], [0, 1]),
    "gelu": (xp.gelu, [0, 1e30], [0, 1]),
    "gelu-tanh": (lambda x: xp.gelu(x, approximate="tanh"), [0, 1e30], [0, 1]),
    "erf": (xp.erf, [-1, 1], [0, 0]),
    "logsumexp": (xp.logsumexp, 1e30, [0, 1]),
    "logaddexp": (lambda x: xp.logaddexp(x, 0.0), [0, 1e30], [0, 1]),
}


@pytest.mark.parametrize("library", [*LIBRARIES, STRICT, *GPUS])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_two_derivatives_are_finite_at_huge_inputs(library, name):
    function, values, slopes = ACTIVATIONS[name]
    x, slope = make(library, [-1e30, 1e30], "float32"), gb.grad(lambda x: function(x).sum())
    np.testing.assert_allclose(read(function(x)), values, rtol=1e-6)
    np.testing.assert_allclose(read(slope(x)), slopes)
    np.testing.assert_array_equal(read(gb.grad(lambda x: slope(x).sum())(x)), [0, 0])


@pytest.mark.parametrize("library", ["numpy", "torch", *GPUS])
def test_tails_keep_their_relative_accuracy(library):
    tiny, tail = math.exp(-50), math.erfc(10 / math.sqrt(2)) / 2
    for function, at, value, slope in [
        (xp.sigmoid, -50, tiny, tiny),
        (xp.softplus, -50, tiny, tiny),
        (xp.log_sigmoid, 50, -tiny, tiny),
        (xp.expm1, -50, -1, tiny),
        (xp.gelu, -10, -10 * tail, tail - 10 * tiny / math.sqrt(2 * math.pi)),
    ]:
        found = gb.value_and_grad(function)(make(library, at, "float64"))
        np.testing.assert_allclose([read(each) for each in found], [value, slope], rtol=1e-12)


def test_logaddexp_of_equal_infinities_shares_the_gradient():
    grads = gb.grad(np.logaddexp, (0, 1))(-math.inf, -math.inf)
    np.testing.assert_allclose(grads, [0.5, 0.5])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_large_relu_masks_gradients_that_are_not_finite(dtype):
    values = np.resize([-1.0, 2.0, 0.0], (3000, 2))
    x = tracked("numpy", values, dtype)
    xp.relu(x).T.backward(make("numpy", np.where(values > 0, -3, np.nan).T, dtype))
    np.testing.assert_array_equal(read(x.grad), np.where(values > 0, -3, 0))


def test_a_hermitian_matrix_gets_torchs_hermitian_gradient():
    matrix = VALUES["m"] @ VALUES["m"].T
    matrix[0, 1] *= 1 + 1e-15
    for name in ("cholesky", "eigvalsh"):
        x = torch.tensor(matrix, requires_grad=True)
        (getattr(torch.linalg, name)(x) ** 3).sum().backward()
        found = gb.grad(lambda x, name=name: (getattr(np.linalg, name)(x) ** 3).sum())(matrix)
        np.testing.assert_allclose(found, x.grad.numpy(), rtol=1e-9)


def test_repeated_values_do_no_harm_if_their_vectors_go_unused():
    def leading(x):
        return np.linalg.eigh(x.T @ x)[1][:, -1] ** 2, np.linalg.svd(x, False).U[:, 0] ** 2

    gb.check_grads(leading, (np.eye(4, 3) * [2.0, 0, 0],))


def test_det_has_second_derivatives_at_a_singular_matrix():
    gb.check_grads(np.linalg.det, (VALUES["singular"],), order=2)


def test_rules_hold_to_third_order():
    def function(m, row):
        solved = np.linalg.solve(m, xp.gelu(row)[[0, 0, 2]])
        return (
            xp.logsumexp(np.cumprod(solved)) + abs(np.fft.rfft(row)).sum() + xp.gammaln(row * row)
        )

    gb.check_grads(function, (VALUES["m"], VALUES["row"]), order=3)


def test_numpy_alone_has_erf_gelu_and_sigmoid():
    printed = run_python("""
        import sys
        sys.modules["scipy"] = None
        import numpy as np, gradbridge as gb
        x = np.array([-1.5, 0.25, 2.0])
        gb.check_grads(lambda x: gb.xp.gelu(x) + gb.xp.erf(x) + gb.xp.sigmoid(x), (x,), order=2)
        print(gb.xp.gelu(x.astype("float32")).dtype, round(gb.xp.gelu(x)[0], 6))
        try:
            gb.grad(gb.xp.gammaln)(2.0)
        except gb.BridgeError as error:
            print("Install scipy" in str(error))
    """)
    assert printed.split() == ["float32", "-0.100211", "True"]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-8)])
def test_slopes_in_the_far_tails_are_their_asymptotes(dtype, tolerance):
    x = np.array([1e3, 1e4, 1e9], dtype)
    wide = x.astype("float64")
    by_erfcx = gb.grad(lambda x: scipy.special.erfcx(x).sum())(x)
    np.testing.assert_allclose(by_erfcx, (1.5 / wide**4 - wide**-2) / math.sqrt(math.pi), tolerance)
    by_log_ndtr = gb.grad(lambda x: scipy.special.log_ndtr(x).sum())
    np.testing.assert_allclose(by_log_ndtr(-x), wide + 1 / wide, tolerance)
    assert not by_log_ndtr(x).any()
    seams = np.array([-17.0, -1.0, 0.0, 11.9, 12.0, 12.1])
    gb.check_grads(scipy.special.log_ndtr, (seams,), order=2)
    gb.check_grads(scipy.special.erfcx, (seams[3:],), order=2)

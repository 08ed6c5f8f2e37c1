"""What cannot be differentiated raises, and says what to do. No gradient is dropped."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from libraries import LIBRARIES, STRICT, run_python
from op_inputs import VALUES, tracked
from scipy import special

import gradbridge as gb

xp = gb.xp


def names():
    x, plain = tracked("numpy", VALUES["pos"], "float64"), np.ones((2, 3))
    modules = {"np": np, "xp": xp, "math": math, "scipy": scipy, "special": special}
    return {**modules, "x": x, "plain": plain, "s": x[0, 0], "m": x.T @ x + np.eye(3)}


@pytest.mark.parametrize(
    "statement",
    [
        "plain += x",
        "plain[0] = x[0]",
        "plain[0, 0] = s",
        "plain.dot(x.T)",
        "np.copyto(plain, x)",
        "np.add.at(plain, 0, x[0])",
        "np.exp(x, out=plain)",
        "np.exp(x, plain)",
        "np.add(x, 1, where=plain > 0, out=None)",
        "np.sum(x, 0, None, plain[0])",
        "np.nansum(x, where=plain > 0)",
        "x.sum(out=plain)",
        "np.add.reduce(x, where=plain > 0)",
        "np.multiply.reduceat(x, [0])",
        "np.subtract.reduce(x)",
        "np.reshape(x, 6, 'K')",
        "np.unique(x)",
        "xp.unique_values(x)",
        "np.pad(x, 1, 'mean')",
        "np.pad(x, 1, 'reflect', reflect_type='odd')",
        "np.quantile(x, s / 4, method='nearest')",
        "np.linalg.norm(x[0], s / s)",
        "np.linalg.pinv(x, s)",
        "np.var(x, ddof=s)",
        "np.linalg.qr(x, 'raw')",
        "xp.arange(s)",
        "xp.exp(x, out=plain)",
        "np.asarray(x)",
        "np.array([s, s])",
        "np.sum([s, s])",
        "np.full(3, s)",
        "np.vectorize(abs)(x)",
        "np.frompyfunc(abs, 1, 1)(x)",
        "np.ma.array(plain, mask=plain > 0) * x",
        "np.ma.array(plain) / x",
        "np.ma.array(plain) ** x",
        "np.ma.log(x)",
        "np.ma.exp(x)",
        "np.ma.sum(x)",
        "np.ma.dot(x, plain.T)",
        "np.ma.where(plain > 0, x, 0)",
        "np.ma.concatenate([x, x])",
        "np.ma.outer(x, x)",
        "np.ma.masked_invalid(x)",
        "math.exp(s)",
        "special.j0(x)",
        "special.digamma(x * 1j)",
        "special.logsumexp(x)",
        "special.softmax(x)",
        "scipy.linalg.solve(m, x[0])",
        "scipy.sparse.eye_array(2) @ x",
    ],
)
def test_what_would_drop_a_gradient_names_primitive(statement):
    with pytest.raises((gb.BridgeError, ValueError)) as caught:
        exec(statement, names())
    # NumPy reports a failed assignment of one element in its own words, with ours as the cause.
    error = caught.value if isinstance(caught.value, gb.BridgeError) else caught.value.__cause__
    assert isinstance(error, gb.BridgeError)
    assert "gb.primitive" in str(error)


def test_a_users_ufunc_is_not_taken_for_numpys_of_the_same_name():
    class Impostor:
        __name__ = "exp"

        def __call__(self, x):
            return x

    x = names()["x"]
    with pytest.raises(gb.BridgeError, match=r"gb\.primitive"):
        x.__array_ufunc__(Impostor(), "__call__", x)


def test_without_a_gradient_to_lose_any_function_runs_on_the_values():
    x, total = names()["x"], np.zeros((2, 3))
    np.testing.assert_array_equal(np.unique(x.detach()), np.unique(x.data))
    with gb.no_grad():
        total += x
        assert np.nansum(x, initial=1.0) == total.sum() + 1
    assert np.allclose(x, total)
    assert np.array_equal(np.flatnonzero(x), range(6))
    np.testing.assert_array_equal(total[x > 1], x.data[x.data > 1])


@pytest.mark.parametrize(
    "statement", ["x[0] = 1", "x[0] += 1", "x[x > 1] = 0", "x.sort()", "x.fill(0)"]
)
def test_assignment_to_an_immutable_tensor_points_to_the_functional_update(statement):
    with pytest.raises(gb.BridgeError, match=r"x\.at\[key\]\.set"):
        exec(statement, {"x": tracked("jax", [1.0, 2.0]) * 2})


@pytest.mark.parametrize("library", [*LIBRARIES, STRICT])
@pytest.mark.parametrize(
    "key",
    [2, (0, -4), [0, 2], (0, 0, 0), (..., 0, ...), np.array([True]), [0.5], 1.0, "a"],
    ids=str,
)
def test_a_bad_index_is_an_index_error_on_every_library(library, key):
    with pytest.raises(IndexError):
        tracked(library, VALUES["a"])[key]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("np.einsum('ij,ij', x, x.T)", "both length"),
        ("np.einsum('i', x)", "does not describe"),
        ("np.einsum('ij,j', x)", "2 terms for 1"),
        ("np.einsum('ii', x)", "subscript i"),
        ("np.einsum('ij->k', x)", "no operand has"),
        ("np.einsum('ij->ii', x)", "repeats"),
        ("np.einsum('...j->j', x)", "no ellipsis"),
        ("np.tensordot(x, x, 1)", "equal lengths"),
        ("np.squeeze(x, 0)", "length 1"),
        ("xp.stack([])", "nothing to join"),
        ("np.split(x, 2, axis=1)", "equal parts"),
        ("np.pad(x, -1)", "whole numbers"),
        ("np.linalg.cholesky(x)", "square"),
        ("np.linalg.matrix_power(x, 2)", "square"),
        ("np.linalg.norm(x, 3)", "no norm of order"),
        ("np.linalg.cross(x.T, x.T)", "length 3"),
        ("np.fft.fft(x, norm='unit')", "no norm"),
        ("xp.gelu(x, approximate='fast')", "tanh"),
        ("np.average(x, weights=[1, 2])", "do not fit"),
        ("scipy.sparse.csr_matrix(plain).todense() * x", "np.matrix"),
        ("len(s)", "no length"),
    ],
)
def test_a_mistaken_call_says_what_is_wrong(statement, message):
    with pytest.raises(gb.BridgeError, match=message):
        exec(statement, names())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.linalg.svd(x.real).Vh[2].sum(), "full_matrices=False"),
        (lambda x: np.linalg.qr(x.real.T, "complete").Q[:, 2].sum(), "reduced"),
        (lambda x: np.linalg.eigh(x @ x.conj().T).eigenvectors.real.sum(), "phases"),
        (lambda x: np.linalg.svd(x, full_matrices=False).U.imag.sum(), "phases"),
        (lambda x: np.linalg.eigh(x.real.T @ x.real * 1e-17 + np.eye(3))[1].sum(), "repeated"),
        (lambda x: np.linalg.svd(x.real * 0 + np.eye(2, 3), False).U.sum(), "repeated"),
        (lambda x: np.linalg.eig(x[:, :2]).eigenvectors.imag.sum(), "phases"),
    ],
)
def test_a_result_that_depends_on_an_arbitrary_choice_has_no_gradient(function, message):
    with pytest.raises(gb.BridgeError, match=message):
        gb.grad(function)(VALUES["a"] + 1j * VALUES["b"])


def test_scipys_array_api_mode_reaches_its_own_code():
    run_python("""
        import os
        os.environ["SCIPY_ARRAY_API"] = "1"
        import numpy as np, scipy.special, gradbridge as gb
        x = np.array([1.0, 2.0, 4.0])
        gb.check_grads(scipy.special.softmax, (x,), order=2)
    """)

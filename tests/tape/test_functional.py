"""`grad`, `value_and_grad` and `vjp`."""

import numpy as np
import pytest
import scipy.optimize
import torch
from libraries import LIBRARIES, close, dtype_of, library_of, make

import gradbridge as gb
from gradbridge import xp


def test_scipy_minimizes_an_unchanged_numpy_function():
    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    start = np.array([1.3, 0.7, 0.8, 1.9])
    close(gb.grad(rosenbrock)(start), scipy.optimize.rosen_der(start), 1e-12)
    for method in ("BFGS", "L-BFGS-B", "SLSQP"):
        found = scipy.optimize.minimize(
            gb.value_and_grad(rosenbrock), start, jac=True, method=method
        )
        close(found.x, np.ones(4), 1e-2)
    v = np.arange(4.0)
    product = gb.grad(lambda x: gb.grad(rosenbrock)(x) @ v)(start)
    close(product, scipy.optimize.rosen_hess_prod(start, v), 1e-12)


@pytest.mark.parametrize("library", LIBRARIES)
def test_trees_in_and_out(library):
    def loss(params, scale, *, power):
        return (params["w"][0] ** power).sum() * scale * params["count"]

    params = {"w": [make(library, [1, 2])], "unused": make(library, [1]), "count": 2}
    value, (grads, by_scale) = gb.value_and_grad(loss, (0, -1))(params, make(library, 3), power=2)
    assert not isinstance(value, gb.Tensor) and value == 30
    assert (library_of(by_scale), dtype_of(by_scale), grads["count"]) == (library, "float32", None)
    close(grads["w"][0], [12, 24], 0)
    close(grads["unused"], [0], 0)
    close(by_scale, 10, 0)


def test_orders_nest_without_confusion():
    derivative = np.sin
    for expected in (np.cos(1), -np.sin(1), -np.cos(1), np.sin(1)):
        derivative = gb.grad(derivative)
        close(derivative(1.0), expected, 1e-12)
    assert gb.grad(lambda x: x * gb.grad(lambda y: x + y)(x))(2.0) == 1
    assert gb.grad(lambda x: x * gb.grad(lambda y: x * y)(2.0))(3.0) == 6
    assert gb.grad(gb.grad(lambda x: 3 * x))(1.0) == 0
    assert gb.grad(lambda x, y: x * y, (0, 1))(*[np.array(2.0)] * 2) == (2, 2)


def test_a_closed_over_leaf_keeps_its_gradient():
    w = gb.tensor(3.0, requires_grad=True)
    square = w * w
    value, slope = gb.value_and_grad(lambda x: square * x * x)(2.0)
    assert w.grad is None
    with gb.no_grad():
        assert type(gb.grad(lambda x: square * x * (w * w))(2.0)) is np.ndarray
    (value + slope).backward()
    assert w.grad == 2 * 3 * 4 + 2 * 3 * 4


def test_vjp():
    x = np.array([0.0, 4.0])
    out, pullback = gb.vjp(lambda x: {"double": 2 * x, "root": xp.sqrt(x), "mask": x > 1}, x)
    assert out["mask"].tolist() == [False, True]
    out["root"][:] = x[:] = 7  # neither is what backward reads
    close(pullback({"double": np.ones(2), "root": None, "mask": None})[0], [2, 2], 0)
    assert pullback({"double": None, "root": np.ones(2), "mask": None})[0][1] == 0.25
    with pytest.raises(ValueError, match="same tree"):
        pullback(np.ones(2))
    transposed = gb.grad(lambda v: gb.vjp(np.exp, np.ones(2))[1](v)[0].sum())(np.zeros(2))
    close(transposed, [np.e, np.e], 1e-12)


def test_a_constant_function_has_zero_gradient():
    value, grad = gb.value_and_grad(lambda x: 2.0)(np.ones(2))
    assert (value, grad.tolist()) == (2, [0, 0])


def test_the_gradient_is_the_callers_to_edit():
    grad = gb.grad(np.sum)(np.zeros(3))
    grad[0] = 5
    assert grad.tolist() == [5, 1, 1]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: gb.grad(np.sin)(1), "such as 2.0"),
        (lambda: gb.grad(np.sin)(np.ones(2)), r"gb\.vjp"),
        (lambda: gb.grad(lambda x: x * 1j)(1.0), "real scalar"),
        (lambda: gb.grad(lambda x: (x, x))(1.0), "no single array"),
        (lambda: gb.grad(lambda x: None)(1.0), "no single array"),
        (lambda: gb.grad(np.sin, 1)(1.0), "argnums=1"),
        (lambda: gb.grad(np.multiply, (0, -2))(1.0, 1.0), "distinct"),
        (lambda: gb.grad(xp.sum)(torch.ones(1, requires_grad=True)), "recording"),
    ],
)
def test_errors_name_the_remedy(attempt, message):
    with pytest.raises(gb.BridgeError, match=message):
        attempt()


@pytest.mark.parametrize("inner", [gb.grad, gb.jacobian])
def test_an_inner_derivative_at_a_raw_point_leaves_the_outer_one_raw(inner):
    def force(k):
        return inner(lambda q: k**2 * q**3)(2.0)

    value, slope = gb.value_and_grad(force)(3.0)
    assert not isinstance(value, gb.Tensor) and not isinstance(slope, gb.Tensor)
    assert (value, slope) == (108, 72)

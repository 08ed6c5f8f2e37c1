"""`wrap(..., scale_gradients=True)`: a float16 stage that needs no loss scaler."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import STRATEGIES, leaf
from torch.utils.checkpoint import checkpoint
from wrap_routes import (
    CURVATURE,
    SLOPE,
    X,
    array,
    each_kind_of_route,
    each_route,
    grad,
    namespace,
    raises,
    smooth,
    values,
    wrapped,
)

import gradbridge as gb

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
HALF = 4e-3  # a few roundings of float16


def stage(guest, fn=smooth, scale_gradients=True):
    return wrapped(guest, fn, dtype="float16", scale_gradients=scale_gradients)


def gradient(host, f, size):
    return values(grad(host, lambda x: namespace(host).sum(f(x)) * size)(array(host, X)))


@each_route
@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_tiny_and_huge_gradients_come_through(host, guest, size):
    np.testing.assert_allclose(gradient(host, stage(guest), size), SLOPE * size, rtol=HALF)


@each_kind_of_route
def test_without_scaling_they_are_lost(host, guest):
    assert not gradient(host, stage(guest, scale_gradients=False), 1e-12).any()


@pytest.mark.parametrize("guest", ["torch", "jax.jit", "numpy"])
def test_under_torch_compile(guest):
    found = gradient("torch.compile", stage(guest), 1e-12)
    np.testing.assert_allclose(found, SLOPE * 1e-12, rtol=HALF)


@dataclasses.dataclass
class Pair:
    x: object
    y: object


@each_kind_of_route
def test_trees_integers_and_unused_outputs(host, guest):
    def fn(xp, tree, *, index):
        x, y = tree["x"], tree["y"]
        return {"used": (x * y)[index], "unused": xp.sqrt(x * 0), "order": xp.argsort(x)}

    f, index = stage(guest, fn), array(host, [0, 2], "int32")
    tree = {"x": array(host, X), "y": array(host, 2 * X)}
    found = grad(host, lambda tree: namespace(host).sum(f(tree, index=index)["used"]) * 1e-12)(tree)
    np.testing.assert_allclose(values(found["y"]), X * [1e-12, 0, 1e-12], rtol=HALF)
    if guest != "jax.jit" and guest != "jax":  # JAX's own pullback gives an unused output zeros
        np.testing.assert_allclose(values(found["x"]), X * [2e-12, 0, 2e-12], rtol=HALF)


@pytest.mark.parametrize("guest", ["torch", "jax", "numpy"])
def test_an_object_goes_in_and_comes_back(guest):
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    result = stage(guest, lambda xp, p: Pair(p.x * p.y, "text"))(Pair(x, x))
    (result.x.sum() * 1e-12).backward()
    assert result.y == "text"
    np.testing.assert_allclose(x.grad, 2e-12 * X, rtol=HALF)


@each_kind_of_route
def test_an_overflow_inside_stays_visible(host, guest):
    f = stage(guest, lambda xp, x: x * 1e-4 * 1e4 * 1e4)
    assert np.isinf(gradient(host, f, 1e-6)).all()


@each_kind_of_route
@pytest.mark.parametrize("size", [0, np.inf])
def test_a_gradient_that_has_no_scale_passes_as_it_is(host, guest, size):
    f = stage(guest, lambda xp, x: x * 2)
    np.testing.assert_array_equal(gradient(host, f, size), np.full(3, size))


@each_kind_of_route
def test_a_second_derivative_is_refused(host, guest):
    xp, f = namespace(host), stage(guest)
    first = grad(host, lambda x: xp.sum(f(x)))
    with raises("only a first derivative"):
        found = grad(host, lambda x: xp.sum(first(x)))(array(host, X))
        np.testing.assert_allclose(values(found), CURVATURE, rtol=HALF)


@pytest.mark.parametrize("guest", ["torch", "jax", "numpy"])
def test_each_example_of_a_batch_has_its_own_factor(guest):
    sizes, f = np.array([1e-12, 1, 1e9], np.float32), stage(guest)
    expected = SLOPE * sizes[:, None]
    by_jax = jax.vmap(jax.grad(lambda x, size: f(x).sum() * size), (None, 0))
    by_torch = torch.vmap(torch.func.grad(lambda x, size: f(x).sum() * size), (None, 0))
    np.testing.assert_allclose(by_jax(array("jax", X), sizes), expected, rtol=HALF)
    np.testing.assert_allclose(by_torch(array("torch", X), torch.tensor(sizes)), expected, HALF)


def test_an_empty_batch():
    slopes = torch.vmap(torch.func.grad(lambda x: stage("numpy")(x).sum()))
    assert slopes(torch.ones(0, 2)).shape == (0, 2)


def test_functionalize_raises():
    for f in stage("torch"), wrapped("numpy", smooth):
        with raises("functionalize cannot take"):
            torch.func.functionalize(f)(torch.ones(1))


@pytest.mark.parametrize("host", ["torch", "numpy"])
@pytest.mark.parametrize("guest", ["torch", "numpy"])
def test_an_eager_parameter_that_is_closed_over_is_refused(host, guest):
    weight = array(guest, [1, 2, 3], "float16")
    weight = weight.requires_grad_() if guest == "torch" else gb.tensor(weight, requires_grad=True)
    with pytest.raises(gb.BridgeError, match=r"closes over.*argument"):
        gradient(host, stage(guest, lambda xp, x: x * weight), 1e-12)
    assert weight.grad is None


@pytest.mark.parametrize("host", ["jax", "jax.jit"])
def test_what_jax_closes_over_gets_its_true_gradient(host):
    def loss(w):
        f = stage("jax", lambda xp, x: x * w.astype("float16"))
        return f(array(host, X)).sum() * 1e-12

    np.testing.assert_allclose(grad(host, loss)(jnp.ones(3)), X * 1e-12, rtol=HALF)


def test_a_graph_that_is_kept_scales_each_backward_anew():
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    y = stage("numpy")(x).sum()
    for size in (1e9, 1e-12):
        (found,) = torch.autograd.grad(y * size, x, retain_graph=True)
        np.testing.assert_allclose(found, SLOPE * size, rtol=HALF)


def test_the_option_survives_a_decorator_and_a_pickle():
    f = gb.wrap("torch", dtype="float16", scale_gradients=True)(torch.sin)
    found = gradient("jax", pickle.loads(pickle.dumps(f)), 1e-12)
    np.testing.assert_allclose(found, np.cos(X) * 1e-12, rtol=HALF)


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_a_value_that_leaves_by_the_side_is_refused(library):
    leaked = []
    f = stage(library, lambda xp, x: leaked.append(x * 2) or x * x)
    with pytest.raises(gb.BridgeError, match="by a list, an attribute or a hook"):
        grad(library, lambda x: f(x).sum() + leaked[0].sum())(array(library, X))


@pytest.mark.parametrize("host", ["torch", "numpy"])
def test_a_reentrant_checkpoint_cannot_hide_a_parameter(host):
    weight = torch.ones(3, dtype=torch.float16, requires_grad=True)
    f = stage("torch", lambda xp, x: checkpoint(lambda x: x * weight, x, use_reentrant=True))
    x = leaf(host, X)
    with pytest.raises(RuntimeError, match="use_reentrant"):
        f(x).sum().backward()
    assert weight.grad is None


@pytest.mark.parametrize("guest", ["torch", "jax", "numpy"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_inside_a_checkpoint_and_another_stage(guest, strategy):
    inner = stage(guest)
    outer = gb.wrap(lambda x: inner(x) * 2, "torch", scale_gradients=True)
    x = leaf("torch", X)
    with gb.checkpointing(strategy):
        y = checkpoint(outer, x, use_reentrant=False) + outer(x)
    (y.sum() * 1e-12).backward()
    np.testing.assert_allclose(x.grad, SLOPE * 4e-12, rtol=HALF)

"""Sharded JAX arrays: results and gradients come back where their arguments were."""

import contextlib
import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType
from libraries import close

import gradbridge as gb

X = np.arange(8, dtype="float32").reshape(4, 2) / 8


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def rows(request):
    mesh = jax.make_mesh((2,), ("rows",), (request.param,))
    # JAX itself differentiates along an explicit axis only while its mesh is set.
    with jax.set_mesh(mesh) if request.param is AxisType.Explicit else contextlib.nullcontext():
        yield jax.NamedSharding(mesh, jax.P("rows"))


def lies(array, sharding):
    return array.sharding.is_equivalent_to(sharding, array.ndim)


def test_convert_takes_a_sharding(rows):
    columns = rows.update(spec=jax.P(None, "rows"))
    for source in X.copy(), torch.tensor(X), jnp.asarray(X), jax.device_put(X, columns):
        (moved,) = gb.convert([source], "jax", device=rows)
        if type(source) in (np.ndarray, torch.Tensor):
            source *= 0
        assert lies(moved, rows)
        close(moved, X)
    backend = copy.deepcopy(gb.Backend("jax", device=rows, dtype="bfloat16"))
    assert lies(gb.convert(X, backend), rows)
    with pytest.raises(gb.BridgeError, match=r"At \[1\]: An array of shape \(3,\) cannot"):
        gb.convert([X, X[:3, 0]], backend)
    with pytest.raises(gb.BridgeError, match="torch has no device"):
        gb.convert(X, "torch", device=rows)


def test_a_gradient_returns_over_a_bridge_to_its_shards(rows):
    bridge, x = gb.AutodiffBridge("jax", "torch"), jax.device_put(X, rows)
    leaf = gb.tensor(x, requires_grad=True)
    squares = bridge.into_target(leaf) ** 2
    squares.sum().backward()
    assert lies(leaf.grad, rows) and lies(bridge.from_target(squares, like=x).data, rows)
    close(leaf.grad, 2 * X)


@pytest.mark.parametrize("guest", ["torch", "numpy", "jax"])
def test_results_and_gradients_come_back_to_the_shards(rows, guest):
    f, x = gb.wrap(lambda w, x: (w * x * x, (w * x).sum()), guest), jax.device_put(X, rows)
    w = jnp.full(2, 3.0)
    squares, total = f(w, x)
    assert lies(squares, rows) and lies(total, rows.update(spec=jax.P()))
    close(x + squares + total, X + 3 * X**2 + 3 * X.sum())
    for grad in jax.grad, gb.grad:
        slopes = grad(lambda w, x: (x + f(w, x)[0]).sum(), (0, 1))(w, x)
        assert lies(slopes[1], rows)
        close(slopes[0], (X**2).sum(0))
        close(slopes[1], 1 + 6 * X)


@pytest.mark.parametrize("compiled", [lambda fn: fn, jax.jit])
def test_a_guests_arguments_meet_its_sharded_weights(rows, compiled):
    weights, x = jax.device_put(X, rows), torch.ones(2, requires_grad=True)
    gb.wrap(compiled(lambda x: weights @ x), "jax")(x).sum().backward()
    close(x.grad, X.sum(0))

"""What occurs twice in a tree stays one thing, and a bridge's copy shares a model's state."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from libraries import close

import gradbridge as gb

V = np.array([1.0, 2.0], "float32")
HALF = gb.AutodiffBridge(gb.Backend("jax", dtype="float32"), gb.Backend("jax", dtype="bfloat16"))


@dataclasses.dataclass
class Layer:
    w: object

    def __getitem__(self, _):
        return self.w


each_node = pytest.mark.parametrize("make", [lambda w: {0: w}, lambda w: [w], Layer])


def twice(node):
    return {"first": node, "rest": [[], (node,)]}


def is_tied(tree):
    return tree["first"] is tree["rest"][1][0]


def product(tree):
    return (tree["first"][0] * tree["rest"][1][0][0] ** 2).sum()


@each_node
def test_convert_and_bridges(make):
    assert is_tied(gb.convert(twice(make(V)), "jax"))
    bridge, x = gb.AutodiffBridge("torch", "numpy"), torch.tensor(V, requires_grad=True)
    there = bridge.into_target(twice(make(x)))
    back = bridge.from_target(there, like=twice(make(x)))
    product(back).backward()
    assert is_tied(there) and is_tied(back) and x.grad.tolist() == [3, 12]


@each_node
@pytest.mark.parametrize("guest", ["numpy", "jax"])
def test_wrap(make, guest):
    def f(tree):
        assert is_tied(tree)
        return twice(make(tree["first"][0] * 1))

    out = gb.wrap(f, guest)(twice(make(x := torch.tensor(V, requires_grad=True))))
    product(out).backward()
    assert is_tied(out) and x.grad.tolist() == [3, 12]


@each_node
def test_grad_and_its_kin(make):
    tree = twice(make(V))
    grads = gb.grad(product)(tree)
    assert is_tied(grads) and grads["first"][0].tolist() == [3, 12]
    assert gb.jvp(product, [tree], [twice(make(np.ones_like(V)))])[1] == 15
    with pytest.raises(gb.BridgeError, match="two different tangents"):
        gb.jvp(product, [tree], [twice(make(V)) | {"first": make(-V)}])
    out, pull = gb.vjp(lambda x: twice(make(x**2)), V)
    assert is_tied(out)
    close(pull(twice(make(V)) | {"first": make(2 * V)})[0], 6 * V**2)
    gb.check_grads(lambda tree: twice(make(product(tree))), [twice(make(np.ones(2)))], order=2)


@pytest.mark.parametrize("node", [V, {0: 1.0}])
def test_each_argument_of_grad_is_a_variable_of_its_own(node):
    first, second = gb.grad(lambda a, b: a[0] * b[0] ** 2, (0, 1))(node, node)
    assert (first[0], second[0]) == (1, 2)


def test_a_repeated_tuple_or_array_has_a_gradient_for_each_place():
    pair = (2.0, V)
    grads = gb.grad(lambda x: x[0][0] * x[1][0] ** 2 + x[0][1].sum())([pair, pair])
    assert (grads[0][0], grads[1][0], grads[0][1][0], grads[1][1][0]) == (4, 8, 1, 0)


class Square(nnx.Module):
    def __init__(self):
        self.first = self.second = nnx.Param(jnp.array(3.0))

    def __call__(self):
        return self.first.get_value() * self.second.get_value()


def test_a_shared_nnx_parameter():
    for model in gb.convert(Square(), "jax", dtype="bfloat16"), HALF.into_target(Square()):
        assert model.first is model.second and nnx.grad(Square.__call__)(model).first[...] == 6
    assert gb.grad(Square.__call__)(Square()).second.get_value() == 6


def test_statistics_and_key_streams_advance_through_a_precision_bridge():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.BatchNorm(1, momentum=0.99, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    x, model, plain = jnp.arange(16.0).reshape(16, 1), make(), make()
    step = nnx.value_and_grad(lambda model: (HALF.into_target(model)(x) * x).sum())
    in_plain = nnx.jit(lambda model: (model(x) * x).sum())
    for run in [nnx.jit(step)] * 2:
        close(run(model)[0], in_plain(plain))
    close(model.layers[0].mean[...], plain.layers[0].mean[...])


def test_other_state_is_cast_and_refuses_an_update():
    class Running(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.zeros(1))

    model = Running()
    for bridge in HALF, gb.AutodiffBridge("jax", "numpy"):
        copy = bridge.into_target(model)
        assert copy.total.get_value().dtype == (bridge.target.dtype or "float32")
        with pytest.raises(gb.BridgeError, match="original would never see"):
            copy.total[...] = 1
    model.total[...] = jnp.ones(1)

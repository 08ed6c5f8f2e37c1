"""`gb.trace` finds what float16 loses inside JAX code under autocast, with the user's line."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradbridge as gb

HALF = gb.amp.autocast("float16")
X, W = jnp.full((2, 4), 200.0), jnp.full((4, 3), 100.0)
PLACES = {
    "inside grad": lambda f: jax.grad(HALF(f)),
    "around grad": lambda f: HALF(jax.grad(f)),
    "inside jit": lambda f: jax.jit(jax.grad(HALF(f))),
    "around jit": lambda f: HALF(jax.jit(jax.grad(f))),
}


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}"


def faults(function, *args):
    with gb.trace() as report:
        function(*args)
    return [(x.kind, x.direction, x.op, x.line, x.elements) for x in report.faults]


def loss(w, scale):
    hidden = X @ w
    return hidden.sum() * scale


@pytest.mark.parametrize("place", PLACES)
def test_each_pass_names_the_line(place):
    step, line = PLACES[place](loss), line_of(loss, "X @ w")
    step(W, 1.0)  # a program that was compiled before the trace must not be used in it
    assert faults(step, W / 100, 1.0) == []
    assert faults(step, W, 1.0) == [("overflow", "forward", "matmul", line, 6)]
    ((*found, op, where, count),) = faults(step, W / 100, 1e-9)
    assert (*found, where, count) == ("flush", "backward", line, 6) and op in ("matmul", "cast")
    ((*found, _, where, count),) = faults(step, W / 100, 1e3)
    assert (*found, where, count) == ("overflow", "backward", line, 12)


def test_a_traced_step_gives_the_same_numbers():
    w = jnp.asarray(np.random.default_rng(0).normal(size=(4, 3)), "float32")
    step = jax.value_and_grad(HALF(lambda w: jnp.sin(X @ w).sum()))
    with gb.trace():
        traced = step(w)
    assert all(map(np.array_equal, traced, step(w)))


def test_inside_a_scan_a_batch_and_a_custom_rule():
    @jax.custom_jvp
    def layer(x, w):
        return x @ w

    layer.defjvp(lambda primals, tangents: (layer(*primals), primals[0] @ tangents[1]))

    def model(stack):
        return jax.lax.scan(lambda _, w: (0, jax.vmap(layer, (0, None))(X, w)), 0, stack)[1].sum()

    stack = jnp.stack([W / 100, W])
    for function, line in (
        (HALF(model), line_of(layer.fun, "x @ w")),
        (jax.grad(HALF(model)), line_of(model, "scan")),  # JAX credits a rule's ops to its call
    ):
        assert faults(function, stack) == [("overflow", "forward", "matmul", line, 6)]


def test_a_flax_layer_is_named_with_the_users_line():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3, name="head")(x)

    params = {"params": {"head": {"kernel": W, "bias": jnp.zeros(3)}}}
    with gb.trace() as report, HALF:
        jax.jit(Model().apply)(params, X)
    (fault,) = report.faults
    assert (fault.layer, fault.line) == ("Model/head", line_of(Model, "nn.Dense"))
    assert report.overflowed == 6


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_users_own_float16_values(transform):
    def own(x):
        half = (x * 2).astype("float16")
        norm = half / jnp.sqrt((half**2).mean())  # no loss, since the square is never rounded
        cast = (x * 1000).astype("float16")
        product = half * (half + 1)
        return norm, cast, product, jnp.exp(half / 20)

    lines = {line: op for _, _, op, line, _ in faults(HALF(transform(own)), X)}
    places = {"cast =": "cast", "product =": "mul", "return": "exp"}
    assert lines == {line_of(own, text): op for text, op in places.items()}

"""Native JAX code under "balanced": what backward keeps, and that the gradients are unchanged."""

import functools
import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbridge as gb

BALANCED, HALF = gb.checkpointing("balanced"), gb.amp.autocast("bfloat16")
ROWS = 64
rng = np.random.default_rng(0)
W, X = (jnp.asarray(rng.normal(size=shape) / 3, "float32") for shape in ((8, 8), (ROWS, 8)))


def stored_dtypes(function, w=W):
    """The dtypes of the activations that backward holds, apart from the batch itself."""

    def residuals(w, x):
        pullback = jax.vjp(lambda w: function(w, x), w)[1]
        return list({id(y): y for y in jax.tree.leaves(pullback) if y is not x}.values())

    found = jax.eval_shape(residuals, w, X)
    return [x.dtype.name for x in found for _ in range(round(x.size / X.size + 0.1))]


def assert_close(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5 * (1 + np.abs(b).max()))


def gated(h):
    left, right = jnp.split(h, 2, axis=-1)
    return jnp.tile(jax.nn.silu(left) * right, 2)


CHEAP = {
    "gelu": jax.nn.gelu,
    "relu": lambda h: jax.nn.relu(h) ** 2,
    "softmax": lambda h: jax.nn.softmax(h) * h,
    "layer norm": lambda h: nn.LayerNorm(use_scale=False, use_bias=False).apply({}, h),
    "mask": lambda h: jnp.where(h > 0, jnp.sin(h), 0.1 * h),
    "jitted": jax.jit(lambda h: jnp.tanh(h) * h),
    "gate": gated,
}


@pytest.mark.parametrize("name", CHEAP)
def test_only_the_products_are_kept(name):
    def loss(w, x):
        return jnp.sin(CHEAP[name](x @ w) @ w).sum()

    assert len(stored_dtypes(loss)) > 2
    assert stored_dtypes(BALANCED(loss)) == ["float32"] * 2
    assert (
        stored_dtypes(HALF(BALANCED(loss)))
        == stored_dtypes(BALANCED(HALF(loss)))
        == ["bfloat16"] * 2
    )
    assert_close(*(jax.jit(jax.grad(each))(W, X) for each in (BALANCED(loss), loss)))


def layer(h, w):
    return jax.nn.gelu(h @ w) @ w, None


@pytest.mark.parametrize(
    "body",
    [
        jax.jit(lambda w, x: layer(x, w)[0]),
        lambda w, x: jax.lax.scan(layer, x, w[None])[0],
        lambda w, x: jax.vmap(layer, (0, None))(x, w)[0],
        lambda w, x: jax.lax.cond(w[0, 0] < 9, lambda: layer(x, w)[0], lambda: x),
    ],
    ids=["jit", "scan", "vmap", "cond"],
)
def test_it_reaches_into_transformations(body):
    def loss(w, x):
        return body(w, x).sum()

    assert len(stored_dtypes(BALANCED(loss))) <= 2 < len(stored_dtypes(loss))
    assert_close(*(jax.jit(jax.grad(each))(W, X) for each in (BALANCED(loss), loss)))


def test_autocast_may_be_around_the_jit_that_holds_the_block():
    loss = jax.jit(BALANCED(lambda w, x: layer(x, w)[0].sum()))
    assert stored_dtypes(HALF(loss)) == ["bfloat16"]


def test_no_product_is_redone_and_a_residual_stream_is_cut():
    def loss(w, x, depth=12):
        for _ in range(depth):
            x = x + jnp.tanh(x) @ w
        return x.sum()

    def count(function, name, depth):
        step = jax.grad(functools.partial(function, depth=depth))
        return jax.jit(step).lower(W, X).as_text().count(f"stablehlo.{name} ")

    assert count(BALANCED(loss), "dot_general", 4) == count(loss, "dot_general", 4)
    assert count(BALANCED(loss), "add", 16) < 2.5 * count(BALANCED(loss), "add", 8)


def test_around_grad_in_a_jitted_function_backward_reads_replays():
    def loss(w, x):
        for _ in range(4):
            x = jax.nn.relu(layer(x, w)[0])
        return x.sum()

    def count_stored(step):
        """The activations that an op of forward makes and an op of backward reads."""
        eqns = jax.make_jaxpr(step)(W, X).eqns
        backward = [x for x in eqns if "transpose" in str(x.source_info.name_stack)]
        made = {id(v): v for x in eqns[: eqns.index(backward[0])] for v in x.outvars}
        read = {id(v) for x in backward for v in x.invars}
        return sum(v.aval.shape == X.shape for key, v in made.items() if key in read)

    assert count_stored(BALANCED(jax.grad(loss))) <= 8 < 20 < count_stored(jax.grad(loss))
    assert_close(*(jax.jit(each)(W, X) for each in (BALANCED(jax.grad(loss)), jax.grad(loss))))


def test_random_keys_integers_and_complex_values():
    def loss(w, key):
        h = jnp.where(jax.random.bernoulli(jax.random.split(key)[0], 0.5, X.shape), X @ w, 0)
        h = h[jnp.argsort(jnp.sin(h[:, 0]))]
        spectrum = jnp.fft.fft(jnp.tanh(h) + 1j * h)
        return jax.jit(lambda z: jnp.abs((z * z) @ w))(spectrum).sum()

    key = jax.random.key(0)
    assert_close(*(jax.jit(jax.grad(each))(W, key) for each in (BALANCED(loss), loss)))


OPS = [
    lambda a, b, w: a @ w,
    lambda a, b, w: a + b,
    lambda a, b, w: a * jnp.tanh(b),
    lambda a, b, w: jax.nn.relu(a) - b.mean(-1, keepdims=True),
    lambda a, b, w: jax.nn.softmax(a) * w[0],
    lambda a, b, w: jax.lax.stop_gradient(a) * jnp.cos(b),
    lambda a, b, w: jnp.concatenate([a[:, 3:], b[:, :3]], -1),
    lambda a, b, w: jnp.cumsum(a, -1) / 8,
]


@settings(max_examples=40 if os.environ.get("GRADBRIDGE_ALL_CASES") else 3)
@given(st.lists(st.tuples(*[st.integers(0, len(OPS) - 1)] * 3), min_size=3, max_size=10))
def test_any_program_keeps_its_first_and_second_derivatives(program):
    def loss(w):
        values = [X @ w]
        for op, a, b in program:
            values.append(OPS[op](values[~(a % 2 % len(values))], values[b % len(values)], w))
        return jnp.sin(sum(values[-2:]) @ w).mean()

    def derivatives(slope):
        return jax.jvp(slope, [W], [W.T])

    routes = jax.grad(loss), jax.grad(BALANCED(loss)), BALANCED(jax.grad(loss))
    plain, *balanced = jax.jit(lambda: list(map(derivatives, routes)))()
    assert_close(balanced, [plain] * 2)

"""Forward mode through a custom backward is right, or raises."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from libraries import close
from wrap_routes import raises

import gradbridge as gb


def in_numpy(backward):
    return gb.primitive(
        np.square, lambda grad, out, x: backward(np, gb.Tensor.detach, 2 * x * grad)
    )


def in_jax(backward):
    square = jax.custom_vjp(lambda x: x * x)
    rule = lambda x, grad: (backward(jnp, jax.lax.stop_gradient, 2 * x * grad),)  # noqa: E731
    square.defvjp(lambda x: (x * x, x), rule)
    return square


def in_mlx(backward):
    square = mx.custom_function(lambda x: x * x)
    square.vjp(lambda x, grad, out: backward(mx, mx.stop_gradient, 2 * x * grad))
    return square


def in_tensorflow(backward):
    import tensorflow as tf

    xp = tf.experimental.numpy
    return tf.custom_gradient(
        lambda x: (x * x, lambda g: backward(xp, tf.stop_gradient, 2 * x * g))
    )


each_guest = pytest.mark.parametrize(
    ("guest", "make"),
    [
        ("numpy", in_numpy),
        ("jax", in_jax),
        ("jax", lambda backward: jax.jit(in_jax(backward))),
        ("mlx", in_mlx),
        pytest.param("tensorflow", in_tensorflow, marks=pytest.mark.tensorflow),
    ],
    ids=["numpy", "jax", "jax.jit", "mlx", "tensorflow"],
)


def tangent(f, size=1.0):
    x = torch.tensor([2.0, -3.0])
    return torch.func.jvp(f, (x,), (torch.full((2,), size),))[1]


@each_guest
def test_a_linear_backward(guest, make):
    close(tangent(gb.wrap(make(lambda xp, stop, grad: grad * 3), guest)), [12, -18])


@each_guest
@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda xp, stop, grad: xp.clip(grad, -1, 1), "not linear"),
        (lambda xp, stop, grad: stop(grad), "cannot itself be differentiated"),
        (lambda xp, stop, grad: (grad + stop(grad) / 50) * 1e-3, "cannot itself be differentiated"),
    ],
    ids=["clips", "detaches", "detaches a small part of a small slope"],
)
def test_any_other_raises(guest, make, backward, message):
    with raises(message):
        tangent(gb.wrap(make(backward), guest))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_derivative_that_cancels_to_rounding_is_no_fault(dtype):
    f = gb.wrap(lambda x: np.sum((y := np.exp(x)) / np.sum(y)), "numpy")
    for seed in range(20):
        x, direction = torch.randn(2, 5, dtype=dtype, generator=torch.Generator().manual_seed(seed))
        assert abs(torch.func.jvp(f, (x,), (direction,))[1]) < 1e-5

"""`scale_gradients=True` with TensorFlow and MLX, as hosts and as guests."""

import numpy as np
import pytest
from ecosystem_routes import (
    ALL,
    ECOSYSTEMS,
    cases,
    each_ecosystem,
    gradient,
    gradients,
    make,
    namespace,
    read,
    tf,
    wrapped,
)

import gradbridge as gb

X = np.array([0.5, -1.25])
HALF = 4e-3  # a few roundings of float16
PAIRS = [
    *((host, guest) for host in ECOSYSTEMS for guest in ALL),
    *((host, guest) for host in ("numpy", "torch", "jax.jit") for guest in ECOSYSTEMS),
    *(("tensorflow.function", guest) for guest in ("numpy", "torch", "jax", "mlx")),
]
each_host = pytest.mark.parametrize("host", cases(*ECOSYSTEMS, "tensorflow.function"))


def stage(guest, fn=lambda xp, x: xp.sin(x) * x, scale_gradients=True):
    return wrapped(guest, fn, dtype="float16", scale_gradients=scale_gradients)


def weighted(host, fn, size):
    return read(gradient(host, lambda x: fn(x) * size, X))


@pytest.mark.parametrize(("host", "guest"), cases(*PAIRS))
def test_tiny_and_huge_gradients_come_through(host, guest):
    for size in (1e-12, 1e9):
        expected = (np.cos(X) * X + np.sin(X)) * size
        np.testing.assert_allclose(weighted(host, stage(guest), size), expected, rtol=HALF)


@each_host
def test_without_scaling_they_are_lost(host):
    assert not weighted(host, stage("torch", scale_gradients=False), 1e-12).any()


@each_host
def test_an_overflow_inside_stays_visible(host):
    steep = stage("torch", lambda xp, x: x * 1e-4 * 1e4 * 1e4)
    assert np.isinf(weighted(host, steep, 1e-6)).all()


@each_host
def test_other_outputs_do_not_disturb_the_scale(host):
    several = stage("torch", lambda xp, x: (x * x, xp.sqrt(x * 0), x.argmax()))
    np.testing.assert_allclose(weighted(host, lambda x: several(x)[0], 1e-12), 2e-12 * X, HALF)


@each_host
def test_a_second_derivative_is_refused(host):
    fn, total = stage("torch"), namespace(host).sum
    with pytest.raises(Exception, match="only a first derivative"):
        gradient(host, lambda x: gradients(host, lambda x: total(fn(x)), [x])[0], X)


@each_ecosystem
def test_a_parameter_that_a_native_stage_closes_over_is_refused(ecosystem):
    def loss(weight):
        return stage(ecosystem, lambda xp, x: x * weight)(make(ecosystem, X))

    with pytest.raises(gb.BridgeError, match="closes over"):
        gradient(ecosystem, loss, X, "float16")


@pytest.mark.tensorflow
def test_a_native_stage_in_a_function_is_refused():
    with pytest.raises(Exception, match="scale the loss"):
        tf.function(stage("tensorflow"))(make("tensorflow", X))

"""State that changes between a call and its later runs gives the right result, or an error."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import close
from wrap_routes import raises, wrapped

import gradbridge as gb

J = np.array([1.0, 2.0], "float32")
FACTOR = 1.0
each_guest = pytest.mark.parametrize("guest", ["torch", "numpy"])
each_mode = pytest.mark.parametrize("mode", [lambda fn: fn, jax.jit], ids=["eager", "jit"])


def by_the_global(x):
    return x * FACTOR


@each_guest
@each_mode
@pytest.mark.parametrize("way", ["cell", "helper", "partial", "global"])
def test_each_call_keeps_the_variables_that_it_saw(guest, mode, way):
    def loss(x):
        global FACTOR

        def scaled(v):
            return v * k

        fn = {
            "cell": scaled,
            "helper": lambda v: scaled(v),
            "partial": functools.partial(lambda f, v: f(v), scaled),
            "global": lambda v: by_the_global(v),
        }[way]
        for k in (2.0, 3.0):
            FACTOR = k
            x = gb.wrap(fn, guest)(x)
        return x.sum()

    value, gradient = mode(jax.value_and_grad(loss))(jnp.asarray(J))
    assert value == 18 and gradient.tolist() == [6, 6]


def test_a_function_still_assigns_to_its_own_variables():
    runs, k = 0, 2.0

    def fn(x):
        nonlocal runs
        runs += 1
        return x * k

    f = jax.jit(gb.wrap(fn, "torch"))
    f(J).block_until_ready()
    runs, k = 0, 3.0
    assert f(J).tolist() == [2, 4] and runs == 1


@each_mode
@pytest.mark.parametrize("way", ["argument", "attribute", "item", "mode"])
def test_an_object_that_changes_between_two_calls_raises(mode, way):
    config, items, dropout = types.SimpleNamespace(), {}, torch.nn.Dropout()
    fn = {
        "argument": lambda x, given: x * given.k,
        "attribute": lambda x, _: x * config.k,
        "item": lambda x, _: x * items["k"],
        "mode": lambda x, _: dropout(x),
    }[way]

    def loss(x):
        for k in (2.0, 3.0):
            config.k = items["k"] = k
            dropout.train(k == 2)
            x = gb.wrap(fn, "torch")(x, config)
        return x.sum()

    with raises("other values|runs only later"):
        mode(jax.grad(loss))(jnp.asarray(J))


@each_guest
@pytest.mark.parametrize("shape", [(2,), (64, 64)])
def test_a_weight_that_is_edited_before_the_pullback_raises(guest, shape):
    weight = gb.convert(np.ones(shape, "float32"), guest)
    _, pullback = jax.vjp(gb.wrap(lambda x: x * weight, guest), jnp.ones(shape))
    close(pullback(jnp.ones(shape))[0], np.ones(shape))
    weight[..., -1] = 5
    with raises("other values"):
        pullback(jnp.ones(shape))


@pytest.mark.parametrize("guest", ["jax", "numpy"])
@pytest.mark.parametrize(("size", "dynamic"), [(2, False), (2, True), (3000, False)])
def test_a_change_before_a_compiled_backward_raises(guest, size, dynamic):
    factor, x = [2.0], torch.arange(float(size), requires_grad=True)
    f = wrapped(guest, lambda xp, x: x * factor[0])
    torch.compiler.reset()
    loss = torch.compile(
        lambda x: f(x).relu_().sum(), fullgraph=True, backend="aot_eager", dynamic=dynamic
    )
    for factor[0] in (2.0, 3.0):
        assert torch.autograd.grad(loss(x), x)[0][-1] == factor[0]
    value, factor[0] = loss(x), 5.0
    with raises("other values"):
        value.backward()


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.hessian])
def test_every_derivative_is_checked(transform):
    rng = np.random.default_rng(0)
    f = gb.wrap(lambda x: (x * x * rng.normal(size=2).astype("float32")).sum(), "numpy")
    derivative = jax.jit(transform(f))
    derivative(J * 0).block_until_ready()
    # JAX passes on an error in a program that has run before as a ValueError.
    with pytest.raises((ValueError, RuntimeError), match="other values"):
        derivative(J).block_until_ready()


def test_rounding_that_differs_in_a_recorded_run_is_no_impurity():
    f = gb.wrap(lambda x: (x - x.detach()).sum() + (1e-8 if x.requires_grad else -1e-8), "torch")
    close(jax.grad(f)(J), [1, 1])

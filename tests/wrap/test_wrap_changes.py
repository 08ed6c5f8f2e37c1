"""State that changes between a call and its later runs is seen as the call saw it."""

import collections
import copy
import functools
import itertools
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


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def changing(way, guest):
    """A function that multiplies a gradient by a factor, and the way to set that."""
    config, items = types.SimpleNamespace(), dict.fromkeys(range(100), 0.0)
    settings, array = type("Settings", (), {}), gb.convert(np.ones(2, "float32"), guest)
    queue = collections.deque([0.0], 1)

    def change(k):
        config.k = settings.k = items[0] = array[:] = k
        queue.append(k)

    return change, {
        "attribute": lambda x: x * config.k,
        "class": lambda x: x * settings.k,
        "item": lambda x: x * items[0],
        "array": lambda x: x * (array + 0),
        "unnamed": lambda x: x * max(queue),
        "backward only": lambda x: Reversed.apply(x, max(queue)),
        "branch": lambda x: x * (config.k if x.max() >= 1 else 1),
    }[way]


WAYS = ["attribute", "class", "item", "array", "unnamed", "branch"]


@pytest.mark.parametrize(
    ("guest", "way", "options"),
    [
        *itertools.product(["torch", "numpy"], WAYS, [{}]),
        ("torch", "backward only", {}),
        *itertools.product(["numpy"], WAYS, [{"out_shapes": (2,)}]),
    ],
    ids=str,
)
def test_each_of_two_calls_sees_the_state_at_its_own_place(guest, way, options):
    change, fn = changing(way, guest)

    def loss(x):
        for k in (2.0, 3.0):
            change(k)
            x = gb.wrap(fn, guest, **options)(x)
        return x.sum()

    assert jax.grad(loss)(jnp.asarray(J)).tolist() == [6, 6]
    assert jax.jit(jax.grad(loss))(jnp.asarray(J)).tolist() == [6, 6]


def test_a_mode_or_an_argument_that_changes_later_in_the_trace():
    config, dropout = types.SimpleNamespace(), torch.nn.Dropout()

    def loss(fn, x):
        config.k, _ = 2.0, dropout.train()
        y = gb.wrap(fn, "torch")(x, config)
        config.k, _ = 3.0, dropout.eval()
        return y.sum()

    assert jax.jit(functools.partial(loss, lambda x, given: x * given.k))(J) == 6
    dropped = jax.jit(jax.grad(functools.partial(loss, lambda x, _: dropout(x))))(np.ones(64, "f"))
    assert set(dropped.tolist()) == {0, 2}


@each_guest
def test_a_cache_that_each_call_refills_is_no_change(guest):
    xp = torch if guest == "torch" else np
    ramp = functools.lru_cache(1)(lambda n: xp.arange(n) + 1)
    f = gb.wrap(lambda x: x * ramp(len(x)), guest)
    close(jax.jit(jax.grad(lambda x: f(x).sum() + f(x[:1]).sum()))(J), [2, 2])


@pytest.mark.parametrize("start", [0, 1])
def test_a_weight_that_is_edited_before_the_pullback_is_right_or_raises(start):
    weight, x = np.ones(5000, "float32"), jnp.full(5000, start, "float32")
    tensor = torch.ones(5000)
    pullbacks = [
        jax.vjp(f, x)[1]
        for f in (gb.wrap(lambda x: x * weight, "numpy"), gb.wrap(lambda x: x * tensor, "torch"))
    ]
    weight[1234] = tensor[1234] = 5
    assert (pullbacks[0](x * 0 + 1)[0] == 1).all()
    with raises("other values"):
        pullbacks[1](x * 0 + 1)


@each_guest
def test_an_edit_before_a_second_run_is_undone_for_a_small_array_and_else_raises(guest):
    """At zero, the outputs could not show it."""
    small, large = (gb.convert(np.ones(size, "float32"), guest) for size in (100, 100_000))
    pullbacks = [
        jax.vjp(jax.checkpoint(gb.wrap(lambda x, w=w: x * w, guest)), jnp.zeros(len(w)))[1]
        for w in (small, large)
    ]
    small[50] = large[5000] = 5
    assert (pullbacks[0](jnp.ones(100))[0] == 1).all() and small[50] == 5
    with raises(r"array of shape \(100000,\) that it can reach has changed"):
        pullbacks[1](jnp.ones(100_000))


@pytest.mark.parametrize("guest", ["jax", "numpy"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_backward_has_the_values_of_its_forward(guest, dynamic):
    factor, x = [2.0], torch.arange(1.0, 3, requires_grad=True)
    f = wrapped(guest, lambda xp, x: x * factor[0])
    torch.compiler.reset()
    loss = torch.compile(
        lambda x: f(x).relu_().sum(), fullgraph=True, backend="aot_eager", dynamic=dynamic
    )
    values = [loss(x) for factor[0] in (2.0, 3.0)]
    factor[0] = 5.0
    assert [torch.autograd.grad(each, x)[0][-1] for each in values] == [2, 3]


@pytest.mark.parametrize("transform", [jax.jacrev, jax.jacfwd, jax.hessian])
def test_a_second_run_draws_what_the_first_drew(transform):
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    f = gb.wrap(lambda x: (x * x * rng.normal(size=2).astype("float32")).sum(), "numpy")
    derivative = jax.jit(transform(f))
    for _ in range(2):
        slopes = 2 * twin.normal(size=2)
        close(derivative(J), np.diag(slopes) if transform is jax.hessian else slopes * J)


@pytest.mark.parametrize("transform", [jax.jacrev, jax.jacfwd, jax.hessian])
def test_state_that_no_snapshot_holds_is_caught_by_the_outputs(transform):
    count = itertools.count(1)
    f = gb.wrap(lambda x: (x * x * next(count)).sum(), "numpy")
    derivative = jax.jit(transform(f))
    derivative(J * 0).block_until_ready()
    # JAX passes on an error in a program that has run before as a ValueError.
    with pytest.raises((ValueError, RuntimeError), match="other values"):
        derivative(J).block_until_ready()


@each_guest
def test_examples_that_took_another_branch_are_not_checked(guest):
    f = wrapped(guest, lambda xp, x: xp.exp(x))
    slope = jax.grad(lambda x: jax.lax.cond(x > 1, f, jnp.sin, x))
    close(jax.vmap(slope)(J), [np.cos(1), np.exp(2)])


def test_rounding_that_differs_in_a_recorded_run_is_no_impurity():
    f = gb.wrap(lambda x: (x - x.detach()).sum() + (1e-8 if x.requires_grad else -1e-8), "torch")
    close(jax.grad(jax.checkpoint(f))(J), [1, 1])


def test_a_function_that_makes_a_deep_copy():
    weights = torch.tensor([3.0, 4.0])
    f = gb.wrap(lambda x: x * copy.deepcopy(weights), "torch")
    close(jax.jit(f)(J), [3, 8])
    close(jax.jit(lambda x: (f(x), weights.add_(1))[0])(J), [3, 8])

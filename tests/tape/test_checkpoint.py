"""`gb.checkpoint`, against the same program in torch."""

import itertools
import queue
import random

import numpy as np
import pytest
import torch
from libraries import LIBRARIES, STRATEGIES, close, make, numpy_memory

import gradbridge as gb

U, C = np.linspace(0.1, 1, 6), np.linspace(1, 2, 6)


def simulate(xp, checkpoint, u, c):
    """Its steps close over `c`, and over something computed from that."""
    squared = c * c

    @checkpoint
    def step(state, *, dt):
        u, v = state["u"], state["v"]
        return {"u": u + dt * v * c, "v": v - dt * xp.sin(u) * squared, "name": "wave"}

    @checkpoint
    def three_steps(state):
        for _ in range(3):
            state = step(state, dt=0.1)
        return state

    return (three_steps(three_steps({"u": u, "v": u * 0 + 1}))["u"] ** 2).sum()


def in_torch(order):
    u, c = (torch.tensor(each, requires_grad=True) for each in (U, C))
    value = simulate(torch, lambda f: f, u, c)
    for _ in range(order):
        grads = torch.autograd.grad(value, (u, c), create_graph=True)
        value = (grads[0] * grads[1]).sum()
    return grads


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_nested_checkpoints_with_closures(library, strategy):
    u, c = (gb.tensor(make(library, each), requires_grad=True) for each in (U, C))
    with gb.checkpointing(strategy):
        loss = simulate(gb.xp, gb.checkpoint, u, c)
    loss.backward(retain_graph=True)
    loss.backward()
    for leaf, expected in zip((u, c), in_torch(1), strict=True):
        close(leaf.grad, 2 * expected)


def test_second_derivatives_and_forward_mode():
    loss = lambda u, c: simulate(np, gb.checkpoint, u, c)  # noqa: E731
    product = lambda u, c: np.sum(np.multiply(*gb.grad(loss, (0, 1))(u, c)))  # noqa: E731
    for found, expected in zip(gb.grad(product, (0, 1))(U, C), in_torch(2), strict=True):
        close(found, expected, 1e-10)
    close(gb.jvp(loss, (U, C), (None, U))[1], in_torch(1)[1] @ torch.tensor(U), 1e-10)


def test_it_holds_a_state_per_call():
    def steps(u):
        for _ in range(10):
            u = np.sin(u)
        return u

    def held(advance):
        u = gb.tensor(np.ones(100_000), requires_grad=True)
        with numpy_memory() as memory:
            loss = advance(advance(advance(u))).sum()
            return memory()[0] / u.nbytes, loss

    assert held(gb.checkpoint(steps))[0] < 2.1 < 28 < held(steps)[0]


def test_between_two_stages_of_torch():
    bridge, x = gb.AutodiffBridge("torch", "numpy"), torch.tensor(U, requires_grad=True)
    c = bridge.into_target(x * 2)
    bridge.from_target(
        gb.checkpoint(lambda u: np.sin(u) * c)(bridge.into_target(x))
    ).sum().backward()
    close(x.grad, 2 * np.sin(U) + 2 * U * np.cos(U), 1e-12)


def test_the_second_run_has_the_modes_of_the_first():
    w = gb.tensor(np.full((2, 2), 0.1, "float32"), requires_grad=True)
    with gb.amp.autocast("float16"):
        out = gb.checkpoint(lambda w: w @ w)(w)
    out.sum().backward()
    close(w.grad, np.full((2, 2), 0.4), 1e-3)


def test_a_plain_argument_may_change_before_backward():
    w, batch = gb.tensor(U, requires_grad=True), C.copy()
    loss = gb.checkpoint(lambda w, batch: (w * batch).sum())(w, batch)
    batch[:] = 0
    loss.backward()
    close(w.grad, C, 0)


def test_unused_outputs_and_arguments_that_pass_through():
    f = gb.checkpoint(lambda x: (x, 2 * x, np.sqrt(x), x > 0))
    assert gb.grad(lambda x: sum(f(x)[:2]))(0.0) == 3
    assert f(4.0) == (4, 8, 2, True)


def draws(w):
    return gb.checkpoint(lambda w: w * np.random.default_rng().normal())(w)


def reads_a_loop_variable(w, checkpoint=gb.checkpoint):
    for factor in (2, 3):
        w = checkpoint(lambda w: w * factor)(w)  # noqa: B023
    return w


def reads_another_tensor_of_the_same_value(w, checkpoint=gb.checkpoint):
    other = 1 * w
    out = checkpoint(lambda: other * other)()
    other = w * w
    return out


def test_a_function_that_does_something_else_the_second_time():
    with pytest.raises(gb.BridgeError, match="runs again for its gradient"):
        gb.grad(draws)(1.0)


def reads_an_attribute_of_an_argument(w, checkpoint=gb.checkpoint):
    class Settings:
        factor = 2

    settings = Settings()
    out = checkpoint(lambda w, settings: w * settings.factor)(w, settings)
    settings.factor = 5
    return out


def reads_arrays_that_are_written_later(w, checkpoint=gb.checkpoint):
    plain, tracked = np.array([2.0]), (w + 1) * np.ones(1)
    out = checkpoint(lambda w: w * plain * tracked)(w)
    plain *= 3
    tracked *= 3
    return out.sum()


def counts_and_draws(w, checkpoint=gb.checkpoint):
    calls, rng = [], np.random.default_rng(0)

    def step(w):
        calls.append(None)
        return w * len(calls) * rng.normal() * np.random.normal() * random.random()

    np.random.seed(0)
    random.seed(0)
    return checkpoint(lambda w: checkpoint(step)(checkpoint(step)(w)))(w)


@pytest.mark.parametrize("follow", [lambda f: f, gb.differentiable])
@pytest.mark.parametrize("w", [0.0, 1.0])  # at 0 the outputs do not show what has changed
@pytest.mark.parametrize(
    "f",
    [
        reads_a_loop_variable,
        reads_another_tensor_of_the_same_value,
        reads_an_attribute_of_an_argument,
        reads_arrays_that_are_written_later,
        counts_and_draws,
    ],
)
def test_the_second_run_sees_the_state_of_the_first(f, w, follow):
    expected = gb.grad(f)(w, lambda step: step), np.random.random(), random.random()
    assert gb.grad(follow(f))(w) == pytest.approx(expected[0], rel=1e-12)
    if f is counts_and_draws:
        assert (np.random.random(), random.random()) == expected[1:]


def test_a_path_through_torch_inside_is_refused():
    with pytest.raises(gb.BridgeError, match="Cross outside the checkpoint"):
        gb.grad(gb.checkpoint(gb.wrap(torch.sin, "torch")))(1.0)


def test_a_function_that_only_writes_its_argument_is_refused():
    @gb.checkpoint
    def square(u):
        u[:] = u * u

    with pytest.raises(gb.BridgeError, match="Return the new state"):
        gb.grad(lambda u: square(u) or u.sum())(np.ones(2))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("cells", [7, 1000])
def test_a_kernel_may_add_in_no_fixed_order(cells, nested):
    places, x = np.arange(50_000) % cells, np.random.default_rng(0).random(50_000, "float32")
    orders = map(np.random.default_rng(1).permutation, itertools.repeat(len(x)))
    results = queue.SimpleQueue()
    unseen = itertools.chain([1, 1], [1] * nested, [1.01] * 2)  # no snapshot can rewind this

    def deposit(values):
        order, total = next(orders), np.zeros(cells, "float32")
        np.add.at(total, places[order], values[order])
        results.put(total)
        return total

    scatter = gb.primitive(deposit, lambda grad, out, values: grad[places])
    step = gb.checkpoint(lambda x: scatter(x * x) * next(unseen))
    _, pull = gb.vjp(gb.checkpoint(step) if nested else step, x)
    np.testing.assert_array_equal(pull(np.ones(cells, "float32"))[0], 2 * x)
    assert (results.get_nowait() != results.get_nowait()).any()
    with pytest.raises(gb.BridgeError, match="gave other values"):
        pull(np.ones(cells, "float32"))

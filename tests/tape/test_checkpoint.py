"""`gb.checkpoint`, against the same program in torch."""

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


def reads_a_loop_variable(w):
    for factor in (2, 3):
        w = gb.checkpoint(lambda w: w * factor)(w)  # noqa: B023
    return w


def reads_another_tensor_of_the_same_value(w):
    other = 1 * w
    out = gb.checkpoint(lambda: other * other)()
    other = w * w
    return out


@pytest.mark.parametrize(
    "f", [draws, reads_a_loop_variable, reads_another_tensor_of_the_same_value]
)
def test_a_function_that_does_something_else_the_second_time(f):
    with pytest.raises(gb.BridgeError, match="runs again for its gradient"):
        gb.grad(f)(1.0)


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
    rng = np.random.default_rng(0)
    places, x = np.arange(50_000) % cells, rng.random(50_000, "float32")
    results, scale = [], np.ones(1, "float32")

    def deposit(values):
        order, total = rng.permutation(len(values)), np.zeros(cells, "float32")
        np.add.at(total, places[order], values[order])
        results.append(total)
        return total

    scatter = gb.primitive(deposit, lambda grad, out, values: grad[places])
    step = gb.checkpoint(lambda x: scatter(x * x) * scale)
    _, pull = gb.vjp(gb.checkpoint(step) if nested else step, x)
    np.testing.assert_array_equal(pull(np.ones(cells, "float32"))[0], 2 * x)
    assert (results[0] != results[1]).any()
    scale *= 1.01
    with pytest.raises(gb.BridgeError, match="gave other values"):
        pull(np.ones(cells, "float32"))

"""A Tensor behaves in a plain script as it does inside `gb.grad`. Leaves follow torch's rule."""

import copy
import numbers
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import STRATEGIES, close

import gradbridge as gb

X = np.array([[0.7, -1.3, 2.1], [0.4, 1.9, -0.6]])


def add_penalty(total, x):
    total += x * x


def second_name(u, x):
    state = u
    state *= x


def through_views(u, x):
    for row in u:
        row /= x[0, 0]
    u.T[1] = x[:, 2] ** 2


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("write", [add_penalty, second_name, through_views])
def test_a_script_has_the_gradient_that_gb_grad_finds(write, strategy):
    def loss(x):
        u = np.sin(x)
        kept = u * u
        write(u, x)
        return (u * kept).sum()

    x = gb.tensor(X, requires_grad=True)
    with gb.checkpointing(strategy):
        value = loss(x)
    value.backward()
    gb.check_grads(loss, (X,))
    close(np.asarray(value.item()), loss(X))
    close(x.grad, gb.grad(loss)(X))


def whole(p):
    p -= 0.25 * p.grad


def by_rows(p):
    for index in range(len(p)):
        p[index] -= 0.25 * p.grad[index]


def by_a_view(p):
    view = p.T
    view -= 0.25 * p.grad.T


def by_out(p):
    np.subtract(p, 0.25 * p.grad, out=p)


@pytest.mark.parametrize("make", [np.array, np.asfortranarray, torch.tensor])
@pytest.mark.parametrize("step", [whole, by_rows, by_a_view, by_out])
def test_a_descent_loop_takes_its_steps(step, make):
    start = make(X)
    p = gb.tensor(start, requires_grad=True, copy=False)
    row = p[1]
    for _ in range(3):
        p.grad = None
        ((p[0] ** 2).sum() + (row**2).sum()).backward()
        with gb.no_grad():
            step(p)
    close(p.data, X / 8)
    close(row.data, X[1] / 8)
    close(p.grad, X / 2)
    close(start, X)


@pytest.mark.parametrize("start", [3.0, np.float32(3), jnp.array([3.0])])
def test_a_scalar_or_immutable_leaf_takes_its_step(start):
    leaves = [gb.tensor(start, requires_grad=True)]
    for _ in range(2):
        leaves[0].grad = None
        (leaves[0] ** 2).sum().backward()
        with gb.no_grad():
            for p in leaves:
                p -= 0.25 * p.grad
    assert leaves[0].item() == 0.75
    with pytest.raises(gb.BridgeError, match="no_grad"):
        p += 1


@pytest.mark.parametrize(
    "program",
    ["p += 1", "p[0] = 1", "v = p.T; v *= 2", "p[1].fill(0)", "np.sin(p, out=p)", "p.flat[0] = 1"],
)
def test_a_leaf_is_written_only_under_no_grad(program):
    p = pickle.loads(pickle.dumps(gb.tensor(X, requires_grad=True)))
    with pytest.raises(gb.BridgeError, match=r"leaf.*gb\.no_grad"):
        exec(program, {"np": np, "p": p})
    close(p.data, X)
    expected = X.copy()
    exec(program, {"np": np, "p": expected})
    with gb.no_grad():
        exec(program, {"np": np, "p": p})
    (p * p).sum().backward()
    close(p.grad, 2 * expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("step", [whole, by_rows])
def test_an_update_between_forward_and_backward_leaves_the_graph_alone(step, strategy):
    p = gb.tensor(X, requires_grad=True)
    p.grad = np.ones_like(X)
    for count in range(2):
        with gb.checkpointing(strategy):
            loss = (np.sin(p) * p).sum()
        with gb.no_grad():
            step(p)
        p.grad, x = None, X - 0.25 * count
        loss.backward()
        close(p.grad, np.cos(x) * x + np.sin(x))
        p.grad = np.ones_like(X)


def test_what_only_shares_a_leafs_gradient_can_be_written():
    p = gb.tensor(X, requires_grad=True)
    assigned = gb.xp.zeros(X.shape)
    assigned[...] = p
    for each in (assigned, copy.copy(p), np.tile(p, 1)):
        each *= 2
        each.sum().backward()
    close(p.data, X)
    close(p.grad, np.full(X.shape, 6.0))


def test_a_checkpoint_cannot_write_to_an_older_tensor():
    count = gb.tensor([0.0])

    @gb.checkpoint
    def step(x):
        count[0] += 1
        return x * x

    with pytest.raises(gb.BridgeError, match="written twice"):
        step(gb.tensor(X, requires_grad=True))
    assert count.tolist() == [0]


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "int64"])
@pytest.mark.parametrize("part", ["x[0]", "x.sum()", "x[0] * 2", "x", "x[0, ...]", "x[:1]"])
def test_a_scalar_is_a_number_where_numpys_is(part, dtype):
    def answers(x):
        value = eval(part)
        kinds = numbers.Number, numbers.Complex, numbers.Real, numbers.Integral
        return np.isscalar(value), [isinstance(value, kind) for kind in kinds]

    x = np.ones(2, dtype)
    assert answers(gb.tensor(x, requires_grad=dtype != "int64")) == answers(x)


def test_a_scalar_is_still_a_tensor():
    scalar = gb.tensor([2.0])[0]
    assert isinstance(scalar, gb.Tensor)
    assert pickle.loads(pickle.dumps(scalar)).item() == copy.deepcopy(scalar).item() == 2
    assert gb.grad(lambda x: x * x if np.isscalar(x) else x)(3.0) == 6


def test_a_copy_of_a_leaf_is_no_leaf():
    p = gb.tensor(X, requires_grad=True)
    assigned = gb.xp.zeros(X.shape)
    assigned[...] = p
    with pytest.raises(gb.BridgeError, match="result of recorded ops"):
        assigned.data = 2 * X
    copy.deepcopy(assigned).sum().backward()
    close(p.grad, np.ones_like(X))

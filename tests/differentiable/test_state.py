"""What one call leaves in the user's objects, and what the next call makes of it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from plain_call import X, central_differences

import gradbridge as gb


class Growth:
    def __init__(self):
        self.u, self.history = np.ones(3), []

    def loss(self, rate):
        self.u[:] = 1
        self.rate = rate[:2]
        for step in range(2):
            self.u = self.u + rate * self.u
            self.history.append((step, float(self.u.sum())))
        return self.u.sum()


TRANSFORMS = {
    "grad": lambda f: gb.grad(f)(X),
    "jacobian": lambda f: gb.jacobian(f)(X),
    "jvp": lambda f: [gb.jvp(f, (X,), (each,))[1] for each in np.eye(3)],
    "hessian": lambda f: gb.hessian(f)(X) @ (1 + X),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_objects_are_left_as_the_plain_call_leaves_them(transform):
    model, plain = Growth(), Growth()
    for _ in range(2):
        found = transform(gb.differentiable(model.loss))
        assert_allclose(found, central_differences(Growth().loss), rtol=1e-6)
    plain.loss(X)
    assert type(model.u) is type(model.rate) is np.ndarray
    assert type(model.history[-1][1]) is float
    assert (model.u.tolist(), model.history[-2:]) == (plain.u.tolist(), plain.history)


def test_what_depends_on_another_leaf_keeps_its_gradient():
    weight, kept = gb.tensor(2.0, requires_grad=True), []
    gb.grad(gb.differentiable(lambda x: kept.append(weight * x[0]) or x.sum()))(X)
    kept[0].backward()
    assert weight.grad == X[0]


def test_backward_still_finds_the_tensors():
    model = Growth()

    def loss(rate):
        model.rate = 2 * rate
        return gb.checkpoint(lambda u: u * model.rate)(rate).sum()

    assert_allclose(gb.grad(gb.differentiable(loss))(X), 4 * X)


def test_a_hit_in_a_cache_of_the_last_point_raises():
    last = {}

    def sines(x):
        if not np.array_equal(x, last.get("x")):
            last.update(x=x.copy(), value=np.sin(x).sum())
        return last["value"]

    slope = gb.grad(gb.differentiable(lambda x: sines(x) + sines(x)))
    assert_allclose(slope(X), 2 * np.cos(X))
    with pytest.raises(gb.BridgeError, match="If this is a cache"):
        slope(X)


class Tank:
    def __init__(self):
        self.level, self.matrix = np.ones(3), np.ones((3, 3))

    def fill(self, inflow):
        self.level += inflow
        return (self.level**2).sum()

    def mix(self, rates):
        np.fill_diagonal(self.matrix, rates)
        return (self.matrix @ self.matrix).sum()


def leaf():
    return torch.tensor(X, requires_grad=True)


def test_state_that_one_wrapped_call_leaves_for_the_next_is_refused():
    fill, inflow = gb.wrap(gb.differentiable(Tank().fill), "numpy"), leaf()
    fill(inflow)
    with pytest.raises(gb.BridgeError, match="an earlier call had left"):
        fill(inflow).backward()


@pytest.mark.parametrize("cut", ["backward", "copy", "reset"])
def test_it_is_a_constant_once_the_two_are_cut_apart(cut):
    tank, inflow = Tank(), leaf()
    fill = gb.wrap(gb.differentiable(tank.fill), "numpy")
    first = fill(inflow)
    if cut == "backward":
        first.backward()
    elif cut == "copy":
        tank.level = tank.level.copy()
    else:
        tank.level[:] = 7
    before = tank.level.copy()
    assert_allclose(torch.autograd.grad(fill(inflow), inflow)[0], 2 * (before + X))


def test_scratch_memory_serves_any_number_of_wrapped_calls():
    mix, rates = gb.wrap(gb.differentiable(Tank().mix), "numpy"), leaf()
    losses = [mix(rates * n) for n in (1, 2, 3)]
    for each in losses:
        each.backward()
    expected = central_differences(lambda x: sum(Tank().mix(x * n) for n in (1, 2, 3)), X)
    assert_allclose(rates.grad, expected, rtol=1e-6)

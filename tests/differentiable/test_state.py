"""What one call leaves in the user's objects, and what the next call makes of it."""

import numpy as np
import pytest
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

"""What one call leaves in the user's objects, and what the next call makes of it."""

import functools
import math
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from plain_call import X, assert_right, central_differences
from scipy.spatial import distance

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


def test_views_stay_views_and_no_graph_is_kept():
    class Solver:
        state = np.zeros(3)

        def loss(self, x):
            self.state = 0.5 * self.state + np.sin(x)
            self.inner = self.state[1:]
            return self.inner.sum()

    gb.grad(gb.differentiable((solver := Solver()).loss))(X)
    assert type(solver.inner) is np.ndarray and np.shares_memory(solver.inner, solver.state)


def test_so_is_what_several_calls_have_appended():
    history = []
    step = gb.differentiable(lambda x: history.append(2 * x) or x.sum())
    gb.grad(lambda x: step(x) + step(x))(X)
    assert [type(each) for each in history] == [np.ndarray] * 2


def test_every_kind_of_place_is_left_plain():
    places = {
        "rows": [[0.0] for _ in range(6000)],
        "queue": deque(),
        "objects": np.empty(1, object),
    }
    last = None

    def loss(x):
        nonlocal last
        last = places["objects"][0] = places["rows"][5999][0] = 2 * x
        places["queue"].appendleft({"x": (x + 1,)})
        places.update(updated=x * 3, settings=SimpleNamespace(x=x * 4))
        return x.sum()

    gb.grad(gb.differentiable(loss))(X)
    left = [last, places["objects"][0], places["rows"][5999][0], places["queue"][0]["x"][0]]
    assert {type(x) for x in (*left, places["updated"], places["settings"].x)} == {np.ndarray}


SAME = {
    "array_equal": np.array_equal,
    "allclose": lambda a, b: np.allclose(a, b, rtol=0, atol=1e-15),
    "isclose": lambda a, b: np.isclose(a, b).all(),
    "==": lambda a, b: (a == b).all(),
    "!=": lambda a, b: not np.any(a != b),
    "lists": lambda a, b: a.tolist() == b.tolist(),
    "in": lambda a, b: tuple(a) in [tuple(b)],
    "each": lambda a, b: all(math.isclose(p, q) for p, q in zip(a, b, strict=True)),
    "max": lambda a, b: abs(a - b).max() < 1e-12,
    "norm": lambda a, b: np.linalg.norm(b - a) == 0,
    "any": lambda a, b: not (a - b).any(),
    "text": lambda a, b: str(a) in {str(b): 1},
    "np.subtract": lambda a, b: np.abs(np.subtract(a, b)).sum() < 1e-9,
    "math.dist": lambda a, b: math.dist(a, b) < 1e-9,
    "squares": lambda a, b: sum((p - q) ** 2 for p, q in zip(a, b, strict=True)) < 1e-18,
    "euclidean": lambda a, b: distance.euclidean(a, b) < 1e-12,
    "cdist": lambda a, b: distance.cdist([a], [b + 1, b]).min() == 0,
    "equal texts": lambda a, b: str(a) == str(b),
    "hashes": lambda a, b: hash(tuple(a)) == hash(tuple(b)),
    "np.round": lambda a, b: np.array_equal(np.round(a, 8), np.round(b, 8)),
    "round method": lambda a, b: tuple(a.round(8)) == tuple(b.round(8)),
    "rounded lists": lambda a, b: [round(p, 8) for p in a] == [round(q, 8) for q in b],
    "rounded": lambda a, b: round(a[0], 8) in {round(b[0], 8): 1},
}


def cached_sines(same):
    last = {}

    def sines(x):
        if not last or not same(x, last["x"]):
            last.update(x=x.copy(), value=np.sin(x).sum())
        return last["value"]

    return sines


@pytest.mark.parametrize("name", SAME)
def test_a_hit_in_a_cache_of_the_last_point_raises(name):
    sines = cached_sines(SAME[name])
    sines(X + 1)
    assert_allclose(gb.grad(gb.differentiable(sines))(X), np.cos(X))
    with pytest.raises(gb.BridgeError, match="a cache"):
        gb.grad(gb.differentiable(sines))(X)


@pytest.mark.parametrize("name", ["isclose", "max", "np.subtract", "math.dist", "squares"])
def test_so_does_a_hit_at_a_small_distance(name):
    sines = cached_sines(SAME[name])
    sines(X + 1e-13)
    with pytest.raises(gb.BridgeError, match="a cache"):
        gb.grad(gb.differentiable(sines))(X)
    with pytest.raises(gb.BridgeError, match="a cache"):
        gb.grad(gb.differentiable(lambda x, y: sines(x) + sines(y)), (0, 1))(2 * X, 2 * X + 1e-13)


def test_and_a_hit_by_an_array_from_another_library():
    sines = cached_sines(SAME["max"])
    sines(X + 1e-13)
    bridge = gb.AutodiffBridge(gb.Backend("torch"), gb.Backend("numpy"))
    with pytest.raises(gb.BridgeError, match="a cache"):
        gb.differentiable(sines)(bridge.into_target(leaf()))


def test_and_a_hit_between_torchs_arrays():
    last, x = {}, torch.tensor(X)

    def sines(x):
        if not last or abs(x - last["x"]).max() > 1e-12:
            last.update(x=x * 1, value=np.sin(x).sum())
        return last["value"]

    assert_allclose(gb.grad(gb.differentiable(sines))(x), np.cos(X))
    with pytest.raises(gb.BridgeError, match="a cache"):
        gb.grad(gb.differentiable(sines))(x)


def newton(x, y, tolerance):
    while np.abs(step := (y * y - x) / (2 * y)).max() > tolerance:
        y = y - step
    return y


def relaxation(x, y, tolerance):
    while np.linalg.norm((new := y + 0.2 * (x - y * y)) - y) > tolerance:
        y = new
    return y


def until_close(x, y, tolerance):
    while not np.allclose(new := y + 0.2 * (x - y * y), y, rtol=tolerance, atol=0):
        y = new
    return y


def to_a_target(x, y, tolerance, target=X):
    while np.abs(residual := y * y / x * X - target).max() > tolerance:
        y = y - 0.2 * residual
    return y


@pytest.mark.parametrize("solve", [newton, relaxation, until_close, to_a_target])
def test_an_iteration_may_converge_but_not_start_at_its_solution(solve):
    for unit, tolerance in (1, 1e-12), (1e-9, 1e-6), (1e6, 1e-8):
        roots = gb.differentiable(lambda x, u, limit: solve(x / u, np.ones(3), limit).sum())
        slopes = gb.grad(roots)(X * unit, unit, tolerance)
        assert_allclose(slopes * unit, 0.5 / np.sqrt(X), rtol=1e-3)
    start = np.sqrt(X + 1e-11)
    with pytest.raises(gb.BridgeError, match="start further away"):
        gb.grad(gb.differentiable(lambda x: solve(x, start, 1e-9).sum()))(X)


@pytest.mark.parametrize("name", ["array_equal", "allclose", "==", "lists", "max"])
def test_a_hit_within_one_call_is_right_or_raises(name):
    sines = cached_sines(SAME[name])
    slope = gb.grad(gb.differentiable(lambda x, y: sines(x) + sines(y * 1)), (0, 1))
    assert_allclose(gb.grad(gb.differentiable(lambda x: sines(x) + sines(x * 1)))(X), 2 * np.cos(X))
    with pytest.raises(gb.BridgeError, match="a cache"):
        slope(X + 1, X + 1)


def test_a_key_that_hashes_by_the_values_of_a_buffer():
    class Point:
        def __init__(self, x):
            self.u = np.zeros(3)
            self.u[:] = x

        def __hash__(self):
            return hash(self.u.tobytes())

        def __eq__(self, other):
            return np.array_equal(self.u, other.u)

    sines, table = functools.cache(lambda point: np.sin(point.u).sum()), {Point(X): 1.0}
    sines(Point(X))
    assert_right(lambda x: sines(Point(x)))
    with pytest.raises(gb.BridgeError, match="a cache"):
        gb.grad(gb.differentiable(lambda x: table.get(Point(x), x[0])))(X)


def test_equal_values_are_no_hit_if_they_are_constants_or_share_their_gradient():
    start, bound = X.copy(), float(X[1])

    def loss(x):
        assert np.allclose((x / x.sum()).sum(), 1) and abs(x[0] - 0.7) < 1e-3
        assert np.allclose(np.outer(x, x), np.outer(x, x).T) and np.linalg.norm(x - start) < 5
        with gb.no_grad():
            assert np.allclose(x, start, atol=1e-3)
        return np.sum(x**2) * (min(x[2], bound) == bound) + (x[0] == 0.7) * 0

    assert_right(loss)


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


@pytest.mark.parametrize("later", [leaf, lambda: torch.tensor(X)])
def test_also_after_another_backward_or_with_a_constant(later):
    fill = gb.wrap(gb.differentiable(Tank().fill), "numpy")
    first = fill(leaf())
    gb.grad(np.sin)(0.0)
    with pytest.raises(gb.BridgeError, match="an earlier call had left"):
        (first + fill(later())).backward()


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


def test_a_comparison_that_has_passed_as_convergence_is_checked_again():
    def roots(x, start):
        return sum(newton(x, each, 1e-9).sum() for each in (np.ones(3), 2 * np.ones(3), start))

    assert_allclose(gb.grad(gb.differentiable(roots))(X, X), 1.5 / np.sqrt(X), rtol=1e-6)
    with pytest.raises(gb.BridgeError, match=r"start further away.*This was in \S*newton"):
        gb.grad(gb.differentiable(roots))(X, np.sqrt(X + 1e-11))


COARSE = {
    "tolerance": lambda a, b: abs(a - b).max() < 1e-2,
    "decimals": lambda a, b: np.array_equal(np.round(a, 2), np.round(b, 2)),
    "integers": lambda a, b: np.array_equal((a * 7).astype(int), (b * 7).astype(int)),
}


@pytest.mark.parametrize("name", COARSE)
def test_a_coarse_cache_is_flat_around_its_key_as_the_plain_call_is(name):
    sines = cached_sines(COARSE[name])
    sines(X + 1e-4)
    assert_right(lambda x: sines(x) + x[0])


@pytest.mark.parametrize("key", [str, lambda x: tuple(round(each, 8) for each in x)])
def test_a_digest_that_the_same_call_has_stored_for_another_argument(key):
    def loss(x, y):
        table = {}
        for each in x, y:
            if key(each) not in table:
                table[key(each)] = np.sin(each).sum()
        return table[key(x)] + table[key(y)]

    assert_right(lambda x: loss(x, x * 1))
    with pytest.raises(gb.BridgeError, match="a cache"):
        gb.grad(gb.differentiable(loss), (0, 1))(X, X)


def test_a_backward_inside_the_call_comes_after_the_check():
    @gb.differentiable
    def step(x, start):
        for _ in range(2):
            (newton(x, start, 1e-9) + 0 * x).sum().backward()

    step(x := gb.tensor(X, requires_grad=True), np.ones(3))
    assert_allclose(x.grad, 1 / np.sqrt(X), rtol=1e-6)
    with pytest.raises(gb.BridgeError, match="start further away"):
        step(x, np.sqrt(X + 1e-11))

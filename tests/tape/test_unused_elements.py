"""An element that the result does not use sends exactly no gradient, whatever its slope."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from libraries import LIBRARIES, STRATEGIES, close, make, read

import gradbridge as gb

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAN, INF = math.nan, math.inf


class Dual:
    """A number with its slope for each input that it was computed from, and for no other."""

    def __init__(self, value, slopes=()):
        self.value, self.slopes = np.float64(value), dict(slopes)

    @staticmethod
    def of(value, *terms):
        slopes = {}
        for factor, operand in terms:
            for key, slope in getattr(operand, "slopes", {}).items():
                slopes[key] = slopes.get(key, 0) + factor * slope
        return Dual(value, slopes)

    def __float__(self):
        return float(self.value)

    def __add__(self, other):
        return Dual.of(self.value + float(other), (1, self), (1, other))

    def __mul__(self, other):
        return Dual.of(self.value * float(other), (float(other), self), (self.value, other))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other):
        return self + other * -1

    def __truediv__(self, count):
        return self * (1 / count)

    def sqrt(self):
        return Dual.of(np.sqrt(self.value), (0.5 / np.sqrt(self.value), self))

    def sin(self):
        return Dual.of(np.sin(self.value), (np.cos(self.value), self))


def values(u):
    return u.astype(float) if u.dtype == object else u.detach()


def overwritten(u, v, mask):
    u = u * 1
    u[mask] = v[mask]
    u[0, 1:] = v[2, :2]
    return u


def deviations(u):
    if u.dtype != object:
        return np.var(u, axis=1, keepdims=True)
    centred = u - u.sum(1, keepdims=True) / 3
    return (centred * centred).sum(1, keepdims=True) / 3


def checkpointed(u, v, mask):
    def step(u, v):
        return np.where(mask, np.sqrt(u), v * u)

    return step(u, v) if u.dtype == object else gb.checkpoint(step)(u, v)


STEPS = {
    "root": lambda u, v, mask: np.sqrt(u * u),
    "sine": lambda u, v, mask: np.sin(u) + v,
    "product": lambda u, v, mask: u * v,
    "missing": lambda u, v, mask: u * np.where(mask & mask.T, NAN, 1.5),
    "broadcast": lambda u, v, mask: u * v[0] + v[1, 1],
    "where": lambda u, v, mask: np.where(mask, u, v),
    "filled": lambda u, v, mask: np.where(np.isfinite(values(u)), u, v),
    "rows": lambda u, v, mask: u[[2, 2, 0]].T,
    "joined": lambda u, v, mask: np.concatenate([u[1:], v[:1]]),
    "overwritten": overwritten,
    "matmul": lambda u, v, mask: u @ v,
    "sums": lambda u, v, mask: np.cumsum(u, 0) + v.sum(1, keepdims=True),
    "running products": lambda u, v, mask: np.cumprod(u, 1),
    "products": lambda u, v, mask: np.prod(u, 0) * v,
    "variance": lambda u, v, mask: deviations(u) + v,
    "checkpoint": checkpointed,
}
MASKS = st.lists(st.booleans(), min_size=9, max_size=9).map(lambda x: np.reshape(x, (3, 3)))
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 5), MASKS), min_size=1, max_size=5
)
ELEMENTS = st.lists(
    st.sampled_from([0.0, -1.0, NAN, 0.3, 0.5, 0.7, 0.9, 1.1, 1.3, 1.7]), min_size=9, max_size=9
)


def run(program, x, kept):
    made = [x * 1.5, np.sqrt(x)]
    for name, other, mask in program:
        made.append(STEPS[name](made[-1], made[other % len(made)], mask))
    return made[-1][kept & np.isfinite(values(made[-1]))].sum()


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(PROGRAMS, ELEMENTS, MASKS, st.sampled_from(STRATEGIES))
def test_a_random_program_agrees_with_scalar_forward_mode(program, elements, kept, strategy):
    duals = np.reshape([Dual(x, {i: 1.0}) for i, x in enumerate(elements)], (3, 3))
    slopes = getattr(run(program, duals, kept), "slopes", {})
    expected = np.array([slopes.get(i, 0.0) for i in range(9)])
    with gb.checkpointing(strategy):
        found = gb.grad(lambda x: run(program, x, kept))(np.reshape(elements, (3, 3))).ravel()
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(found), finite)
    np.testing.assert_allclose(found[finite], expected[finite], rtol=1e-7, atol=1e-9)


X = [0.0, 4.0, 9.0]
ROOTS = [0, 1 / 4, 1 / 6]
LEAVING_OUT_THE_FIRST = {
    "where": lambda x: gb.xp.where(x > 0, gb.xp.sqrt(x), 0).sum(),
    "slice": lambda x: gb.xp.sqrt(x)[1:].sum(),
    "mask": lambda x: gb.xp.sqrt(x)[x > 0].sum(),
    "maximum": lambda x: gb.xp.maximum(gb.xp.sqrt(x), 1.0).sum(),
    "clip": lambda x: gb.xp.clip(gb.xp.sqrt(x), 1.0).sum(),
    "relu": lambda x: gb.xp.relu(gb.xp.sqrt(x) - 1).sum(),
    "at": lambda x: gb.xp.sqrt(x).at[0].set(1.0).sum(),
    "nansum": lambda x: np.nansum(gb.xp.sqrt(x) * (x / x)),
    "fft": lambda x: gb.xp.fft.fft(gb.xp.flip(gb.xp.sqrt(x)), n=2).real[0],
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("way", LEAVING_OUT_THE_FIRST)
def test_each_way_to_leave_out(way, library):
    found = gb.grad(LEAVING_OUT_THE_FIRST[way])(make(library, X))
    np.testing.assert_allclose(read(found), ROOTS, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64"])
def test_other_dtypes(dtype):
    found = gb.grad(lambda x: gb.xp.sqrt(x.astype(dtype))[1:].sum().real)(np.array(X))
    np.testing.assert_allclose(found, ROOTS, atol=1e-2)


LANES = {
    "max": lambda u: u.max(-1),
    "std": lambda u: u.std(-1),
    "norm": lambda u: np.linalg.norm(u, axis=(1, 2)),
    "softmax": lambda u: gb.xp.softmax(u)[..., 0],
    "log_softmax": lambda u: gb.xp.log_softmax(u)[..., 0],
    "logsumexp": lambda u: gb.xp.logsumexp(u, -1, keepdims=True),
    "inv": np.linalg.inv,
    "det": np.linalg.det,
    "slogdet": lambda u: np.linalg.slogdet(u)[1],
    "solve": lambda u: np.linalg.solve(u, u.mT),
    "columns of solve": lambda u: np.linalg.solve(u[1], u[:, 0].T).T,
    "einsum": lambda u: np.einsum("bij,jk->bik", u, u[1]),
    "convolve": lambda u: np.convolve(u.ravel(), u[1, 0], "valid")[[0, -1]],
    "fft": lambda u: abs(np.fft.fft2(u)),
}


@pytest.mark.parametrize("name", LANES)
def test_a_lane_of_nan_that_is_left_out(name):
    def loss(weights, data):
        return LANES[name](data * weights)[1].sum()

    weights, data = np.array([1.5, 0.5]), np.arange(1.0, 9.0).reshape(2, 2, 2) ** 2
    expected = gb.grad(loss)(weights, data)
    data[0] = NAN
    close(gb.grad(loss)(weights, data), expected)


def test_a_regression_with_missing_features_and_targets():
    features = np.array([[1, 2], [NAN, 1], [3, 1], [2, 2]])
    targets, weights = np.array([1, 2, 3, NAN]), np.array([0.5, -1.0])

    def loss(w, rows):
        return np.nanmean((np.tanh(features[rows] @ w) - targets[rows]) ** 2)

    close(gb.grad(loss)(weights, ...), gb.grad(loss)(weights, [0, 2]))
    close(gb.hessian(loss)(weights, ...), gb.hessian(loss)(weights, [0, 2]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (np.sqrt(x) ** 2)[:2].sum(),
        lambda x: (np.sqrt(x) * 0)[:2].sum(),
        lambda x: np.linalg.norm(np.sqrt(x[:1]) * x[1]) ** 2,
        lambda x: (x * [NAN, 1, 1])[:2].sum(),
        lambda x: np.clip(x * [NAN, 1, 1], 0, 1)[:2].sum(),
        lambda x: np.clip(1.0, x * [NAN, 1, 1], 5)[:2].sum(),
        lambda x: (np.clip(x + [NAN, 1, 1], 0, 1) ** 2).sum(),  # noqa: RUF005
        lambda x: np.floor(x * [NAN, 1, 1])[:2].sum(),
        lambda x: np.maximum(x * [NAN, 1, 1], 5)[:2].sum(),
        lambda x: gb.xp.relu(x * [NAN, 1, 1]).max(),
        lambda x: (np.array([[NAN, 1, 1], [1, 1, 1]]) @ x)[0],
    ],
)
def test_an_element_that_is_used_keeps_its_nan(function):
    assert np.isnan(gb.grad(function)(np.array(X))[0])


@pytest.mark.parametrize("power", [0.5, 1.5, 2.5])
def test_higher_derivatives(power):
    def summed_slopes(function):
        return lambda x: gb.grad(function)(x).sum()

    def function(x):
        return np.where(x > 0, x**power, 0).sum()

    factor, x = 1, np.array(X)
    close(gb.jvp(function, (x,), (np.ones(3),))[1], (power * x[1:] ** (power - 1)).sum())
    for order in range(3):
        factor *= power - order
        close(gb.grad(function)(x), [0, *(factor * x[1:] ** (power - order - 1))])
        function = summed_slopes(function)


@pytest.mark.parametrize("copies", [1, 3])  # by rows, and by columns
def test_a_jacobian_has_zeros_beside_an_infinite_slope(copies):
    found = gb.jacobian(lambda x: np.sqrt(x) * np.ones((copies, 1)))(np.array(X))
    close(found[0], np.diag([INF, *ROOTS[1:]]))


def test_a_zero_that_the_caller_passes_is_arithmetic():
    _, pull = gb.vjp(np.sqrt, np.array(X))
    assert np.isnan(pull(np.array([0.0, 1, 1]))[0][0])


def test_backward_adds_once_to_each_leaf_and_frees_the_graph():
    first, second, third = (gb.tensor(X, requires_grad=True) for _ in range(3))
    loss = (np.sqrt(second) + third * 2)[1:].sum() + (first * first).sum()
    loss.backward()
    close(np.stack([first.grad, second.grad, third.grad]), [[0, 8, 18], ROOTS, [0, 2, 2]])
    with pytest.raises(gb.BridgeError, match="retain_graph"):
        loss.backward()


def test_under_torch_and_across_a_bridge():
    x = torch.tensor(X, requires_grad=True)
    masked_root = gb.wrap(lambda u: np.where(u > 0, np.sqrt(u), 0), "numpy")
    (masked_root(x * 1).sum() + masked_root(x).sum()).backward()
    np.testing.assert_allclose(x.grad, 2 * np.array(ROOTS), rtol=1e-6)
    bridge = gb.AutodiffBridge("numpy", gb.Backend("jax", dtype="float32"))
    found = gb.grad(lambda u: bridge.into_target(np.sqrt(u))[1:].sum())(np.array(X))
    np.testing.assert_allclose(found, ROOTS, rtol=1e-6)


def test_a_wrapped_guests_backward_runs_once():
    import jax

    calls = []
    double = jax.custom_vjp(lambda u: 2 * u)
    double.defvjp(lambda u: (2 * u, None), lambda _, grad: calls.append(1) or (2 * grad,))
    wrapped = gb.wrap(double, "jax")
    found = gb.grad(lambda x: wrapped(np.sqrt(x)[1:])[:].sum())(np.array(X))
    close(found, 2 * np.array(ROOTS))
    assert calls == [1]


def test_a_trace_reports_no_nan_from_an_unused_element():
    with gb.trace() as report:
        close(gb.grad(LEAVING_OUT_THE_FIRST["where"])(np.array(X)), ROOTS)
    assert not report.faults


def test_a_foreign_rule_gets_no_nan_from_a_missing_value():
    def vjp(grad, out, x):
        return 2 * np.asarray_chkfinite(grad.data)

    double = gb.primitive(lambda x: 2 * x, vjp)
    found = gb.grad(lambda x: np.nansum((double(x) - [NAN, 0, 0]) ** 2))(np.array(X))
    close(found, [0, 32, 72])


@pytest.mark.parametrize("solver", ["solve", "filter", "sparse", "ode", "logpdf"])
def test_a_fit_through_scipy_with_a_missing_value(solver):
    from scipy import integrate, linalg, ndimage, sparse, stats

    models = {
        "solve": lambda p: linalg.solve(np.eye(3) * p[0] + p[1], np.arange(3.0)),
        "filter": lambda p: ndimage.gaussian_filter1d(np.arange(3.0) * p[0] + p[1], 1.0),
        "sparse": lambda p: sparse.eye_array(3).tocsr() @ np.sqrt(np.array([0, 1, 2]) * p[0]),
        "ode": lambda p: integrate.odeint(lambda y, t: -p[0] * y, [p[1]], [0, 1, 2])[:, 0],
        "logpdf": lambda p: stats.norm.logpdf([NAN, 1, 2], p[0], p[1]),
    }

    @gb.differentiable
    def loss(p):
        return np.nanmean((models[solver](p) - np.array([NAN, 1, 2])) ** 2)

    point, steps = np.array([1.5, 0.5]), 1e-4 * np.eye(2)
    expected = [(loss(point + step) - loss(point - step)) / 2e-4 for step in steps]
    np.testing.assert_allclose(gb.grad(loss)(point), expected, 1e-3, 1e-6)


def test_across_a_library_whose_ops_run_in_numpy():
    pytest.importorskip("mlx.core")
    bridge = gb.AutodiffBridge("numpy", gb.Backend("mlx", dtype="float32"))
    found = gb.grad(lambda u: bridge.into_target(np.sqrt(u))[1:].sum())(np.array(X))
    np.testing.assert_allclose(found, ROOTS, rtol=1e-6)

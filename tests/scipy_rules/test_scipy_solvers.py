"""Solvers against closed forms, at sizes and in settings that differences cannot check."""

import tracemalloc

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, linalg, ndimage, optimize, signal, sparse, special, stats
from scipy.sparse import linalg as sparse_linalg
from scipy.spatial import distance

import gradbridge as gb

RNG = np.random.default_rng(0)
X = np.array([1.0, 2.0, 3.0])
TIGHT = {"rtol": 1e-7, "atol": 1e-10}
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


def grad(function, *args):
    return gb.grad(gb.differentiable(function))(*args)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_a_stiff_equation(method):
    """All of the slope in p[0] comes from a layer of width 1e-5 before the output."""

    def last(p):
        rate = lambda t, y: [-1e5 * (y[0] - p[0] * y[1]), -p[1] * y[1]]  # noqa: E731
        return integrate.solve_ivp(rate, (0, 1), [0, 1], method, rtol=1e-5, atol=1e-8).y[0, -1]

    np.testing.assert_allclose(grad(last, X[:2]), [np.exp(-2), -np.exp(-2)], rtol=1e-3)


def test_a_control_at_zero_gets_its_gradient():
    """The solve sees a state at rest, and takes steps far longer than the adjoint may."""

    def last(u):
        rate = lambda t, y: u[0] * np.sin(20 * t) - y  # noqa: E731
        return integrate.solve_ivp(rate, (0, 2), [0.0]).y[0, -1]

    expected = (np.sin(40) - 20 * np.cos(40) + 20 * np.exp(-2)) / 401
    np.testing.assert_allclose(grad(last, np.zeros(1)), [expected], rtol=1e-4)


class Decay:
    def __init__(self, rates):
        self.rates, self.phase, self.buffer = rates, 0, np.zeros(1)

    def __call__(self, t, y):
        return -self.rates[self.phase] * y

    def switching(self, t, y):
        return -(self.rates[0] if t < 0.5 else self.rates[1]) * y


def last_of(rate, y0=(1.0,)):
    return integrate.solve_ivp(rate, (0, 1), y0, **TIGHT).y[0, -1]


def test_a_callback_reaches_attributes_and_branches():
    np.testing.assert_allclose(grad(lambda k: last_of(Decay(k)), X), [-np.exp(-1), 0, 0], 1e-5)
    found = grad(lambda k: last_of(Decay([2 * k[0], k[0] * k[1]]).switching), X)
    np.testing.assert_allclose(found, np.exp(-2) * np.array([-2, -0.5, 0]), 1e-4)


@pytest.mark.parametrize("make", [np.zeros, lambda n: np.zeros_like(gb.xp.zeros(n))])
@pytest.mark.parametrize("tracked", ["rate", "start"])
def test_a_callback_fills_a_buffer_that_it_closes_over(make, tracked):
    def last(x):
        k, y0 = (x[0], [1.0, 1.0]) if tracked == "rate" else (1.0, [x[0], 1.0])
        out = np.zeros(2) if make is np.zeros else np.zeros_like(x[:2])

        def rate(t, y):
            out[0], out[1] = -k * y[0], 0.0
            return out.copy()

        return last_of(rate, y0)

    sign = -1 if tracked == "rate" else 1
    np.testing.assert_allclose(grad(last, X), [sign * np.exp(-1), 0, 0], 1e-5)


@pytest.mark.parametrize("rates", [X, np.ones(3)], ids=["unlike", "alike"])
def test_a_callback_that_has_changed_is_refused(rates):
    def total(rates):
        model, total = Decay(rates), 0
        for model.phase in range(2):
            total += last_of(model)
        return total

    with pytest.raises(gb.BridgeError, match="no longer gives"):
        grad(total, rates)


@pytest.mark.parametrize("closed_over", [True, False])
def test_parameters_in_a_buffer_that_a_loop_fills_again(closed_over):
    def last(k):
        p, y = np.zeros(2), [1.0]
        rate, args = (lambda t, y, q=None: -(p if closed_over else q)[0] * y), (p,)
        for p[0] in k[:2]:
            y = integrate.solve_ivp(rate, (0, 1), y, args=args, rtol=1e-5).y[:, -1]
        return y[0]

    np.testing.assert_allclose(grad(last, X), np.exp(-3) * np.array([-1, -1, 0]), 1e-3)


def test_one_rate_serves_every_state():
    np.testing.assert_allclose(grad(lambda k: last_of(lambda t, y: k**2 * t, X), 3.0), 3)


def test_what_a_residual_stores_moves_with_the_root():
    def square(k):
        stored = {}

        def residual(u):
            stored["square"] = u * u
            return u**3 - k

        optimize.brentq(residual, 0, 9)
        return stored["square"]

    np.testing.assert_allclose(grad(square, 8.0), 1 / 3)


def test_a_residual_fills_a_buffer_that_it_closes_over():
    def total(k):
        out = np.zeros(2)

        def residual(u):
            out[0], out[1] = u[0] - k[0], u[1] ** 2 - k[1] ** 4
            return out.copy()

        return optimize.fsolve(residual, [2, 2]).sum()

    found = grad(total, X)
    assert type(found) is np.ndarray
    np.testing.assert_allclose(found, [1, 4, 0])


def test_a_steep_function_is_no_jump():
    steep = lambda k: optimize.bisect(lambda u: np.tanh(50 * (u - k)), -1e6, 1e6)  # noqa: E731
    np.testing.assert_allclose(grad(steep, 0.7), 1)


@pytest.mark.parametrize("family", [stats.lognorm, stats.weibull_min])
def test_the_edge_of_the_support_does_not_move_with_the_shape(family):
    assert grad(lambda shape: family.ppf(0, shape), 1.5) == 0


def test_a_frozen_distribution_sees_a_write_to_its_parameter():
    def log_density(x):
        mean = 2 * x
        frozen = stats.norm(mean)
        mean[0] = x[1]
        return frozen.logpdf(0)[0]

    np.testing.assert_allclose(grad(log_density, X), [0, -2, 0])


@pytest.mark.parametrize("make", [sparse.csr_array, sparse.csc_array])
def test_tocoo_shares_its_values_where_scipys_does(make):
    def total(x):
        matrix = make(np.outer(x, x))
        twins = matrix.tocoo(), matrix.tocoo(copy=False), sparse.coo_array(matrix)
        matrix.data *= x[0]
        return sum(each.sum() for each in twins)

    np.testing.assert_allclose(gb.vjp(gb.differentiable(total), X + 1)[0], total(X + 1))


@pytest.mark.parametrize("recording", [True, False])
def test_a_matvec_may_use_tensors_that_are_not_tracked(recording):
    @gb.differentiable
    def solved(x):
        return sparse_linalg.gmres(sparse_linalg.LinearOperator((3, 3), lambda v: x * v), X**2)[0]

    np.testing.assert_allclose((solved if recording else gb.no_grad()(solved))(gb.tensor(X)), X)


def test_one_array_may_serve_as_args():
    def last(k):
        return integrate.solve_ivp(lambda t, y, a, b, c: -a * b * y, (0, 1), [1], args=k).y[0, -1]

    np.testing.assert_allclose(grad(last, X), np.exp(-2) * np.array([-2, -1, 0]), 1e-2)


def test_a_callback_uses_what_an_earlier_call_cached():
    def last(k):
        cache = []

        def rate(t, y):
            if not cache:
                cache.extend([2 * k[0], k[1] * k[2]])
            return -cache[int(t > 0.5)] * y

        return last_of(rate)

    np.testing.assert_allclose(grad(last, X), np.exp(-4) * np.array([-1, -1.5, -1]), 1e-4)


def test_a_fixed_jump_is_no_reason_to_refuse_a_stiff_equation():
    """Nor is a rate that is only rounding."""

    def last(k):
        def rate(t, y):
            return [
                1e6 * (k - y[0]) + (t > 0.5),
                y[0] * (t > 0.5),
                (y[1] + 0.3) * 3 / 3 - y[1] - 0.3,
            ]

        return integrate.solve_ivp(rate, (0, 1), [k, 0, 0], "LSODA", rtol=1e-5).y[1, -1]

    np.testing.assert_allclose(grad(last, 2.0), 0.5, 1e-3)


def test_an_events_time_from_the_dense_output():
    def half_life(k):
        result = integrate.solve_ivp(lambda t, y: -k * y, (0, 1), [1], dense_output=True, **TIGHT)
        return optimize.brentq(lambda t: result.sol(t)[0] - 0.5, 0, 1)

    np.testing.assert_allclose(grad(half_life, 2.0), -np.log(2) / 4, 1e-5)


def test_a_long_filter_sums_over_its_blocks():
    x = RNG.standard_normal(40_000)
    found = grad(lambda b: signal.lfilter(b, 1, x) @ x, X)
    np.testing.assert_allclose(found, [x[k:] @ x[: len(x) - k] for k in range(3)])


def test_solvers_under_jit():
    @gb.differentiable
    def total(k):
        y = optimize.fsolve(lambda y: y * y - k, np.ones(3))
        return sparse_linalg.spsolve(sparse.diags_array(k, format="csc"), y).sum()

    found = jax.jit(jax.grad(gb.wrap(total, "numpy")))(X.astype("float32"))
    np.testing.assert_allclose(found, -0.5 * X**-1.5, 1e-4)


def test_args_may_change_after_the_solve():
    def total(k):
        scale, k = np.ones(1), k.copy()
        y = integrate.odeint(lambda y, t, k, scale: -k[0] * scale * y, 1.0, [0, 1], (k, scale))
        scale[:], k[:] = 5, 0
        return y[-1, 0]

    np.testing.assert_allclose(grad(total, X), [-np.exp(-1), 0, 0], 1e-5)


def test_forward_mode_through_solvers():
    @gb.differentiable
    def both(x):
        y = integrate.odeint(lambda y, t: -x[0] * y, x[1], [x[2], 4.0])[-1, 0]
        return y, optimize.brentq(lambda y: y * y - x[1], 0, 2)

    _, tangents = gb.jvp(both, (X,), (np.array([1.0, 10, 100]),))
    np.testing.assert_allclose(tangents, [np.exp(-1) * (-2 + 10 + 200), 5 / np.sqrt(2)], 1e-5)


def test_a_root_inside_an_ode():
    def last(k):
        def rate(t, y):
            return [-optimize.brentq(lambda z: z * z - k * y[0] ** 2, 0, 9)]

        return integrate.solve_ivp(rate, (0, 0.2), [1.0]).y[0, -1]

    np.testing.assert_allclose(grad(last, 4.0), -0.05 * np.exp(-0.4), 1e-4)


@pytest.mark.parametrize("strategy", ["none", "balanced"])
def test_a_solver_in_a_torch_model_in_float32(strategy):
    def simulate(k):
        y = integrate.odeint(lambda y, t: -k * y, np.ones(3), [0, 1])[-1]
        return sparse_linalg.spsolve(sparse.diags_array(k, format="csc"), y)

    k = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    with gb.checkpointing(strategy):
        gb.wrap(gb.differentiable(simulate), "numpy")(k).sum().backward()
    np.testing.assert_allclose(k.grad, -np.exp(-X) * (1 / X + 1 / X**2), 1e-4)


def test_float32_stays_float32():
    @gb.differentiable
    def outputs(a):
        solved = linalg.cho_solve(linalg.cho_factor(a), a[0]), sparse.csr_array(a) @ a[0]
        return *solved, linalg.expm(a), ndimage.gaussian_filter(a, 1), signal.convolve(a, a)

    a = np.eye(2, dtype="float32") + 1
    with gb.amp.autocast("float16"):
        values, pull = gb.vjp(outputs, a)
    assert {each.dtype.name for each in (*values, *pull(values))} == {"float32"}


def test_a_factor_that_was_written_to_is_no_longer_the_matrixs():
    @gb.differentiable
    def solved(a):
        factor = linalg.cho_factor(a, overwrite_a=False)
        factor[0][0, 1] *= 2
        return linalg.cho_solve(factor, X)

    gb.check_grads(solved, (np.diag(X) + 0.5,))


def test_constants_may_change_after_the_call():
    def total(x):
        matrix, dense, taps = sparse.csr_array(np.diag(X)), np.diag(X), X.copy()
        parts = matrix @ x, linalg.solve_triangular(dense, x), ndimage.convolve1d(x, taps[:1])
        matrix.data[:], dense[:], taps[:] = 7, 7, 7
        return sum(map(np.sum, parts))

    np.testing.assert_allclose(grad(total, X), X + 1 / X + 1)


def test_overwriting_is_never_done():
    def solved(a):
        a = np.asfortranarray(a * 1)
        return linalg.solve(a, X, overwrite_a=True).sum() + a[1, 1]

    np.testing.assert_allclose(grad(solved, np.diag(X)), np.diag([0, 1, 0]) - 1 / X[:, None])


def test_a_point_outside_the_support_sends_no_gradient():
    def likelihood(p):
        return np.log(stats.gamma.pdf([-1.0, 2.0], p[1], scale=p[0]) + 1).sum()

    np.testing.assert_allclose(grad(likelihood, X)[0], 0, atol=1e-12)
    assert np.isfinite(grad(likelihood, X)).all()


def test_a_sparse_matrix_is_never_dense():
    size = 20_000

    def energy(k):
        steps = sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(size + 1, size))
        matrix = (steps.T @ sparse.diags_array(k) @ steps + sparse.eye_array(size))[1:, 1:]
        return sparse_linalg.spsolve(matrix.T.tocsc(), matrix @ np.ones(size - 1)).sum()

    tracemalloc.start()
    found, peak = grad(energy, np.ones(size + 1)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # a dense one has 3,200 MB
    np.testing.assert_allclose(found, 0, atol=1e-12)


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(-1, 1)), min_size=1),
    st.sampled_from(["coo", "csr", "csc", "lil"]),
)
def test_sparse_algebra_has_the_gradient_of_dense_algebra(triplets, format):
    rows, columns, values = map(np.array, zip(*triplets, strict=True))
    weights = np.arange(16.0).reshape(4, 4)

    def algebra(a):
        return (a @ a.T - a) * a + a.T

    def of_sparse(v):
        matrix = sparse.coo_array((v, (rows, columns)), (4, 4)).asformat(format)
        return np.sum(algebra(matrix).toarray() * weights)

    v = torch.tensor(values * 1.0, requires_grad=True)
    dense = torch.zeros(4, 4, dtype=v.dtype).index_put(
        (torch.tensor(rows), torch.tensor(columns)), v, True
    )
    (algebra(dense) * torch.tensor(weights)).sum().backward()
    np.testing.assert_allclose(grad(of_sparse, values * 1.0), v.grad)


@seeded
@given(
    st.integers(1, 6),
    st.integers(1, 9),
    st.sampled_from(["reflect", "mirror", "nearest", "wrap", "constant"]),
    st.data(),
)
def test_a_filters_adjoint_is_its_transpose(size, taps, mode, data):
    origin, weights = data.draw(st.integers(-(taps // 2), (taps - 1) // 2)), RNG.random(taps)

    def filtered(x):
        return ndimage.correlate1d(x, weights, 0, mode=mode, origin=origin)

    found = gb.jacobian(gb.differentiable(filtered))(np.ones(size))
    np.testing.assert_allclose(found, filtered(np.eye(size)), atol=1e-12)


GAPS = np.array([1.0, np.nan, 2, 3, 4])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ndimage.correlate1d(x * GAPS, [1, 2]),
        lambda x: signal.convolve(GAPS, x[:2], method="direct"),
        lambda x: sparse.diags_array(x) @ GAPS,
        lambda x: distance.cdist(x[:, None] / 9, GAPS[:, None]),
        lambda x: stats.t.logcdf(GAPS, 3, x[0]) + special.i0e(x * GAPS),
    ],
)
def test_a_missing_value_that_is_left_out_sends_no_gradient(function):
    gb.check_grads(gb.differentiable(lambda x: np.nansum(function(x))), (np.arange(1.0, 6),))

"""ODEs whose rate jumps, and their events, against closed forms."""

import bisect
import functools
import math
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, interpolate, optimize, signal, stats

import gradbridge as gb

TIGHT = {"rtol": 1e-7, "atol": 1e-10}


def grad(function, *args):
    return gb.grad(gb.differentiable(function))(*args)


def last_of(rate, y0=(1.0,), span=(0, 2), **options):
    return integrate.solve_ivp(rate, span, y0, **TIGHT | options).y[0, -1]


# Each is 1 up to the time `stop`, and 0 from then to 2.
ON_UNTIL = {
    "if": lambda t, stop: 1.0 if t < stop else 0.0,
    "mask": lambda t, stop: 1 - (t >= stop),
    "twice": lambda t, stop: 2.0 * (t < stop) + 1.0 * (t >= stop) - 1,
    "chain": lambda t, stop: float(-1 < t <= stop),
    "where": lambda t, stop: np.where(np.array([t, 9]) < stop, 1, 0).sum(),
    "sign": lambda t, stop: (1 - np.sign(t - stop)) / 2,
    "abs": lambda t, stop: (1 + (stop - t) / abs(stop - t)) / 2,
    "heaviside": lambda t, stop: np.heaviside(stop - t, 0.5),
    "copysign": lambda t, stop: (1 + math.copysign(1, stop - t)) / 2,
    "math.floor": lambda t, stop: 1 - math.floor(t / stop),
    "ceil": lambda t, stop: np.ceil((stop - t) / 5),
    "round": lambda t, stop: 1 - round(t / stop / 2),
    "int": lambda t, stop: [1, 0][int(t / stop)],
    "astype": lambda t, stop: 1 - np.asarray(t / stop).astype(int),
    "floor_divide": lambda t, stop: 1 - t // stop,
    "remainder": lambda t, stop: 1 - (t - t % stop) / stop,
    "arctan2": lambda t, stop: np.arctan2(1e-9 * (stop - t), -1) / 2 / np.pi + 0.5,
    "searchsorted": lambda t, stop: 2 - np.searchsorted(np.array([-1, stop, 3]), t),
    "digitize": lambda t, stop: 2 - np.digitize(t, np.array([-1, stop, 3])),
    "bisect": lambda t, stop: 2 - bisect.bisect([-1, stop, 3], t),
    "argmax": lambda t, stop: np.argmax(np.array([t, stop])),
    "argsort": lambda t, stop: np.argsort(np.array([t, stop, 5]))[1],
    "interp": lambda t, stop: np.interp(t, [-1, stop], [1, 1], right=0),
    "previous": lambda t, stop: interpolate.interp1d([-1, stop, 3], [1, 0, 0], "previous")(t),
    "uniform": lambda t, stop: 4 * stats.uniform.pdf(t, stop - 4, 4),
    "shifted": lambda t, stop: interpolate.PPoly([[1.0, 0]], [-5, 0, 5])(t - stop),
}


@pytest.mark.parametrize("name", ON_UNTIL)
def test_each_way_to_write_a_switch(name):
    """Loose tolerances suffice, as the state is a line."""

    def level(stop):
        return last_of(lambda t, y: [ON_UNTIL[name](t, stop)], rtol=1e-3)

    np.testing.assert_allclose(grad(level, 1.3), 1, 1e-6)


@pytest.mark.parametrize("method", ["RK45", "DOP853", "Radau", "BDF", "LSODA"])
def test_a_decay_changes_its_rate(method):
    def left(p):
        def rate(p, t, y):
            return -(p[0] if t < p[2] else p[1]) * y

        return last_of(functools.partial(rate, p), method=method, rtol=1e-6)

    a, b, switch = p = np.array([0.5, 0.55, 0.8])
    expected = np.exp(-a * switch - b * (2 - switch)) * np.array([-switch, switch - 2, b - a])
    np.testing.assert_allclose(grad(left, p), expected, 2e-3)


def test_odeint_backwards_in_time():
    def level(p):
        rate = lambda y, t, p: p[0] * (t > p[1])  # noqa: E731
        return integrate.odeint(rate, 0, [2, 1.5, 0], (p,))[1:, 0] @ [10, 1]

    np.testing.assert_allclose(grad(level, np.array([3.0, 1.2])), [-5 - 0.8, 3], 1e-6)


def two_phases(p):
    """It decays at the rate p[1] down to the level p[3], and at p[2] from there."""
    return last_of(lambda t, y: -(p[1] if y[0] > p[3] else p[2]) * y, p[:1])


def two_phases_exactly(p):
    return p[3] * np.exp(-p[2] * (2 - np.log(p[0] / p[3]) / p[1]))


@settings(derandomize=True, deadline=None, max_examples=3, database=None)
@given(st.floats(1, 2), st.floats(1, 2), st.floats(0.1, 3), st.floats(0.4, 0.9))
def test_a_switch_in_the_state(start, first, second, level):
    p = np.array([start, first, second, level])
    expected = gb.grad(two_phases_exactly)(p)
    np.testing.assert_allclose(grad(two_phases, p), expected, 1e-3, 1e-5)


def test_a_step_that_ends_before_the_switch_but_has_a_stage_past_it():
    p = np.array([1, 0.72018858, 1.43642669, 0.49994791])

    def left(p):
        rate = lambda t, y: -(p[1] if y[0] > p[3] else p[2]) * y  # noqa: E731
        return integrate.solve_ivp(rate, (0, 4), p[:1]).y[0, -1]

    expected = gb.grad(lambda p: two_phases_exactly(p) * np.exp(-2 * p[2]))(p)
    np.testing.assert_allclose(grad(left, p), expected, 1e-2)


def test_forward_mode_through_a_switch():
    p, v = np.array([1.5, 1.2, 0.3, 0.6]), np.array([1.0, -2, 3, 4])
    found = gb.jvp(gb.differentiable(two_phases), (p,), (v,))[1]
    np.testing.assert_allclose(found, gb.grad(two_phases_exactly)(p) @ v, 1e-4)


def test_a_tank_stays_full():
    def level(p):
        return last_of(lambda t, y: [p[1] if y[0] < p[2] else 0.0], p[:1])

    np.testing.assert_allclose(grad(level, np.array([0.1, 2, 1.5])), [0, 0, 1], atol=1e-9)


def test_a_root_that_has_no_value_past_its_switch():
    """Torricelli's law: all that was in the tank flows out, at any rate."""

    def drained(p):
        def rate(t, y):
            flow = p[1] * math.sqrt(y[1]) if y[1] > 0 else 0.0
            return [flow, -flow]

        return last_of(rate, [0.0, p[0]], rtol=1e-5, atol=1e-8)

    np.testing.assert_allclose(grad(drained, np.array([1.0, 3])), [1, 0], atol=1e-3)


def test_a_dose_each_period():
    def total(p):
        return last_of(lambda t, y: [p[0] * (t % p[1] < p[2])], max_step=0.1, rtol=1e-4)

    np.testing.assert_allclose(grad(total, np.array([3, 0.45, 0.15])), [0.75, 0, 15], atol=1e-6)


@pytest.mark.parametrize(
    "inside", [lambda t: 5 < t < 5.5, lambda t: abs(t - 5.25) < 0.25], ids=["chain", "distance"]
)
def test_a_dose_of_zero_that_the_solver_steps_over(inside):
    def level(dose):
        return last_of(lambda t, y: -0.1 * y + (dose if inside(t) else 0.0), span=(0, 10))

    np.testing.assert_allclose(grad(level, 0.0), 10 * (np.exp(-0.45) - np.exp(-0.5)), 1e-5)


def test_switches_that_fall_together():
    def total(p):
        return last_of(lambda t, y: [2.0 * (t < p[0]) + 2.0 * (t >= p[1]) + 5.0 * (t < 1)])

    np.testing.assert_allclose(grad(total, np.ones(2)), [2, -2])
    each = grad(lambda p: last_of(lambda t, y: [np.arange(3.0) @ (t < p)]), np.ones(3))
    np.testing.assert_allclose(each, [0, 1, 2])


def test_one_time_that_ends_a_phase_and_starts_the_next():
    def total(switch):
        starts, ends = np.array([0, switch]), np.array([switch, 3])
        return last_of(lambda t, y: [np.select(list((starts <= t) & (t < ends)), [3.0, 1.0])])

    np.testing.assert_allclose(grad(total, 1.3), 2)


@pytest.mark.parametrize("inside", [lambda t, x: t < x, lambda t, x: t <= x], ids=["<", "<="])
def test_a_solve_that_starts_or_ends_on_its_switch(inside):
    def total(x):
        rate = lambda t, y: [3.0 if inside(t, x) else 1.0]  # noqa: E731
        return last_of(rate, [last_of(rate, span=(0, x))], (x, 2))

    np.testing.assert_allclose(grad(total, 1.3), 2, 1e-6)


def test_a_switch_inside_a_root():
    def level(stop):
        return last_of(lambda t, y: [optimize.brentq(lambda z: z - (t < stop), -1, 2)], rtol=1e-3)

    np.testing.assert_allclose(grad(level, 1.3), 1, 1e-6)


def test_comparisons_of_rounding_errors_do_not_hide_a_switch():
    def level(stop):
        def rate(t, y):
            noise = (y[0] + 0.3) * 3 / 3 - y[0] - 0.3
            return [np.where(noise > 0, noise, 0) + 1 + (t < stop)]

        return last_of(rate, rtol=1e-3)

    np.testing.assert_allclose(grad(level, 1.3), 1, 1e-6)


def test_a_callback_that_needs_a_float_for_the_time():
    def level(k):
        return last_of(lambda t, y: [k * float.as_integer_ratio(t)[1] ** 0 * (y[0] < 9)])

    np.testing.assert_allclose(grad(level, 1.3), 2)


@pytest.mark.parametrize(
    "schedule",
    [
        interpolate.interp1d([0, 0.7, 3], [1, -1, 0], "previous"),
        lambda t: signal.square(t, 0.35 / np.pi),
    ],
    ids=["with a rule", "without"],
)
def test_a_schedule_of_constants_needs_no_term(schedule):
    np.testing.assert_allclose(
        grad(lambda k: last_of(lambda t, y: [k * schedule(t)]), 2.0), -0.6, 1e-4
    )


def test_a_solve_of_constants_makes_only_scipys_calls():
    def calls(x):
        times = []
        result = integrate.solve_ivp(lambda t, y: times.append(t) or -y * (t < 1), (0, 2), [1.0])
        return x * (len(times) - result.nfev)

    assert grad(calls, 1.0) == 0


def fall(p, terminal=True, **options):
    """From the height p[0], with the gravity p[1], to the floor at p[2]."""

    def floor(t, y):
        return y[0] - p[2]

    floor.terminal = terminal
    rate = lambda t, y: [y[1], -p[1]]  # noqa: E731
    return integrate.solve_ivp(rate, (0, 9), [p[0], 0], events=[lambda t, y: 1, floor], **options)


FALL = np.array([10, 9.8, 1.5])


def time_of_fall(p):
    return np.sqrt(2 * (p[0] - p[2]) / p[1])


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (lambda p: fall(p).t[-1], time_of_fall),
        (lambda p: fall(p).y[:, -1] @ [5, 1], lambda p: 5 * p[2] - p[1] * time_of_fall(p)),
        (lambda p: fall(p, False).t_events[1][0], time_of_fall),
        (lambda p: fall(p, False).y_events[1][0, 1], lambda p: -p[1] * time_of_fall(p)),
        (lambda p: fall(p, t_eval=[1, 5]).y[0].sum(), lambda p: p[0] - p[1] / 2),
        (lambda p: fall(p, dense_output=True).sol(1)[1], lambda p: -p[1]),
    ],
)
def test_events(found, expected):
    np.testing.assert_allclose(grad(found, FALL), gb.grad(expected)(FALL), 1e-6, 1e-9)


def test_a_ball_bounces():
    def height(p):
        first = fall(p)
        start, state = first.t[-1], first.y[:, -1] * [1, -0.8]
        return last_of(lambda t, y: [y[1], -p[1]], state, (start, 2))

    def exactly(p):
        time = time_of_fall(p)
        return p[2] + 0.8 * p[1] * time * (2 - time) - p[1] * (2 - time) ** 2 / 2

    np.testing.assert_allclose(grad(height, FALL), gb.grad(exactly)(FALL), 1e-6)
    pushed = gb.jvp(gb.differentiable(height), (FALL,), (np.ones(3),))[1]
    np.testing.assert_allclose(pushed, gb.grad(exactly)(FALL).sum(), 1e-6)


@pytest.mark.parametrize(
    "event", [lambda t, y, p: y[0] - p[1], lambda t, y, p: 1.0 if y[0] < p[1] else -1.0]
)
@pytest.mark.parametrize("then", [2.0, 0.5])
def test_an_event_that_compares_or_comes_with_a_switch(event, then):
    def time_to_fill(p):
        def full(t, y):
            return event(t, y, p)

        full.terminal = True
        rate = lambda t, y: [p[0] if y[0] < p[1] else then]  # noqa: E731
        return integrate.solve_ivp(rate, (0, 5), [0.0], events=full, **TIGHT).t[-1]

    np.testing.assert_allclose(grad(time_to_fill, np.array([2.0, 3])), [-0.75, 0.5], 1e-4)


def test_an_event_without_a_derivative_matters_only_if_it_is_used():
    def solve(k):
        return integrate.solve_ivp(lambda t, y: [k * t], (0, 1), [0.0], events=lambda t, y: y[0])

    np.testing.assert_allclose(grad(lambda k: solve(k).y[0, -1], 2.0), 0.5)
    with pytest.raises(gb.BridgeError, match="touches zero"):
        grad(lambda k: solve(k).t_events[0][0], 2.0)


def test_what_a_callback_stores_is_refused_after_an_event_too():
    def flux(k):
        tank = types.SimpleNamespace()

        def rate(t, y):
            tank.flux = k - y
            return tank.flux

        integrate.solve_ivp(rate, (0, 1), [0.0], events=lambda t, y: y[0] - 0.5)
        return tank.flux[0]

    with pytest.raises(gb.BridgeError, match="stored"):
        grad(flux, 2.0)


def test_a_root_at_a_kink_is_no_jump():
    def root(k):
        return optimize.bisect(lambda x: (x - k) * (2 if x < k else 1), 0, 1)

    np.testing.assert_allclose(grad(root, 0.3), 1)


STEP = gb.primitive(np.sign, lambda grad, out, x: 0 * grad)


def hidden(jump, time):
    """A rate whose smooth change over a step is far larger than its jump."""
    return lambda t, y: (np.cos(t) - y) * (1 + jump(t - 0.73 * time))


@pytest.mark.parametrize(
    "jump",
    [
        lambda v: 1e-3 * v / np.sqrt(v * v) + 50 * np.maximum(v - 0.02, 0),
        lambda v: 1e-3 * STEP(v) + 50 * np.maximum(v - 0.02, 0),
    ],
)
def test_a_jump_without_a_comparison_is_refused_beside_a_kink(jump):
    with pytest.raises(gb.BridgeError, match="no comparison"):
        grad(lambda k: last_of(hidden(jump, k), span=(0, 1), rtol=1e-3), 1.0)


@pytest.mark.parametrize(
    ("rate", "tolerance"),
    [
        (lambda t, y, k: -k * y.astype("float32"), 2e-4),
        (lambda t, y, k: -k * (y.astype("float32") + 900 - 900), 1e-3),
        (lambda t, y, k: -k * y * y / abs(y.astype("float32")), 2e-4),
        (lambda t, y, k: (-k * y).astype("float16"), 3e-3),
    ],
)
def test_a_rate_in_less_precision(rate, tolerance):
    for decay in (
        lambda k: last_of(rate, span=(0, 0.1), args=(k,)),
        lambda k: last_of(lambda t, y: rate(t, y, k), span=(0, 0.1)),
    ):
        np.testing.assert_allclose(grad(decay, 0.7), -0.1 * np.exp(-0.07), tolerance)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda k: last_of(lambda t, y: [-k * np.sign(y[0])], rtol=1e-2, atol=1e-2), "chatters"),
        (lambda k: last_of(lambda t, y: [1.0 * np.isclose(t, k, atol=0.5)]), "np.isclose changes"),
        (lambda k: last_of(lambda t, y: [(t - k) / np.sqrt((t - k) ** 2)]), "no comparison"),
        (lambda k: last_of(hidden(lambda v: 2e-2 * v / np.sqrt(v * v), k)), "no comparison"),
        (lambda k: last_of(hidden(lambda v: 1e-3 * v / np.sqrt(v * v), k)), "no comparison"),
        (lambda k: last_of(hidden(lambda v: 1e-3 * np.arctan(1 / v), k)), "no comparison"),
        (lambda k: last_of(hidden(lambda v: 1e-3 * np.log(1j * v - 1).imag, k)), "no comparison"),
        (lambda k: optimize.brentq(lambda x: x - 1 + 1e-7 * np.sign(x - k), 0, 3), "jumps past"),
    ],
)
def test_refused(function, words):
    with pytest.raises(gb.BridgeError, match=words):
        grad(function, 1.0)


RAMPS = {"tanh": np.tanh, "clip": lambda v: np.clip(v, -1, 1)}


@pytest.mark.parametrize("ramp", RAMPS)
@pytest.mark.parametrize(("steepness", "method"), [(1e2, "RK45"), (1e6, "RK45"), (1e4, "LSODA")])
def test_a_steep_change_at_the_default_tolerances(ramp, steepness, method):
    def end(rate):
        return integrate.solve_ivp(rate, (0, 1), [0.0], method).y[0, -1]

    def in_time(k):
        return end(lambda t, y: [2 + 0.1 * RAMPS[ramp](steepness * (t - k))])

    def in_the_state(k):  # it rises by 3 until it is k, and then by 1
        return end(lambda t, y: 2 - RAMPS[ramp](steepness * (y - k)))

    np.testing.assert_allclose(grad(in_time, 0.43), -0.2, 1e-3)
    np.testing.assert_allclose(grad(in_the_state, 1.3), 2 / 3, 1e-2)


def test_a_loose_solve_gives_the_gradient_of_the_exact_solution():
    def prey(k, **options):
        def rate(t, y):
            return [k * y[0] - y[0] * y[1], y[0] * y[1] - 3 * y[1]]

        return integrate.solve_ivp(rate, (0, 10), [10.0, 5.0], **options).y[0, -1]

    expected = (prey(1.1 + 1e-5, rtol=1e-10) - prey(1.1 - 1e-5, rtol=1e-10)) / 2e-5
    np.testing.assert_allclose(grad(prey, 1.1), expected, 1e-3)

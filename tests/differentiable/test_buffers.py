"""A plain array that is filled with tracked values: who else can see it, and what they find."""

import _thread
import contextlib
import ctypes
import dataclasses
import functools
import itertools
import math
import operator
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from plain_call import X, assert_right, central_differences
from scipy import interpolate

import gradbridge as gb

WORKSPACE = np.zeros(3)


def uses_the_workspace(x):
    WORKSPACE[:] = x * x
    return WORKSPACE.sum()


class Tank:
    def __init__(self):
        self.level = np.ones(3)

    def reset(self):
        self.level[:] = 1

    @gb.differentiable
    def step(self, x):
        self.level *= x

    @gb.differentiable
    def run(self, x):
        self.reset()
        self.step(x)
        self.step(x)
        return self.level.sum()


def test_a_global_workspace_ends_as_the_plain_call_leaves_it():
    for _ in range(2):
        assert_allclose(gb.grad(gb.differentiable(uses_the_workspace))(X), 2 * X)
        assert type(WORKSPACE) is np.ndarray and WORKSPACE.flags.writeable
        assert_array_equal(WORKSPACE, X * X)


def test_so_does_an_objects_state_when_the_caller_only_returns():
    tank = Tank()
    for _ in range(2):
        assert_allclose(gb.grad(lambda x: 2 * tank.run(x))(X), 4 * X)
        assert type(tank.level) is np.ndarray
        assert_array_equal(tank.level, X * X)


def test_a_caller_that_reads_the_state_finds_its_gradient():
    def loss(x):
        tank = Tank()
        for _ in range(3):
            tank.step(x)
        return tank.level.sum()

    assert_allclose(gb.grad(loss)(X), 3 * X**2)
    tank, leaf = Tank(), gb.tensor(X, requires_grad=True)
    tank.step(leaf)
    (tank.level**2).sum().backward()
    assert_allclose(leaf.grad, 2 * X)


def diffuse(u, k):
    u[1:-1] += 0.1 * k * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


@pytest.mark.parametrize(
    ("each_step", "outermost"),
    [
        (lambda fn: fn, gb.differentiable),
        (gb.checkpoint, gb.differentiable),
        (gb.checkpoint, lambda fn: fn),
    ],
)
def test_time_steps_from_a_plain_start(each_step, outermost):
    def loss(x, step=diffuse):
        start = np.arange(5.0) ** 2
        u = start
        for _ in range(3):
            u = step(u, x)
        return (u**2).sum()

    grad = gb.grad(outermost(loss))(X, each_step(gb.differentiable(diffuse)))
    assert_allclose(grad, central_differences(loss), rtol=1e-6)


@dataclasses.dataclass
class State:
    u: np.ndarray


def squares(x):
    u = np.zeros(3)
    u[:] = x * x
    return u


def fills_its_argument(t, u):
    u[0] = t * u[1]
    return (u**2).sum()


@pytest.mark.parametrize(
    ("inside", "by_hand"),
    [
        (lambda u: gb.grad(lambda v: squares(v) @ v)(u), lambda u: 3 * u**2),
        (lambda u: gb.grad(lambda s: squares(s.u).sum())(State(u)).u, lambda u: 2 * u),
        (lambda u: gb.grad(fills_its_argument)(u[2], u), lambda u: 2 * u[2] * u[1] ** 2),
        (lambda u: gb.jacobian(squares)(u), lambda u: 2 * u),
        (lambda u: gb.hessian(lambda v: squares(v) @ v)(u), lambda u: 6 * u),
        (lambda u: gb.jvp(squares, (u,), (u,))[1], lambda u: 2 * u**2),
        (lambda u: gb.vjp(squares, u)[1](u)[0], lambda u: 2 * u**2),
        (lambda u: gb.checkpoint(squares)(u), lambda u: u**2),
        (lambda u: gb.checkpoint(lambda s: squares(s["at"].u))({"at": State(u)}), lambda u: u**2),
    ],
)
def test_a_buffer_is_passed_to_a_transform(inside, by_hand):
    def loss(x, transform=by_hand):
        result = transform(u := squares(x))
        u[0] = x[1]  # which what the transform has kept must not see
        return np.sum(np.sin(result)) * u.sum()

    value, grad = gb.value_and_grad(gb.differentiable(loss))(X, inside)
    assert_allclose(value, loss(X))
    assert_allclose(grad, central_differences(loss), rtol=1e-6)


def test_caches_keep_plain_arrays():
    cache = {}

    @functools.cache
    def weights(n):
        return np.linspace(1, 2, n)

    def loss(x):
        grid = cache.setdefault("grid", np.zeros(3) + 2)
        cache["like"] = np.ones_like(x)
        return (weights(3) * grid * x).sum()

    assert_right(loss)
    assert {type(each) for each in (*cache.values(), weights(3))} == {np.ndarray}


def fill(u, x):
    u[:] = x * x
    return u.sum()


def test_no_tracked_write_reaches_a_raw_argument():
    u = np.ones(3)
    assert_allclose(gb.grad(gb.differentiable(fill), 1)(u, X), 2 * X)
    gb.differentiable(fill)(u, leaf := gb.tensor(X, requires_grad=True)).backward()
    assert_allclose(leaf.grad, 2 * X)
    assert u.tolist() == [1, 1, 1] and u.flags.writeable


def test_writes_to_a_tensor_are_passed_on():
    def loss(x):
        u = x * 0
        gb.differentiable(fill)(u, x)
        return u.sum()

    assert_allclose(gb.grad(loss)(X), 2 * X)
    u = gb.tensor(np.ones(3))
    gb.differentiable(fill)(u, gb.tensor(X, requires_grad=True))
    assert_allclose(u.tolist(), X * X)


def test_edits_to_a_list_or_dict_argument_reach_the_caller():
    @gb.differentiable
    def step(state):
        state["history"].append(state["u"] * 2)
        state["count"] += 1

    history = [leaf := gb.tensor(X, requires_grad=True)]
    step(state := {"u": leaf, "history": history, "count": 0})
    assert state["count"] == 1 and state["u"] is leaf and state["history"] is history
    assert history[0] is leaf and history[1].requires_grad


def reads_its_own_array(x):
    u = np.zeros(3)
    gb.differentiable(fill)(u, x)
    return x[u > 1].sum()


def reads_a_global(x):
    gb.differentiable(uses_the_workspace)(x)
    return WORKSPACE.sum()


def reads_it_in_the_same_expression(x):
    u = np.zeros(3)
    return np.sum(u * gb.differentiable(fill)(u, x))


def passes_a_plain_array(x):
    return gb.differentiable(fill)(np.zeros(3), x)


def checkpoints_a_write(x):
    u = np.zeros(3)
    gb.checkpoint(gb.differentiable(lambda y: fill(u, y)))(x)
    return u.sum()


@pytest.mark.parametrize(
    "caller",
    [
        reads_its_own_array,
        reads_a_global,
        reads_it_in_the_same_expression,
        passes_a_plain_array,
        checkpoints_a_write,
    ],
)
def test_a_caller_that_would_read_a_plain_alias_is_refused(caller):
    with pytest.raises(gb.BridgeError, match=r"outlives.*Put gb\.differentiable on"):
        gb.grad(caller)(X)
    assert not np.isnan(WORKSPACE).any() and WORKSPACE.flags.writeable


def test_so_is_a_global_workspace_outside_any_transform():
    with pytest.raises(gb.BridgeError, match="outlives"):
        gb.differentiable(uses_the_workspace)(gb.tensor(X, requires_grad=True))


def test_a_result_holds_tensors_wherever_it_holds_buffers():
    @gb.differentiable
    def make(x):
        tank, u = Tank(), np.zeros(3)
        tank.level[:], u[:] = x, x
        tank.itself = tank
        return {"tank": tank, "views": (u[:1], [u])}, lambda: u

    made, later = make(leaf := gb.tensor(X, requires_grad=True))
    (made["tank"].level + made["views"][0] + made["views"][1][0] + later()).sum().backward()
    assert leaf.grad.tolist() == [6, 3, 3]


@pytest.mark.parametrize(
    "use",
    [
        lambda u: functools.partial(operator.getitem, memoryview(u), 0),
        lambda u: functools.partial(interpolate.interp1d(X, u, copy=False, assume_sorted=True), 1),
        lambda u: functools.partial(eval("lambda state: state.u.sum()"), State(u)),
        lambda u: functools.partial(pickle.dumps, State(u)),
        lambda u: np.broadcast(u).__next__,
        lambda u: functools.partial(sum, iter(u)),
        lambda u: eval("lambda u: (each for each in u)")(u).__next__,
    ],
)
def test_code_that_is_not_followed_cannot_read_a_buffer(use):
    def loss(x, later):
        u[:] = x
        return later() * x.sum()

    with pytest.raises(gb.BridgeError, match=r"cannot follow.*rules=\{"):
        gb.grad(gb.differentiable(loss))(X, use(u := np.zeros(3)))


def test_nor_one_that_its_own_callee_fills():
    scope = {"np": np, "fill": fill}
    exec("def loss(x):\n    u = np.zeros(3)\n    fill(u, x)\n    return u.sum() + x[0]", scope)
    with pytest.raises(gb.BridgeError, match="cannot follow loss"):
        gb.grad(gb.differentiable(scope["loss"]))(X)


def test_nor_a_global_one_by_a_method():
    class Reader:
        def total(self):
            return WORKSPACE.sum()

    def loss(x, total=eval("lambda reader: reader.total()")):  # noqa: B008
        return uses_the_workspace(x) + total(Reader())

    with pytest.raises(gb.BridgeError, match="known to other code"):
        gb.grad(gb.differentiable(loss))(X)


def test_a_thread_that_is_not_given_the_call_still_sees_the_gradient():
    def loss(x):
        u, found, done = squares(x), [], threading.Event()
        _thread.start_new_thread(lambda: (found.append(u.sum()), done.set()), ())
        assert done.wait(30)
        return found[0]

    assert_right(loss)


def test_an_interrupt_at_any_point_leaves_the_array_as_a_plain_call_might():
    slope = gb.grad(gb.differentiable(uses_the_workspace))
    slope(X)
    for point in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, arg, events=events, point=point):
            if event in ("call", "c_return") and next(events) == point:
                raise KeyboardInterrupt

        with mock.patch("sys.unraisablehook"), contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            try:
                slope(X)
            finally:
                sys.setprofile(None)
        assert WORKSPACE.flags.writeable and np.array_equal(WORKSPACE, X * X)
        if point % 10 == 0:
            assert_allclose(gb.grad(gb.differentiable(lambda x: x @ WORKSPACE))(X), X * X)
        if next(events) <= point:
            break


def test_nor_through_its_data():
    with pytest.raises(gb.BridgeError, match="data has no derivative"):
        gb.grad(gb.differentiable(lambda x: np.asarray(squares(x).data) @ x))(X)


def test_nor_written():
    def loss(x):
        u = np.zeros(3)
        window = memoryview(u)
        u[:] = x
        window[0] = 5.0
        return u.sum()

    with pytest.raises(gb.BridgeError, match="cannot follow"):
        gb.grad(gb.differentiable(loss))(X)


def test_an_error_leaves_plain_arrays_usable():
    def fails(x):
        uses_the_workspace(x)
        raise KeyError

    with pytest.raises(KeyError):
        gb.grad(gb.differentiable(fails))(X)
    assert WORKSPACE.flags.writeable and np.array_equal(WORKSPACE, X * X)


@pytest.mark.parametrize(
    ("array", "error", "words"),
    [
        (np.broadcast_to(0.0, 3), ValueError, "read-only"),
        (np.frombuffer(bytearray(24)), gb.BridgeError, "memory of a memoryview"),
        (np.zeros(3, "f8,f8"), gb.BridgeError, "structured"),
        (np.zeros(3, "f8,f8")["f0"], gb.BridgeError, "cannot hold"),
    ],
)
def test_arrays_that_cannot_be_buffers(array, error, words):
    with pytest.raises(error, match=words):
        gb.grad(gb.differentiable(fill), 1)(array, X)


def test_threads_have_buffers_of_their_own():
    meeting, grads = threading.Barrier(4, timeout=30), {}

    @gb.differentiable
    def loss(x, power):
        u = np.ones(3)
        for _ in range(power):
            u *= x
            meeting.wait() if _ == 0 else None
        return u.sum()

    def work(power):
        grads[power] = gb.grad(loss)(X, power)

    threads = [threading.Thread(target=work, args=(power,)) for power in range(1, 5)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    for power in range(1, 5):
        assert_allclose(grads[power], power * X ** (power - 1))


VIEWS = [
    lambda u: u,
    lambda u: u.T,
    lambda u: u[::-1],
    lambda u: u[:, ::-1].T,
    lambda u: u.reshape(9).reshape(3, 3),
    lambda u: u.copy(),
    lambda u: np.asarray(u),
    lambda u: np.array([u[2], u[0], u[1]]),
    lambda u: np.ascontiguousarray(u),
    lambda u: 0.5 * u,
]
KEYS = [..., 1, (0, 2), (slice(None), 1), ([2, 0], [1, 1]), np.eye(3, dtype=bool), np.s_[1:, :2]]
STEPS = st.tuples(
    st.sampled_from(["view", "set", "add", "scale", "out", "constant"]),
    st.integers(0, 20),
    st.integers(0, 20),
    st.integers(0, 69),
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(STEPS, max_size=10))
def test_random_programs_over_plain_arrays_and_their_views(steps):
    def program(x):
        arrays = [np.linspace(0, 1, 9).reshape(3, 3), np.ones((3, 3), order="F"), np.outer(x, X)]
        for step, one, other, choice in steps:
            target, source = arrays[one % len(arrays)], arrays[other % len(arrays)]
            key = KEYS[choice % len(KEYS)]
            if step == "view":
                arrays.append(VIEWS[choice % len(VIEWS)](target))
            elif step == "set":
                target[key] = source[key] * x[choice % 3]
            elif step == "add":
                target[key] += source[key]
            elif step == "scale":
                target *= np.cos(source)
            elif step == "out":
                np.add(target, np.sin(source), out=target)
            else:
                target[key] = 0.25
        return sum(np.sum(each * np.arange(9).reshape(3, 3)) for each in arrays)

    assert_right(program)


def in_a_thread(task):
    thread = threading.Thread(target=task)
    thread.start()
    thread.join()


def in_a_pool(task):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(task)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("run", [in_a_thread, in_a_pool])
def test_a_refusal_in_a_thread_is_not_lost(run):
    def loss(x):
        squares = np.zeros(3)

        def fill():
            squares[:] = x**2

        run(fill)
        return squares.sum() + x.sum()

    with pytest.raises(gb.BridgeError, match="plain array"):
        gb.grad(gb.differentiable(loss))(X)


def test_a_write_through_nditer():
    def loss(x):
        with np.nditer(u := np.ones(3), op_flags=["readwrite"]) as elements:
            for index, each in enumerate(elements):
                each[...] = x[index] * x[0]
        return u.sum()

    assert_right(loss)


ITERATORS = {
    "zip": lambda u: zip(u, [1, 2, 3], strict=True),
    "enumerate": lambda u: enumerate(iterable=u),
    "map": lambda u: map(u.__getitem__, range(3)),
    "map of arrays": lambda u: map(np.sum, [u, u]),
    "filter": lambda u: filter(None, u),
    "reversed": reversed,
    "sentinel": lambda u: itertools.islice(iter(u.sum, None), 2),
    "chain": lambda u: itertools.chain.from_iterable([u, u]),
    "accumulate": lambda u: itertools.accumulate([u, u]),
    "pairwise": itertools.pairwise,
    "tee": lambda u: itertools.tee(u)[1],
}


@pytest.mark.parametrize("make", ITERATORS.values(), ids=ITERATORS)
def test_an_iterator_from_before_the_write_is_followed_or_refused(make):
    def total(x, u, iterator):
        u[:] = x * x
        return sum(np.sum(each) for each in iterator)

    assert_right(lambda x: total(x, u := np.ones(3), make(u)))
    older = make(u := np.ones(3))
    with pytest.raises(gb.BridgeError, match="Make it inside"):
        gb.grad(gb.differentiable(lambda x: total(x, u, older)))(X)


def test_an_older_iterator_over_constants_is_harmless():
    batches = itertools.cycle([X])

    def loss(x):
        assert type(zip(x, x, strict=True)) is zip
        return uses_the_workspace(x) * next(batches)[0]

    assert_right(loss)


class Reading:
    def __init__(self, u):
        self.u = u

    def __float__(self):
        return float(self.u[0])


def objects(*items):
    return np.array(items, object)


@pytest.mark.parametrize(
    "write",
    [
        lambda w, reading: operator.setitem(w, 0, reading),
        lambda w, reading: operator.setitem(w, ..., [reading, 1.0]),
        lambda w, reading: operator.setitem(w, ..., objects(reading, 1.0)),
        lambda w, reading: setattr(w, "flat", reading),
        lambda w, reading: w.fill(reading),
        lambda w, reading: w.put(0, reading),
        lambda w, reading: w.fill(math.fsum([reading, 1.0])),
        lambda w, reading: w.fill(np.fromiter([reading], float)[0]),
    ],
)
def test_an_object_that_is_converted_to_a_float_keeps_its_gradient(write):
    def loss(x):
        u, w = np.zeros(3), np.zeros(2)
        u[:] = x * x
        write(w, Reading(u))
        return w.sum()

    assert_right(loss)


@pytest.mark.parametrize(
    "reader",
    [
        lambda address: lambda: ctypes.c_double.from_address(address).value,
        lambda address: functools.partial(getattr, ctypes.c_double.from_address(address), "value"),
        lambda address: functools.partial(sum, (ctypes.c_double * 3).from_address(address)),
        lambda address: functools.partial(
            operator.getitem, ctypes.cast(address, ctypes.POINTER(ctypes.c_double)), 1
        ),
    ],
)
def test_an_address_from_before_the_write_is_refused(reader):
    read = reader(WORKSPACE.ctypes.data)
    with pytest.raises(gb.BridgeError, match="holds tracked values"):
        gb.grad(gb.differentiable(lambda x: uses_the_workspace(x) + read()))(X)

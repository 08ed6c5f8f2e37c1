"""Writes and views inside a function that gradbridge calls."""

import concurrent.futures
import copy
import inspect
import weakref

import numpy as np
import pytest
from libraries import STRATEGIES, close, numpy_memory

import gradbridge as gb

X = np.array([[0.7, -1.3, 2.1], [0.4, 1.9, -0.6], [1.1, 0.2, -1.7]])

PROGRAMS = """
    u.sort(); u[0].sort()
    u.sort(axis=0)
    u[:, ::-1][0].sort()
    u[0].partition(1)
    u[[0, 0, 2]] = x
    u[[0, 0, 2]] += x
    u[:, [2, 2]] = x[:, :2] ** 2
    u[x > 0] *= x[0, 0]
    u[x[:, 0] > 0.5, ::-1] = x[0]
    u[np.argmax(x[:, 0])] = [x[0, 0], 1.0, x[1, 1]]
    u[0], u[1] = u[1], u[0]
    u[0, 0], u[1, 1] = u[1, 1], u[0, 0]
    u[[]] = 1.0; u[3:] += x[0]
    u @= x
    u **= 2; u %= 1.5
    u.flat[::4] += x[0]
    u.T.flat[[1, -1]] = x[0, :2]; u += np.sum(u.flat) + np.abs(u.flat)[1] + u.T.flat[1]
    u.flat = x[0]
    v = u.ravel(); v.shape = (9, 1); v[2] = x[0, 0]
    np.einsum("ii->i", u)[:] += x[0]
    d = np.diag(u); u[1, 1] = x[0, 0] ** 2; u *= d
    np.fill_diagonal(u[:, :2], x[0], wrap=True)
    np.put_along_axis(u, np.argmax(x, 1)[:, None], x[:, :1], 1)
    np.put(u, [10, -20], x[0], mode="wrap"); u.put([20], x[1], "clip")
    np.maximum.at(u, ([0, 0, 1], [1, 1, 2]), x[0])
    np.subtract.at(u, [0, 0], 1.5)
    np.divide(x, np.where(x > 1, x * x, 0), out=u, where=x > 1)
    np.matmul(x, u, out=u)
    np.dot(x, x, u)
    np.add.reduce(x, out=u[0]); x.sum(1, out=u[1]); np.einsum("ij->j", x, out=u[2])
    np.clip(u, 0, x[0, 0], out=u)
    np.concatenate([x[:1], x[:2]], out=u)
    np.divmod(x, 0.9, out=(None, u))
    np.exp(np.ones(3), out=u)
    np.nan_to_num(u, copy=False)[0] = 2
    n = np.zeros_like(x, int); n[0] += 2; np.add.at(n, [1, 1], 1); m = x > 0; m[0] = 0; u *= n * m
    h = np.zeros_like(x, "f4"); h += np.round(x * 4) / 4; u *= h; assert h.dtype == "f4"
    i = np.argsort(x[0]); u[i] = x; i[:] = 0; u += u[i]
    i = np.array([0, 1]); u[i] = x[1:]; v = u[i]; i[:] = 2; u[1:] *= v
    s = t = u.sum(); t += 1; u *= s
    s = t = np.trace(u); t += 1; u *= s
    s = t = u[0] @ u[1]; t += 1; u *= s
    s = t = u[0, 0].copy(); t += 1; u *= s
    s = t = np.zeros_like(x[0, 0]); t += x[0, 1]; u *= s
    s = u[0, 0, ...]; s *= 3
    v = u[np.array(0)]; v += 1
    v = copy.copy(u); w = copy.deepcopy(u[0]); u[0] = 0; v[1] = w; u += v
    v = u[:, 0].ravel(); v[0] = 0
    for row in u: row /= np.linalg.norm(row)
    a, b = np.split(u, [1]); b += a; a *= b[1]
"""


@pytest.mark.filterwarnings("ignore:Setting the shape on a NumPy array:DeprecationWarning")
@pytest.mark.parametrize("program", inspect.cleandoc(PROGRAMS).splitlines())
def test_a_write_does_what_it_does_in_numpy(program):
    def function(x):
        u = np.sin(x)
        read = u * u  # which backward keeps
        exec(program, {"np": np, "copy": copy, "u": u, "x": x})
        return u * u + read

    close(gb.vjp(function, X)[0], function(X.copy()), 1e-13)
    gb.check_grads(function, (X,), order=2)


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        ("u[0] = x", ValueError, "broadcast|dimensions"),
        ("u[3] = 1", IndexError, "out of bounds"),
        ("u[[0, 3]] = x[:2]", IndexError, "out of bounds"),
        ("u.flat[9] = 1", IndexError, "out of bounds"),
        ("u += x[None, None] * np.ones((2, 1, 1))", ValueError, "does not fit"),
        ("u += 1j", TypeError, "does not fit"),
        ("np.add(x, 1j, out=u)", TypeError, "does not fit"),
        ("np.copyto(u, x * 1j)", TypeError, "unsafe"),
        ("np.sum(x, 0, out=u)", ValueError, "result's shape"),
        ("np.broadcast_to(u, (2, 3, 3))[0] = 1", ValueError, "read-only"),
        ("u.diagonal()[0] = 1", ValueError, "read-only"),
        ("np.add.at(np.diag(u), [0], 1)", ValueError, "read-only"),
        ("u[0, 0][...] = 1", TypeError, "scalars"),
        ("u.T.shape = 9", ValueError, "reshape"),
        ("u.imag = 1", TypeError, "imaginary"),
        ("u.resize(4)", TypeError, "np.resize"),
        ("p = np.zeros(3); p += u[0]", TypeError, r"add .*gb\.differentiable"),
        ("np.add.at(np.zeros(3), [0], u[0, 0])", TypeError, r"add\.at .*gb\.differentiable"),
        ("np.copyto(np.zeros(3), u[0])", TypeError, r"np\.copyto .*gb\.differentiable"),
    ],
)
@pytest.mark.parametrize("written", [False, True])
def test_a_write_that_fails_changes_nothing(program, error, message, written):
    def function(x):
        u = x * 2
        if written:
            u[0] = u[0] * 1
        with pytest.raises(error, match=message):
            exec(program, {"np": np, "u": u, "x": x})
        return (u * u).sum()

    value, grad = gb.value_and_grad(function)(X)
    close(np.asarray(value), 4 * (X * X).sum())
    close(grad, 8 * X)


def test_a_complex_value_in_a_real_array_warns_and_keeps_its_real_part():
    def function(x):
        with pytest.warns(np.exceptions.ComplexWarning):
            x[0] = x[1] * (2 + 3j)
        return x.sum()

    close(gb.grad(function)(np.ones(2)), [0, 3])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", ">f8"])
def test_each_dtype_keeps_its_own(dtype):
    def function(x):
        s = t = x.sum()
        t += 1
        x.T[1:] *= np.full(2, 0.5)
        x[[0, 0], 0] = x[1]
        return x.sum() + s

    x = (
        gb.convert(np.ones((2, 2)), "numpy", dtype=dtype)
        if dtype != ">f8"
        else np.ones((2, 2), dtype)
    )
    value, grad = gb.value_and_grad(function)(x)
    assert value.itemsize == grad.itemsize == x.itemsize
    close(np.asarray(value), 6.5)
    close(grad, [[1, 1.5], [2, 2]])


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "program",
    [
        "u[0] = np.sqrt(x[0]); u[0] = 0",
        "u[:1] += np.sqrt(x[0]); u = u[1:]",
        "u[[0]] = np.sqrt(x[:1]); u[0] = u[0] * 2; u[u < 1e-9] = 0",
        "u = np.sqrt(x); v = u[1:]; u[0] = 0; v[:] = x[1:]",
    ],
)
def test_a_write_that_nobody_reads_sends_no_gradient(program, order):
    def function(x):
        names = {"np": np, "x": x, "u": x * [0, 1]}
        exec(program, names)
        return (names["u"] ** 2).sum()

    derivative = gb.grad(function)
    if order == 2:
        derivative = gb.grad(lambda x: gb.grad(function)(x)[1])
    close(derivative(np.array([0.0, 3.0])), [0, 6] if order == 1 else [0, 2], 0)


def test_a_zero_gradient_is_not_taken_for_none():
    def function(x):
        x[0] = np.sqrt(x[0])
        return x[0] ** 2  # its slope is 1, and 0 would be silently wrong

    assert np.isnan(gb.grad(function)(np.zeros(1)))


def test_the_callers_arguments_never_change():
    def function(x, t, other):
        before = t
        t += 1  # a float rebinds
        x *= before * t
        other[0] = 0
        return (x * other).sum()

    for x in (np.ones(2), gb.tensor(np.ones(2)), gb.tensor(np.ones(2), requires_grad=True)):
        other = gb.tensor([5.0, 7.0])
        grads = gb.grad(function, (0, 1))(x, 2.0, other)
        close(grads[0], [0, 42])
        close(grads[1], 35)
        assert (x.tolist(), other.tolist()) == ([1, 1], [5, 7])


def test_a_write_to_overlapping_arguments_is_refused():
    def function(a, b):
        a += 1
        return (a * b).sum()

    x, tensor = np.arange(4.0), gb.tensor(np.arange(4.0))
    for pair in ((x, x), (x[1:], x[:-1]), (tensor, tensor), (tensor[1:], tensor[:-1])):
        with pytest.raises(gb.BridgeError, match="shares memory"):
            gb.grad(function, (0, 1))(*pair)
    close(gb.grad(function, (0, 1))(x[::2], x[1::2])[0], [1, 3])


def test_a_write_reaches_a_tensor_that_the_function_closes_over():
    calls, escaped = gb.tensor([0.0]), []

    def function(x):
        count = calls
        count += 1
        escaped.append(x * calls)
        return escaped[0].sum()

    close(gb.grad(function)(np.ones(2)), [1, 1])
    escaped[0][0] = 5
    assert (calls.tolist(), escaped[0].tolist()) == ([1], [5, 1])


def test_the_first_writes_to_many_arguments_compare_only_neighbours(monkeypatch):
    def function(rows):
        for row in rows:
            row[0] = 0
        return sum(row.sum() for row in rows)

    compared, shares_memory = [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *x: compared.append(x) or shares_memory(*x))
    close(np.array(gb.grad(function)(list(np.ones((50, 2))))), [[0, 1]] * 50)
    assert compared == []


def test_an_inner_call_gets_copies_and_gives_writable_results():
    def inner(y):
        y *= y
        return y.sum()

    def outer(x):
        x[0] *= 2
        slope = gb.grad(inner)(x)
        slope[1] *= x[1]
        doubled = gb.wrap(lambda y: np.add(y, y, out=y), "numpy")(x)
        doubled[0] = 0
        return (slope + doubled + x).sum()

    value, grad = gb.value_and_grad(outer)(np.array([1.0, 3.0]))
    close(np.asarray(value), 33)
    close(grad, [6, 15])


def test_a_function_that_runs_again_cannot_write_to_what_it_closes_over():
    def function(x, write):
        view = x[1:]
        x[1] *= 2

        def part(y):
            if write:
                x[0] = 0
            y[0] *= view[0] + x.T[::-1][0]
            return y * view

        return gb.checkpoint(part)(x).sum()

    close(gb.grad(function)(np.array([1.0, 3.0]), False), [72, 72])
    with pytest.raises(gb.BridgeError, match="written twice"):
        gb.grad(function)(np.ones(2), True)


def test_a_vjp_may_write_to_what_it_is_given():
    def vjp(grad, out, x, y):
        once = grad.copy()
        grad *= 2
        grad[0] = grad[0] + x[0] - y[0]
        x[...], out[...] = 0, 0
        return grad, once

    op = gb.primitive(lambda x, y: 2 * x + y, vjp)
    close(gb.grad(lambda x: gb.grad(lambda y: (op(y, y) ** 2).sum())(x).sum())(np.ones(1)), [18])


def test_what_is_written_under_no_grad_is_constant():
    def function(x):
        u = x * x
        kept, frozen = u.detach(), u.data
        with gb.no_grad():
            seen = u[1:]
            u[0] += x[1]
        u[1] *= 3
        assert (kept.tolist(), frozen.tolist(), seen.tolist()) == ([1, 4], [1, 4], [12])
        return (u * seen).sum()

    close(gb.grad(function)(np.array([1.0, 2.0])), [0, 144])


def test_a_plain_alias_cannot_go_stale():
    def function(x):
        u = np.zeros_like(x)
        alias = np.asarray(u)[1:]
        with pytest.raises(gb.BridgeError, match=r"plain array.*gb\.differentiable"):
            u[1] = x[0]
        del alias
        own = np.array(u)
        u[1] = x[0]
        return u.sum() + own.sum()

    close(gb.grad(function)(np.ones(2)), [1, 0])


def test_a_thread_that_the_function_starts_is_inside_too():
    def kick(v):
        v *= 3

    def work(row):
        speed = np.sin(row) + row * row
        kick(speed)
        row[:] = speed

    def function(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            list(pool.map(work, x))
        return x.sum()

    close(gb.grad(function)(X), 3 * (np.cos(X) + 2 * X))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_pullback_can_be_called_again(strategy):
    def function(x):
        u = np.exp(x) * 1.5
        for i in (1, 2):
            u[i] *= u[i - 1]
        return u

    with gb.checkpointing(strategy):
        value, pull = gb.vjp(function, X[0])
    for seed in np.eye(3):
        close(pull(seed)[0], (np.arange(3) <= seed.argmax()) * value[seed.argmax()])


@pytest.mark.parametrize("order", [1, 2])
def test_a_loop_over_rows_keeps_rows_and_leaves_no_cycle(order):
    def function(x):
        for i in range(1, len(x)):
            x[i] = np.sin(x[i - 1]) * x.T[:, i]
        arrays.append(weakref.ref(x._data))
        return x.sum()

    x, arrays = np.ones((100, 2000)), []
    derivative = gb.grad(function if order == 1 else lambda x: gb.grad(function)(x).sum())
    derivative(x[:2])
    with numpy_memory() as memory:
        derivative(x)
        held, peak = memory()
        assert arrays[-1]() is None
    assert held < x.nbytes / 4 and peak < 10 * order * x.nbytes


def test_second_derivatives_of_a_row_loop_make_no_array_for_each_row(monkeypatch):
    made, zeros = [], np.zeros
    monkeypatch.setattr(np, "zeros", lambda shape, **kw: made.append(shape) or zeros(shape, **kw))
    first = gb.grad(lambda x: sum((row**3).sum() for row in x))
    x = np.ones((50, 4))
    close(gb.grad(lambda x: first(x).sum())(x), 6 * x)
    assert 0 < made.count(x.shape) <= 3

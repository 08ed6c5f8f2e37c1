"""Code that is written in CuPy, against the same code in NumPy and SciPy.

Without a GPU, CuPy's real functions are given Tensors over NumPy, which shows each call's route and
the reading of its arguments. Where CuPy itself would compute, a stand-in with its name does.
"""

import functools
import inspect
import types

import cupy
import cupyx
import cupyx.scipy.fft
import cupyx.scipy.ndimage
import cupyx.scipy.sparse
import cupyx.scipy.special
import numpy as np
import pytest
import scipy
from libraries import close, read
from test_simulated_streams import simulation

import gradbridge as gb

X = np.sin(np.linspace(0.3, 9, 16)).reshape(4, 4)
PLACES = [pytest.param(np.asarray, id="route"), pytest.param(cupy.asarray, marks=pytest.mark.gpu)]


def gradient(program, xp, sp, x):
    def loss(x):
        return (abs(program(xp, sp, x) + 0.3) ** 3).sum()

    return gb.grad(gb.differentiable(loss))(x)


def agrees(program, place):
    found = gradient(program, cupy, cupyx.scipy, x := place(X))
    assert type(found) is type(x)
    np.testing.assert_allclose(read(found), gradient(program, np, scipy, X), 1e-8, 1e-10)


def stencil(xp, sp, u):
    for _ in range(3):
        new = xp.zeros_like(u)
        new[1:-1] = u[1:-1] + 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u = new
    return u


def updates(xp, sp, x):
    total = xp.ones_like(x[0])
    xp.add.at(total, [0, 1, 0, 3], x[1] * x[2])
    xp.multiply(total, x[3], total)
    xp.copyto(x[0], total)
    xp.fill_diagonal(x, total[0])
    return x


PROGRAMS = {
    "roll": lambda xp, sp, x: xp.exp(x) * xp.roll(x, 1, axis=0),
    "joining": lambda xp, sp, x: xp.concatenate([xp.pad(x, 1, "edge")[1:-1], xp.cumsum(x, 0)], 1),
    "products": lambda xp, sp, x: xp.matmul(x, xp.einsum("ij,jk->ki", x, xp.outer(x[0], x[1]))),
    "where": lambda xp, sp, x: xp.where(x > 0, xp.sqrt(abs(x)), xp.nanmax(x, axis=0)),
    "options": lambda xp, sp, x: xp.take_along_axis(x, xp.argmax(x, 1, keepdims=True), 1),
    "fft": lambda xp, sp, x: xp.fft.irfft(xp.fft.fftshift(xp.fft.rfft2(x)), n=6, norm="ortho"),
    "linalg": lambda xp, sp, x: xp.linalg.solve(x @ x.T + xp.diag(x[0] + 2), x[1]),
    "eigh": lambda xp, sp, x: xp.linalg.eigh(x + x.T)[0] * xp.linalg.norm(x, axis=0),
    "stencil": stencil,
    "updates": updates,
    "scipy.fft": lambda xp, sp, x: sp.fft.ifft(sp.fft.fft2(x), 3, axis=0) + sp.fft.dct(x)[1:],
    "special": lambda xp, sp, x: sp.special.j0(x) * sp.special.erf(x) + sp.special.softmax(x, 1),
    "logsumexp": lambda xp, sp, x: sp.special.logsumexp(x, 0) * sp.special.gammainc(2.0, x * x),
    "tracked weights": lambda xp, sp, x: sp.ndimage.convolve(x, x[:2, :3], mode="wrap"),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_cupys_functions_have_the_gradients_of_numpys(name, place):
    agrees(PROGRAMS[name], place)


def computed_by(function, original):
    """A function with the name and the signature of one of CuPy's."""

    @functools.wraps(original)
    def stand_in(*args, **kwargs):
        return function(**inspect.signature(original).bind(*args, **kwargs).arguments)

    return types.FunctionType(
        stand_in.__code__,
        {"__name__": original.__module__, "inspect": inspect},
        original.__name__,
        closure=stand_in.__closure__,
    )


def replace(monkeypatch, module, name, function):
    original = getattr(module, name)
    stand_in = computed_by(function, original)
    stand_in.__signature__ = inspect.signature(original)
    monkeypatch.setattr(module, name, stand_in)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian_filter", {"sigma": 0.8}),
        ("gaussian_filter1d", {"sigma": 0.6, "axis": 0, "order": 1, "mode": "wrap"}),
        ("uniform_filter", {"size": 3, "mode": "nearest"}),
        ("laplace", {"mode": "constant", "cval": 2.0}),
        ("sobel", {"mode": "mirror"}),
        ("correlate1d", {"weights": [1.0, -2.0, 0.5, 3.0]}),
    ],
)
def test_a_linear_filter_runs_cupys_own_function_in_both_passes(name, options, place, monkeypatch):
    calls = []
    if place is np.asarray:
        theirs = getattr(scipy.ndimage, name)
        replace(monkeypatch, cupyx.scipy.ndimage, name, lambda **x: calls.append(1) or theirs(**x))

    def program(xp, sp, x):
        made = np.asarray if xp is np else place
        given = {key: made(each) if type(each) is list else each for key, each in options.items()}
        return getattr(sp.ndimage, name)(x, **given)

    agrees(program, place)
    assert len(calls) == (2 if place is np.asarray else 0)


class HostMatrix(cupyx.scipy.sparse.csr_matrix):
    """One of CuPy's sparse matrices by its class, with SciPy's arithmetic."""

    __module__, ndim = "cupyx.scipy.sparse._base", 2

    def __init__(self, matrix):
        self.matrix = matrix

    T = property(lambda self: HostMatrix(self.matrix.T))

    def tocsr(self, copy=False):
        return HostMatrix(self.matrix.tocsr(copy))

    def __matmul__(self, other):
        return self.matrix @ other if type(other) is np.ndarray else NotImplemented


@pytest.mark.parametrize("place", PLACES)
def test_sparse_products(place):
    host = scipy.sparse.csr_matrix(np.triu(X))
    ours = HostMatrix(host) if place is np.asarray else cupyx.scipy.sparse.csr_matrix(host)

    def program(xp, sp, x):
        matrix = host if xp is np else ours
        return matrix @ x + x @ matrix + matrix.dot(x[0]) * (matrix * x[1]) + x[2] @ matrix

    agrees(program, place)
    with pytest.raises(gb.BridgeError, match="sparse matrix and a tracked value"):
        gradient(lambda xp, sp, x: ours + x, cupy, None, place(X))


def fills_a_buffer(xp, sp, x):
    out = xp.zeros((4, 4))
    assert isinstance(out, type(x))
    row = out[1]
    out[1:] = x[1:] * x[:-1]
    row += x[0]
    return out


def test_a_new_array_takes_tracked_values(monkeypatch):
    with simulation():
        zeros = lambda shape: gb.convert(np.zeros(shape), "one")  # noqa: E731
        replace(monkeypatch, cupy, "zeros", zeros)
        found = gradient(fills_a_buffer, cupy, None, gb.convert(X, "one"))
        close(gb.convert(found, "numpy"), gradient(fills_a_buffer, np, None, X))
        with gb.no_grad():
            assert type(gb.differentiable(lambda: cupy.zeros(3))()) is type(found)


def test_cupys_own_code_may_write_to_an_untracked_tensor(monkeypatch):
    replace(monkeypatch, cupy.random, "shuffle", lambda a: a.__setitem__(..., a[::-1].copy()))

    def program(xp, sp, x):
        weights = gb.xp.arange(4.0)
        before = x * weights
        xp.random.shuffle(weights)
        return before + x * x * weights

    expected = gradient(lambda xp, sp, x: x * [0, 1, 2, 3] + x * x * [3, 2, 1, 0], np, None, X)
    close(gradient(program, cupy, None, X), expected)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: cupy.unique(x), "cupy.unique has no derivative"),
        (lambda x: cupy.pad(x, 1, "mean"), "mode='mean'"),
        (lambda x: cupyx.scipy.ndimage.median_filter(x, 3), "median_filter has no derivative"),
        (lambda x: cupyx.scipy.sparse.csr_matrix(x), "csr_matrix has no derivative"),
        (lambda x: cupy.ElementwiseKernel("T x", "T y", "y = x", "mine")(x), "mine has no deriv"),
    ],
)
def test_any_other_call_is_refused_by_name(program, message):
    with pytest.raises(gb.BridgeError, match=message):
        gb.grad(gb.differentiable(lambda x: program(x).sum()))(X)


@pytest.mark.parametrize("function", [cupy.zeros_like, cupy.nancumsum])
def test_without_the_decorator_the_error_names_it(function):
    with pytest.raises(gb.BridgeError, match=r"gb\.differentiable"):
        function(gb.tensor(X, requires_grad=True))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda plain, x: plain * x, "both numpy and cupy"),
        (lambda plain, x: x - plain, "both numpy and cupy"),
        (lambda plain, x: plain @ x, "both numpy and cupy"),
        (lambda plain, x: plain.dot(x), "both numpy and cupy"),
        (lambda plain, x: plain.__iadd__(x), "plain CuPy array"),
    ],
)
def test_a_real_array_of_cupys_hands_its_operators_to_the_tape(program, message):
    """The array has no memory, so it needs no GPU. The tape's own refusal shows the route."""
    nowhere = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(0, 0, None, 0), 0)
    plain = cupy.ndarray((4, 4), float, nowhere)
    with pytest.raises(gb.BridgeError, match=message):
        gb.grad(gb.differentiable(lambda x: program(plain, x).sum()))(X)


def with_a_kernel_and_the_host(xp, sp, x):
    weights = xp.ones(4)
    if xp is np:
        weights *= 2
    else:
        assert xp.get_array_module(x) is xp and weights.get().tolist() == [1] * 4
        xp.ElementwiseKernel("", "float64 w", "w *= 2", "double")(weights)
    state = xp.asarray(X).copy()
    state += xp.array([x[0], x[1]])[0] * weights
    return state if xp is np else xp.asarray(xp.asnumpy(state))


@pytest.mark.gpu
@pytest.mark.parametrize("program", [fills_a_buffer, with_a_kernel_and_the_host])
def test_buffers_on_the_gpu(program):
    agrees(program, cupy.asarray)


@pytest.mark.gpu
def test_a_write_into_an_older_array_is_refused():
    older = cupy.zeros((4, 4))
    with pytest.raises(gb.BridgeError, match="plain CuPy array"):
        gradient(lambda xp, sp, x: older.__setitem__(0, x[0]), cupy, None, cupy.asarray(X))


@pytest.mark.gpu
def test_a_checkpoint_around_a_scattered_sum():
    cells, x = cupy.arange(1 << 20) % 7, cupy.random.default_rng(0).random(1 << 20, "float32")

    @gb.checkpoint
    def deposit(x):
        total = np.zeros_like(x[:7])
        np.add.at(total, cells, x * x)
        return total

    cupy.testing.assert_allclose(gb.grad(lambda x: deposit(x).sum())(x), 2 * x, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "int8", "uint16", "int64"])
def test_add_at_in_every_dtype(dtype):
    total, values = (gb.tensor(cupy.asarray(x)).astype(dtype) for x in ([1, 0], [3, 0, 4]))
    np.add.at(total, [0, 1, 0], values)
    assert total.tolist() == ([True, False] if dtype == "bool" else [8, 0])


@pytest.mark.gpu
def test_an_unused_element_sends_no_gradient_on_the_gpu():
    found = gb.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum())(cupy.asarray([0.0, 4.0]))
    assert found.tolist() == [0, 0.25]


@pytest.mark.gpu
def test_the_parts_of_cupyx_that_need_cudas_libraries_to_import():
    import cupyx.scipy.linalg
    import cupyx.scipy.signal  # noqa: F401

    agrees(lambda xp, sp, x: sp.signal.fftconvolve(sp.linalg.expm(x), x[:2], "same"), cupy.asarray)

"""Windows that overlap, and the layout of results, which decides whether a reshape is a view."""

import tracemalloc

import numpy as np
import pytest
from libraries import close
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import gradbridge as gb

RNG = np.random.default_rng(0)
WINDOWS = {
    "as_strided": lambda x, n: as_strided(x, (len(x) - n + 1, n), x.strides * 2),
    "sliding": sliding_window_view,
}
READS = {
    "every few": lambda frames: np.moveaxis(frames, -1, 0)[:, :: len(frames) // 3],
    "an index array": lambda frames: frames[np.array([0, 1, 1])],
    "one element": lambda frames: frames[1, 2],
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("windows", WINDOWS)
@pytest.mark.parametrize("step", [1, 2, -1])
def test_windows_cost_only_those_that_are_read(windows, read, step):
    @gb.differentiable
    def loss(x, length):
        return np.sum(READS[read](WINDOWS[windows](x[::step], length)) ** 3)

    gb.check_grads(lambda x: loss(x, 3), (RNG.normal(size=16),), order=2)
    tracemalloc.start()
    gb.grad(loss)(np.ones(8000), 1024)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6  # all the windows have 24 MB or more


@pytest.mark.parametrize("windows", WINDOWS)
def test_windows_see_later_writes_and_take_none(windows):
    @gb.differentiable
    def loss(x):
        u = x * x
        frames = WINDOWS[windows](u, 3)
        before = frames[1] * x[:3]
        u[2] = x[0]
        return np.sum(frames**2) + np.sum(before)

    gb.check_grads(loss, (RNG.normal(size=6),), order=2)
    with pytest.raises(gb.BridgeError, match="read-only"):
        gb.grad(gb.differentiable(lambda x: WINDOWS[windows](x, 3).fill(x[0])))(np.ones(6))


def test_a_leaf_stays_one_under_its_windows():
    leaf = gb.tensor(np.arange(4.0), requires_grad=True)
    sliding_window_view(leaf, 2).sum().backward()
    with gb.no_grad():
        leaf -= leaf.grad
    close(leaf.data, [-1, -1, 0, 2])


@pytest.mark.parametrize("strides", [(16, 16), (8, 16), (-16, 16), (4, 16)])
def test_strides_that_leave_the_elements_are_refused(strides):
    with pytest.raises(gb.BridgeError, match="outside its array's elements"):
        gb.grad(gb.differentiable(lambda x: as_strided(x[::2], (3, 3), strides).sum()))(np.ones(8))


@pytest.mark.parametrize(
    "call",
    [
        'np.einsum("ij,jk->ki", a, b)',
        'np.einsum("ij,jk->ik", a, b)',
        'np.einsum("ij,jk,lk->li", a, b, a, optimize=True)',
        'np.einsum("ijk,ij->kji", c, a)',
        "np.apply_along_axis(np.cumsum, 0, a)",
        "np.apply_along_axis(lambda x: np.outer(x, x), 1, c)",
        "np.block([[a, b]])",
        "np.cross(a, b)",
        "np.cross(a, b, axis=0)",
        "np.histogram2d(a[0], b[0], weights=a[1])[0]",
        "np.linspace(a, b, 4)",
        "np.linspace(a[0], b[0], 4, axis=1)",
        "np.nanquantile(c, [0.2, 0.5], axis=1)",
        "np.select([a > 0], [b])",
        "np.dot(a, 2.0)",
        "np.inner(b[0, 0], a)",
        "np.add.accumulate(c, 1)",
        "np.maximum.accumulate(a, 1)",
        "np.add.reduceat(a, [0, 2], 1)",
    ],
)
@pytest.mark.parametrize("orders", ["CCC", "FFF", "CFC", "FCF"])
def test_a_result_is_laid_out_as_numpys_is(call, orders):
    shapes = {"a": (3, 3), "b": (3, 3), "c": (3, 3, 2)}
    plain = {
        name: np.asarray(RNG.normal(size=shape), order=order)
        for (name, shape), order in zip(shapes.items(), orders, strict=True)
    }
    tracked = {name: gb.tensor(x, requires_grad=True, copy=False) for name, x in plain.items()}
    expected, found = (eval(call, {"np": np, **each}) for each in (plain, tracked))
    close(found.data, expected)
    assert np.argsort(found.data.strides).tolist() == np.argsort(expected.strides).tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mode", ["full", "same"])
@pytest.mark.parametrize("kernel", [[2.0, np.inf], [np.nan, 1.0, 3.0], [1.0, 2.0, 3.0, -np.inf]])
def test_a_convolution_keeps_an_infinity_to_its_own_outputs(kernel, mode):
    x = np.arange(1.0, 6.0)
    expected = np.convolve(x, kernel, mode)
    close(gb.vjp(lambda x: np.convolve(x, kernel, mode), x)[0], expected)
    finite = np.isfinite(expected)

    def loss(x, kernel):
        return np.convolve(x, kernel, mode)[finite].sum()

    close(gb.grad(loss)(x, kernel), gb.grad(loss)(x, np.nan_to_num(kernel, posinf=0, neginf=0)))

"""The RawKernel example. Without a GPU its Python runs, over the kernels' steps in NumPy."""

import cupy_kernel
import numpy as np
import pytest
import torch

import gradbridge as gb


def flow(grid, block, arguments):
    x, rates, end, size, columns, steps = arguments
    assert grid[0] * block[0] >= size == x.size and columns == rates.size
    for _ in range(steps):
        x = x + rates * np.sin(x) / steps
    end[...] = x


def flow_backward(grid, block, arguments):
    x, rates, grad, for_start, for_rate, _, _, steps = arguments
    by_start, by_rate = 1, 0
    for _ in range(steps):
        growth = 1 + rates * np.cos(x) / steps
        by_start, by_rate = by_start * growth, by_rate * growth + np.sin(x) / steps
        x = x + rates * np.sin(x) / steps
    for_start[...], for_rate[...] = grad * by_start, grad * by_rate


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(cupy_kernel, "cupy", np)
        monkeypatch.setattr(cupy_kernel, "KERNELS", {"flow": flow, "flow_backward": flow_backward})
    return request.param


@pytest.fixture
def layer(device):
    return gb.wrap(cupy_kernel.flow, "numpy" if device == "cpu" else "cupy", dtype="float32")


def test_the_hand_written_derivative_is_torchs(device, layer):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((7, 300), (7,))]

    def results(function):
        y = function(inputs[0].T, inputs[1], steps=16)
        return y, *torch.autograd.grad(y.square().sum(), inputs)

    expected = results(cupy_kernel.flow_in_torch)
    torch.testing.assert_close(results(layer), expected, rtol=1e-3, atol=1e-3)


def test_the_model_trains_as_it_does_in_plain_torch(device, layer):
    ours, theirs = (cupy_kernel.train(x, device, 8) for x in (layer, cupy_kernel.flow_in_torch))
    np.testing.assert_allclose(ours, theirs, rtol=1e-2)


@pytest.mark.gpu
def test_main_reports_both(capsys):
    cupy_kernel.main(steps=3)
    assert capsys.readouterr().out.count("loss") == 2

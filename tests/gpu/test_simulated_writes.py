"""Writes through the CuPy adapter, over a model of CuPy that fails on a race. No GPU runs this."""

import pytest
from libraries import close
from simulated_cuda import on_side_stream
from stirring import X, by_tape, by_torch
from test_simulated_streams import simulation

import gradbridge as gb


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_the_cupy_adapter_writes_on_the_arrays_gpu_and_stream(device, order):
    with simulation() as cuda, on_side_stream(cuda.one, int(device[-1])):
        x = gb.convert(X, "one", device=device)
        found = gb.convert(by_tape(order)(x), "numpy")
    close(found, by_torch(order), 1e-12)

"""Writes through the CuPy adapter, over a model of CuPy that fails on a race. No GPU runs this."""

import numpy as np
import pytest
from libraries import close
from simulated_cuda import on_side_stream
from stirring import X, by_tape, by_torch
from test_simulated_streams import simulation

import gradbridge as gb
from gradbridge.adapters._arrays.dtypes import numpy_dtype


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_the_cupy_adapter_writes_on_the_arrays_gpu_and_stream(device, order):
    with simulation() as cuda, on_side_stream(cuda.one, int(device[-1])):
        x = gb.convert(X, "one", device=device)
        found = gb.convert(by_tape(order)(x), "numpy")
    close(found, by_torch(order), 1e-12)


@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "int8", "uint16", "int64"])
def test_add_at_takes_the_dtypes_that_cupys_own_lacks(dtype):
    places, values = np.array([0, 1, 0, 0]), np.array([100, -3, 100, 1]).astype(numpy_dtype(dtype))
    expected = np.ones(3, values.dtype)
    np.add.at(expected, places, values)
    with simulation():
        total, given = (gb.tensor(gb.convert(x, "one")) for x in (np.ones_like(expected), values))
        np.add.at(total, places, given)
        assert gb.convert(total.data, "numpy").tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_pass_that_runs_again_with_masks_keeps_to_its_streams():
    def loss(x):
        roots = np.sqrt(x).to_device("cuda:0")
        return np.where(roots > 0, roots * 2, 0)[1:].sum()

    with simulation() as cuda, on_side_stream(cuda.one, 1), on_side_stream(cuda.one, 0):
        x = gb.convert(np.array([1.0, 0.0, 4.0]), "one", device="cuda:1")
        found = gb.convert(gb.grad(loss)(x), "numpy")
    close(found, [0, 0, 0.5])

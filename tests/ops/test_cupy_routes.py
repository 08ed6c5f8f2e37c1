"""CuPy's own functions on a Tensor."""

import cupy
import cupyx.scipy.special
import numpy as np
import pytest
from op_inputs import VALUES, make, read, tracked
from scipy import special

import gradbridge as gb


@pytest.mark.parametrize(
    "call",
    [
        "lib.exp(x)",
        "lib.add(2, x) * lib.power(x, 2)",
        "lib.where(x > 1, x, 0)",
        "lib.sum(x, 1) + lib.mean(x, axis=1) + lib.max(x, 1) * lib.var(x) + lib.prod(x)",
        "lib.dot(lib.transpose(x), lib.clip(x, 0, 1))",
        "lib.reshape(x, (3, 2)) ** 2",
        "lib.add.reduce(x)",
        "special.erf(x) + special.expit(x)",
    ],
)
def test_cupys_own_functions_hand_the_call_to_the_tensor(call):
    """CuPy does so before it looks for a GPU, so a Tensor over NumPy's array shows the route."""

    def gradient(lib, special):
        return gb.grad(lambda x: eval(call, {"lib": lib, "special": special, "x": x}).sum())

    found = gradient(cupy, cupyx.scipy.special)(VALUES["pos"])
    np.testing.assert_array_equal(found, gradient(np, special)(VALUES["pos"]))


@pytest.mark.gpu
def test_cupys_arrays_and_functions_mix_with_a_cupy_tensor():
    x, plain = tracked("cupy", [1.0, 2.0]), make("cupy", [3.0, 4.0], "float32")
    (cupy.sum(plain * cupy.square(x)) + plain @ x).backward()
    np.testing.assert_allclose(read(x.grad), [9, 20])
    with pytest.raises(gb.BridgeError, match=r"gb\.primitive"):
        plain += x


@pytest.mark.parametrize(
    "function", [cupy.nanmax, cupyx.scipy.special.j0, lambda x: cupy.exp(x, dtype=float)]
)
def test_any_other_kernel_names_primitive(function):
    with pytest.raises(gb.BridgeError, match=r"gb\.primitive"):
        function(tracked("numpy", [1.0]))

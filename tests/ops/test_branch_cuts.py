"""On a branch cut, the slope is that of the side whose value NumPy gives."""

import numpy as np
import pytest

import gradbridge as gb


@pytest.mark.parametrize("zero", [0.0, -0.0])
@pytest.mark.parametrize("at", [-2.0, 2.0])
@pytest.mark.parametrize("name", ["arcsin", "arccos", "arccosh", "arctanh", "arcsinh", "sqrt"])
def test_the_slope_along_the_cut(name, at, zero):
    def point(t):
        return np.array([complex(zero, t) if name == "arcsinh" else complex(t, zero)])

    def loss(z):
        return (getattr(np, name)(z) * (1 + 2j)).real.sum()

    grad = gb.grad(loss)(point(at))[0]
    wanted = (loss(point(at + 1e-6)) - loss(point(at - 1e-6))) / 2e-6
    np.testing.assert_allclose(grad.imag if name == "arcsinh" else grad.real, wanted, rtol=1e-6)

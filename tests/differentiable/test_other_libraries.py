"""NumPy code runs where its arguments are: buffers and constants follow the tracked values."""

import numpy as np
import pytest
import scientific_programs
import torch
import wave_inversion
from numpy.testing import assert_allclose
from plain_call import X, functions_of

import gradbridge as gb


def test_the_wave_solver_runs_in_torch():
    def misfit(speed):
        traces, last = wave_inversion.simulate(speed)
        kinds.append(type(last.detach().data))
        return np.sum(traces**2)

    kinds, speed = [], wave_inversion.true_speed()
    value, grad = gb.value_and_grad(gb.differentiable(misfit))(torch.tensor(speed))
    wanted = gb.value_and_grad(gb.differentiable(misfit))(speed)
    assert type(grad) is torch.Tensor and kinds == [torch.Tensor, np.ndarray]
    assert_allclose(value, wanted[0])
    assert_allclose(grad, wanted[1], atol=1e-12)


@pytest.mark.parametrize("program", functions_of(vars(scientific_programs)))
def test_programs_give_in_torch_what_they_give_in_numpy(program):
    both = gb.value_and_grad(gb.differentiable(program))
    (value, grad), wanted = both(torch.tensor(X)), both(X)
    assert type(grad) is torch.Tensor
    assert_allclose(value, wanted[0])
    assert_allclose(grad, wanted[1], atol=1e-9)


def test_a_buffer_that_outlives_the_call_gets_its_values_back():
    scratch = np.ones(4)
    inner = scratch[1:]

    def loss(x):
        inner[:] *= x
        return np.sum(scratch**2) if inner[0] < 1 else x.sum()

    assert_allclose(gb.grad(gb.differentiable(loss))(torch.tensor(X)), 2 * X)
    assert_allclose(scratch, [1, *X])


def test_code_that_is_not_followed_never_sees_the_stale_array():
    class Level:
        def __init__(self):
            self.u = np.zeros(1)

        def __index__(self):
            return int(self.u[0] > 0.5)

        def __hash__(self):
            return int(self.u[0] > 0.5)

        def __eq__(self, other):
            return hash(self) == other

    def loss(x):
        level = Level()
        level.u[0] = x[0]
        return [x[0], x[1] ** 2][level] * (4 - len({level, 1}))

    assert_allclose(gb.grad(gb.differentiable(loss))(torch.tensor(X)), [0, 6 * X[1], 0])


def test_elements_are_copies_as_in_numpy():
    def loss(x):
        u = np.zeros(3)
        u[:] = x**2
        u[0], u[2] = u[2], u[0]
        first, *_ = u
        kept = first
        first += 1
        u[0] = 0
        return kept + first + u @ X

    both = gb.value_and_grad(gb.differentiable(loss))
    assert_allclose(both(torch.tensor(X))[0], loss(X))
    assert_allclose(both(torch.tensor(X))[1], both(X)[1])


def test_float32_stays_float32_in_a_buffer_of_that_dtype():
    def loss(x):
        u = np.zeros(3, np.float32)
        u += x * np.float32(2)
        return np.sum(u * u)

    value, grad = gb.value_and_grad(gb.differentiable(loss))(torch.tensor(X, dtype=torch.float32))
    assert value.dtype == grad.dtype == torch.float32
    assert_allclose(grad, 8 * X, rtol=1e-6)

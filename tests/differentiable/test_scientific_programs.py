"""Whole programs get the value of the plain call, and the gradient of its central differences."""

import numpy as np
import pytest
import scientific_programs
from numpy.testing import assert_allclose
from plain_call import X, assert_right, central_differences, functions_of

import gradbridge as gb

PROGRAMS = functions_of(vars(scientific_programs))


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradient(program):
    assert_right(program)


@pytest.mark.parametrize("program", PROGRAMS)
def test_backward_from_a_leaf_under_balanced(program):
    leaf = gb.tensor(X, requires_grad=True)
    with gb.checkpointing("balanced"):
        loss = gb.differentiable(program)(leaf)
    loss.backward()
    assert_allclose(leaf.grad, gb.grad(gb.differentiable(program))(X), rtol=1e-12)
    assert np.array_equal(leaf.data, X)


@pytest.mark.parametrize("program", PROGRAMS[::4])
def test_second_derivatives(program):
    slope = gb.grad(gb.differentiable(program))
    wanted = central_differences(lambda x: slope(x)[0])
    assert_allclose(gb.grad(lambda x: slope(x)[0])(X), wanted, rtol=1e-4, atol=1e-6)

"""Python's numbers in the result of a traced call, which a trial sees only for its stand-ins."""

import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradbridge as gb

X = np.array([0.5, 2.0], "float32")


@pytest.mark.parametrize(
    "fn", [lambda x: float(x.sum()), lambda x: int(x.argmax()), lambda x: (x, float(x.sum()))]
)
def test_a_number_is_that_of_the_real_arguments(fn):
    last = jax.jit(lambda x: jax.tree.leaves(gb.wrap(fn, "numpy")(x))[-1])
    assert last(X) == jax.tree.leaves(fn(X))[-1]


def test_a_differentiable_float_has_its_gradient_under_jit():
    wrapped = gb.wrap(gb.differentiable(lambda x: math.exp(x[0])), "numpy")
    value, grad = jax.jit(jax.value_and_grad(wrapped))(X)
    assert_allclose([value, *grad], [math.exp(0.5), math.exp(0.5), 0], rtol=1e-6)

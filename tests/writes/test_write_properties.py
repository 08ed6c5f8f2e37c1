"""Random programs give NumPy's values, and the gradients of central differences."""

import os

import numpy as np
import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from write_programs import as_function, programs, run

import gradbridge as gb

EXAMPLES = 2000 if os.environ.get("GRADBRIDGE_ALL_CASES") else 120
# Shrinking takes minutes, and a program of twelve lines can be read as it is.
RANDOM = settings(max_examples=EXAMPLES, phases=[Phase.generate])


def loss_of(program):
    def loss(x):
        total = 0.0
        for index, each in enumerate(program(x)):
            weights = np.cos(index + np.arange(each.size)).reshape(each.shape)
            total = total + (np.sin(each.real) * weights + each.imag * each.real).sum()
        return total

    return loss


def direction(x):
    parts = np.random.default_rng(1).normal(size=(2, *x.shape))
    return parts[0] + 1j * parts[1] if np.iscomplexobj(x) else parts[0]


def slope(f, x, step=1e-6):
    def at(distance):
        moved = np.copy(x)
        moved += distance * direction(x)
        return f(moved)

    return (at(step) - at(-step)) / (2 * step)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@RANDOM
@given(data=st.data(), strategy=st.sampled_from(["none", "balanced"]))
def test_a_random_program(dtype, data, strategy):
    x, lines = data.draw(programs(dtype))
    note("\n".join(lines))
    before, loss = np.copy(x), loss_of(lambda x: run(lines, x))

    def along(x):
        return (np.conj(gb.grad(loss)(x)) * direction(before)).real.sum()

    with gb.checkpointing(strategy):
        values = gb.vjp(lambda x: run(lines, x), x)[0]
        first, second = along(x), gb.grad(along)(x)
    for found, expected in zip(values, run(lines, np.copy(x)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-11, strict=True)
    np.testing.assert_allclose(first, slope(loss, x), rtol=1e-5, atol=1e-6)
    second = (np.conj(second) * direction(x)).real.sum()
    np.testing.assert_allclose(second, slope(along, x), rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(x, before)


@RANDOM
@given(st.sampled_from(["float64", "complex128"]).flatmap(programs))
def test_a_random_program_with_a_plain_buffer(program):
    """Under `gb.differentiable`, `ones_like` gives a plain array."""
    x, lines = program
    note("\n".join(lines))
    loss = loss_of(as_function(lines))
    value, grad = gb.value_and_grad(gb.differentiable(loss))(x)
    np.testing.assert_allclose(value, loss(np.copy(x)), rtol=1e-11, atol=1e-11)
    along = (np.conj(grad) * direction(x)).real.sum()
    np.testing.assert_allclose(along, slope(loss, x), rtol=1e-5, atol=1e-6)

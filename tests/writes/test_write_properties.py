"""Random programs give NumPy's values, and the gradients of central differences."""

import os

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from write_programs import programs, run

import gradbridge as gb

EXAMPLES = 2000 if os.environ.get("GRADBRIDGE_ALL_CASES") else 120


def loss_of(lines):
    def loss(x):
        total = 0.0
        for index, each in enumerate(run(lines, x)):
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
@settings(max_examples=EXAMPLES)
@given(data=st.data(), strategy=st.sampled_from(["none", "balanced"]))
def test_a_random_program(dtype, data, strategy):
    x, lines = data.draw(programs(dtype))
    note("\n".join(lines))
    before, loss = np.copy(x), loss_of(lines)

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

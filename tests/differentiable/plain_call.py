"""The reference for `gb.differentiable`: the plain call, and its central differences."""

import numpy as np
from numpy.testing import assert_allclose

import gradbridge as gb

X = np.array([0.7, 1.3, 2.1])


def central_differences(fn, x=X, step=1e-6):
    return [(fn(x + d) - fn(x - d)) / (2 * step) for d in step * np.eye(len(x))]


def assert_right(fn, x=X, **options):
    value, grad = gb.value_and_grad(gb.differentiable(fn, **options))(x.copy())
    assert_allclose(value, fn(x.copy()), rtol=1e-10)
    assert_allclose(grad, central_differences(fn, x), rtol=1e-5, atol=1e-6 * (1 + abs(value)))


def functions_of(namespace):
    """The public functions that a module defines."""
    own = (x for x in namespace.values() if getattr(x, "__module__", "") == namespace["__name__"])
    return [x for x in own if x.__name__.islower() and not x.__name__.startswith(("_", "test_"))]

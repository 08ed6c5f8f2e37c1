"""The arrays that the cases name, and how they reach each library.

Every value is exact in bfloat16, so one double-precision reference serves all dtypes. Few shapes
are used, because JAX compiles for each.
"""

import ast
import zlib

import jax
import libraries
import numpy as np
import pytest
import strict_adapter
import torch
from libraries import STRICT

import gradbridge as gb

INF, NAN = np.inf, np.nan
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch-cuda")]


def _random(name, shape, low=-2.0, high=2.0):
    """Distinct odd multiples of 1/64, so that nothing ties or sits on a kink."""
    choices = np.arange(64 * low + 1, 64 * high, 2) / 64
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return rng.choice(choices, shape, replace=np.prod(shape) > len(choices))


# These get an imaginary part when the dtype is complex.
GENERIC = {
    "a": (2, 3),
    "b": (2, 3),
    "row": (3,),
    "vec": (3,),
    "col": (2, 1),
    "s": (),
    "tall": (3, 2),
    "m": (3, 3),
    "cube": (2, 3, 3),
    "line": (6,),
    "empty": (0, 3),
}
VALUES = {name: _random(name, shape) for name, shape in GENERIC.items()} | {
    "pos": _random("pos", (2, 3), 0.25, 2),
    "unit": _random("unit", (2, 3), -0.875, 0.875),
    "knots": np.array([-1.5, -0.75, -0.5, 0.25, 1.0, 1.25]),
    "ties": np.array([[0.0, 1.0, 1.0], [-1.0, 0.0, -1.0]]),
    "other": np.array([[0.0, 1.0, 2.0], [0.0, -1.0, -1.0]]),
    "holes": np.array([[2.0, 0.0, 3.0], [0.0, 1.5, 0.0]]),
    "zero": np.zeros((2, 3)),
    "far": np.array([[-49152.0, -300.0, -20.0], [20.0, 300.0, 49152.0]]),
    "gaps": np.array([[1.0, NAN, -2.0], [0.5, 3.0, NAN]]),
    "masked": np.array([[1.0, -INF, -2.0], [-INF, 3.0, 0.5]]),
    "singular": np.array([[1.0, 2.0, 0.0], [3.0, -1.0, 0.0], [0.5, 1.0, 0.0]]),
}
CONSTANTS = {
    "mask": np.array([[True, False, True], [False, False, True]]),
    "index": np.array([[2, 0, 2], [1, 1, 0]]),
}


def names_in(expression):
    """The floating arrays that an expression reads."""
    found = {x.id for x in ast.walk(ast.parse(expression)) if isinstance(x, ast.Name)}
    return sorted(found & VALUES.keys())


def host(name, dtype):
    """The values of an input. Those that are not generic stay real beside complex ones."""
    if "complex" in dtype and name in GENERIC:
        return VALUES[name] + 1j * _random(name + "j", GENERIC[name]), dtype
    return VALUES[name], {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def make(library, values, dtype=None):
    dtype = dtype or np.asarray(values).dtype.name
    if library == "cupy":
        import cupy

        return cupy.asarray(libraries.make("numpy", values, dtype))
    if library == "jax":  # jnp.array would compile for each shape
        return jax.device_put(libraries.make("numpy", values, dtype))
    if library == STRICT:  # away from its default device, so that a misplaced constant is an error
        return libraries.make(library, values, dtype).to_device(strict_adapter.DEVICES["cpu:1"])
    if library == "torch-cuda":
        return libraries.make("torch", values, dtype).cuda()
    return libraries.make(library, values, dtype)


def read(array):
    """A float64 or complex128 NumPy copy."""
    array = libraries.raw(array)
    if isinstance(array, torch.Tensor):
        array = array.cpu()
    elif type(array).__module__.startswith(STRICT):
        array = array.to_device(strict_adapter.DEVICES["cpu"])
    elif type(array).__module__.startswith("cupy"):
        array = array.get()
    return libraries.read(np.asarray(array) if np.isscalar(array) else array)


def inputs(expression, library, dtype):
    return {name: make(library, *host(name, dtype)) for name in names_in(expression)}


def leaves(result):
    return (
        [x for each in result for x in leaves(each)]
        if isinstance(result, tuple | list)
        else [result]
    )


TOLERANCES = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 5e-3,
    "bfloat16": 4e-2,
}


def assert_close(found, expected, dtype, what=""):
    found, expected = read(found), read(expected)
    assert found.shape == expected.shape, what
    scale = np.median(np.abs(expected[np.isfinite(expected)]).tolist() or [0]) + 0.25
    tolerance = TOLERANCES[dtype]
    np.testing.assert_allclose(found, expected, tolerance, tolerance * scale, err_msg=what)


def tracked(library, values, dtype="float32"):
    return gb.tensor(make(library, values, dtype), requires_grad=True)

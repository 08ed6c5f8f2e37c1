"""Five libraries behind one interface, each making, reading and differentiating by its own means.

A name with a dot, such as "tensorflow.function", is the library inside its compiler.
"""

import functools
import importlib
import types

import jax
import jax.numpy as jnp
import libraries
import mlx.core as mx
import numpy as np
import pytest
import torch

import gradbridge as gb


class Lazy:
    """A module that only the tests which use it import."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # pytest is looking round
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


tf, keras = Lazy("tensorflow"), Lazy("keras")


def cases(*rows):
    """Parameters, marked if they need TensorFlow."""
    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    marks = [[pytest.mark.tensorflow] if "tensorflow" in str(row) else [] for row in rows]
    return [pytest.param(*row, marks=mark) for row, mark in zip(rows, marks, strict=True)]


ECOSYSTEMS = ["tensorflow", "mlx"]
ALL = ["numpy", "torch", "jax", *ECOSYSTEMS]
each_ecosystem = pytest.mark.parametrize("ecosystem", cases(*ECOSYSTEMS))


def library(name):
    return name.partition(".")[0]


def make(name, values, dtype="float32"):
    if library(name) not in ECOSYSTEMS:
        return libraries.make(library(name), values, dtype)
    host = libraries.make("numpy", values, dtype)
    if library(name) == "mlx":
        return mx.array(host, getattr(mx, dtype.replace("bool", "bool_")))
    return tf.constant(host)


def library_of(array):
    package = type(libraries.raw(array)).__module__.partition(".")[0]
    return "jax" if package == "jaxlib" else package


def dtype_of(array):
    return getattr(array.dtype, "name", None) or libraries.dtype_of(array)


def read(array):
    array = libraries.raw(array)
    if library_of(array) in ECOSYSTEMS:
        plain = array.tolist() if library_of(array) == "mlx" else array.numpy()
        wide = "complex128" if "complex" in dtype_of(array) else "float64"
        return np.array(plain).astype(wide).reshape(array.shape)
    return libraries.read(np.asarray(array) if np.isscalar(array) else array)


def close(found, expected, tolerance=1e-4):
    expected = np.asarray(expected) if isinstance(expected, list | float | int) else read(expected)
    assert read(found).shape == expected.shape
    np.testing.assert_allclose(read(found), expected, rtol=tolerance, atol=tolerance)


def namespace(name):
    """The few functions that the tests are written in."""
    if library(name) == "tensorflow":
        names = {each: getattr(tf.math, each) for each in ("sin", "sqrt", "real", "imag", "conj")}
        return types.SimpleNamespace(sum=tf.reduce_sum, **names)
    return {"numpy": gb.xp, "torch": torch, "jax": jnp, "mlx": mx}[library(name)]


def compiled(name, fn):
    if "." not in name:
        return fn
    return jax.jit(fn) if library(name) == "jax" else tf.function(fn)


def gradients(name, fn, arrays, *, nested=False):
    """Of `fn(*arrays)`, for each array, by the library's own autograd and in torch's convention.

    `nested` says that they will be differentiated in their turn.
    """
    every = tuple(range(len(arrays)))
    if library(name) == "torch":
        arrays = [x if x.requires_grad else x.detach().requires_grad_() for x in arrays]
        return torch.autograd.grad(fn(*arrays), arrays, create_graph=nested, materialize_grads=True)
    if library(name) == "tensorflow":
        with tf.GradientTape() as tape:
            tape.watch(arrays)
            loss = fn(*arrays)
        return tape.gradient(loss, arrays, unconnected_gradients="zero")
    if library(name) == "jax":
        return [jnp.conj(each) for each in jax.grad(fn, every)(*arrays)]
    if library(name) == "mlx":
        return mx.grad(lambda arrays: fn(*arrays))(list(arrays))
    return gb.grad(fn, every)(*arrays)


def gradient(name, fn, values, dtype="float32"):
    """Of the sum of `fn`, at these values."""
    total = namespace(name).sum
    run = compiled(name, lambda x: gradients(name, lambda x: total(fn(x)), [x])[0])
    return run(make(name, values, dtype))


def wrapped(guest, fn, **options):
    """`fn(xp, ...)`, as a function that is written in the guest."""
    written = compiled(guest, functools.partial(fn, namespace(guest)))
    return gb.wrap(written, library(guest), **options)

"""Every host and every guest of `wrap`, behind one interface.

A test writes its function against an array namespace `xp`, and its loss against the host's. The
reference is the same pair in plain torch, with no bridge in it.
"""

import functools

import array_api_compat.torch
import jax
import jax.numpy as jnp
import numpy as np
import optree
import pytest
import torch
from libraries import make, raw, read

import gradbridge as gb

TORCH_XP = array_api_compat.torch
NAMESPACES = {"torch": TORCH_XP, "jax": jnp}


def on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


HOSTS = ["torch", "torch.func", "jax", "jax.jit", "numpy", on_gpu("cupy")]
GUESTS = ["torch", "jax", "jax.jit", "numpy", on_gpu("cupy")]
each_host = pytest.mark.parametrize("host", HOSTS)
each_guest = pytest.mark.parametrize("guest", GUESTS)


def each_route(test):
    return each_host(each_guest(test))


# One pair for each way that a call can go, for what does not depend on the pair.
each_kind_of_route = pytest.mark.parametrize(
    ("host", "guest"),
    [
        *(("torch", guest) for guest in ("torch", "jax.jit", "numpy")),
        *(("torch.func", "jax"), ("torch.func", "numpy"), ("jax", "torch")),
        *(("jax.jit", guest) for guest in ("torch", "jax", "numpy")),
        *(("numpy", guest) for guest in ("torch", "jax.jit", "numpy")),
    ],
)


def library(name):
    return name.partition(".")[0]


def namespace(name):
    return NAMESPACES.get(library(name), gb.xp)


def array(name, values, dtype="float32"):
    if name == "cupy":
        import cupy

        return cupy.asarray(make("numpy", values, dtype))
    return make(library(name), values, dtype)


def values(array):
    return read(raw(array).get() if hasattr(raw(array), "get") else array)


def wrapped(guest, fn, *, static_argnames=(), **options):
    """`fn(xp, ...)` as a wrapped function of the guest's library."""
    fn = functools.partial(fn, namespace(guest))
    if guest == "jax.jit":
        fn = jax.jit(fn, static_argnames=static_argnames)
    return gb.wrap(fn, library(guest), **options)


def evaluate(host, fn, *args):
    """`fn(*args)`, as the host runs a function without differentiating it."""
    if host == "torch.compile":
        return torch.compile(fn, fullgraph=True, backend="aot_eager")(*args)
    return jax.block_until_ready(jax.jit(fn)(*args)) if host == "jax.jit" else fn(*args)


def grad(host, loss):
    """The host's own way to the gradient of `loss` for a tree. It can be applied twice."""
    if host == "torch.func":
        return torch.func.grad(loss)
    if library(host) == "jax":
        return lambda tree: evaluate(host, jax.grad(loss), tree)
    if library(host) != "torch":
        return gb.grad(loss)

    def by_autograd(tree):
        leaves, structure = optree.tree_flatten(tree)
        nested = any(each.requires_grad for each in leaves)
        leaves = [each.clone().requires_grad_() for each in leaves]
        value = evaluate(host, loss, structure.unflatten(leaves))
        grads = torch.autograd.grad(value, leaves, create_graph=nested, materialize_grads=True)
        return structure.unflatten(grads)

    return by_autograd


def check_gradient(host, guest, fn, loss, tree, dtype="float32", *, order=1, **options):
    """Compare the gradient of `loss(xp, wrapped fn, tree)` with that of plain torch."""

    def gradient(host, fn):
        xp = namespace(host)
        first = grad(host, lambda tree: loss(xp, fn, tree))
        chosen = first if order == 1 else grad(host, lambda x: xp.sum(first(x) * x))
        return chosen(optree.tree_map(lambda each: array(host, each, dtype), tree))

    found = gradient(host, wrapped(guest, fn, **options))
    expected = gradient("torch", functools.partial(fn, TORCH_XP))

    def compare(found, expected):
        model = array(host, values(expected).real, dtype)
        assert isinstance(found, type(model)) and found.dtype == model.dtype
        expected = values(expected).conj() if library(host) == "jax" else values(expected)
        np.testing.assert_allclose(values(found), expected, rtol=2e-5, atol=2e-5, equal_nan=False)

    optree.tree_map(compare, found, expected)


def raises(match):
    """Our error, which XLA passes on as one of its own if it comes from a compiled program."""
    return pytest.raises((gb.BridgeError, jax.errors.JaxRuntimeError), match=match)


class Tally:
    """Counts even the runs whose effects `wrap` undoes, since no snapshot looks into a buffer."""

    def __init__(self):
        self.marks = bytearray()

    def add(self):
        self.marks.append(1)

    def clear(self):
        self.marks.clear()

    def __len__(self):
        return len(self.marks)


def smooth(xp, x):
    return xp.tanh(x) * x


def total(xp, f, x):
    return xp.sum(f(x))


X = np.array([0.3, -1.2, 0.8])
SLOPE = np.tanh(X) + X / np.cosh(X) ** 2
CURVATURE = 2 * (1 - X * np.tanh(X)) / np.cosh(X) ** 2

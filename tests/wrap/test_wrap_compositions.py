"""Any stack of transformations gives what it gives over the host's own function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from libraries import close, make
from wrap_routes import wrapped

STACKS = st.lists(st.sampled_from(["reverse", "forward", "batch", "share"]), min_size=2, max_size=3)


def fn(xp, a, b):
    return xp.sin(a * b) * xp.sum(xp.conj(a) * a)


def transformed(name, f, api, xp):
    """Another function of two arrays, whose result is shaped like them."""

    def stacked(x):
        return xp.stack([x, x * x])

    return {
        "reverse": lambda a, b: api.vjp(lambda a: f(a, b), a)[1](a + b)[0],
        "forward": lambda a, b: api.jvp(f, (a, b), (b, a * a))[1],
        "batch": lambda a, b: api.vmap(f)(stacked(a), stacked(b)).sum(0),
        "share": lambda a, b: api.vmap(f, (None, 0))(a, stacked(b)).sum(0),
    }[name]


@pytest.mark.parametrize(
    ("host", "guest"),
    [("torch", "numpy"), ("torch", "jax.jit"), ("jax", "torch"), ("jax", "numpy")],
)
@settings(max_examples=4)
@given(STACKS, st.booleans())
@example(["forward", "reverse"], False)
@example(["reverse", "reverse", "reverse"], True)
def test_a_stack_of_transformations(host, guest, stack, is_complex):
    api, xp = (jax, jnp) if host == "jax" else (torch.func, torch)
    values = np.array([[0.3, -0.7], [0.9, 0.4]]) + (0.2j if is_complex else 0)
    a, b = (make(host, each, "complex64" if is_complex else "float32") for each in values)

    def result(f):
        for name in stack:
            f = transformed(name, f, api, xp)
        return f(a, b)

    close(result(wrapped(guest, fn)), result(functools.partial(fn, xp)), 1e-4)

"""Every host with every guest, against the same program in plain torch."""

import concurrent.futures
import functools
import itertools

import pytest
import torch
from ecosystem_routes import (
    ALL,
    ECOSYSTEMS,
    cases,
    close,
    compiled,
    dtype_of,
    gradient,
    gradients,
    library,
    library_of,
    make,
    namespace,
    wrapped,
)

PAIRS = [
    *itertools.product(ALL, ALL),
    *(("tensorflow.function", guest) for guest in ALL),
    *itertools.product(["jax.jit"], ECOSYSTEMS),
    ("torch", "tensorflow.function"),
]
ECOSYSTEM_PAIRS = [pair for pair in PAIRS if set(map(library, pair)) & set(ECOSYSTEMS)]
each_ecosystem_pair = pytest.mark.parametrize(("host", "guest"), cases(*ECOSYSTEM_PAIRS))
VALUES = {
    "float32": ([0.5, -1.25], [2.0, 0.75]),
    "complex64": ([0.5 + 1j, -1.25 + 0.25j], [2.0 - 0.5j, 0.75 + 1.5j]),
}


def foreign(xp, pair, labels, *, power):
    """It takes and returns trees with integers and None in them, and is not holomorphic."""
    x, y = pair["x"], pair["rest"][0]
    return {"wave": xp.sin(x) * xp.conj(y), "more": (x**power * y, labels + labels), "tag": None}


def program(host, fn, dtype):
    """The outputs, the gradients of a loss, and the gradients of a function of those."""
    xp = namespace(host)
    labels = make(host, [1, 2], "int32")

    def call(x, y):
        out = fn({"x": x, "rest": [y]}, labels, power=2)
        assert out["tag"] is None
        return out["wave"], *out["more"]

    def loss(x, y):
        wave, more, _ = call(x, y)
        return xp.sum(xp.real(wave * more + x))  # `x` also goes round the wrapped function

    def slopes(x, y):
        dx, dy = gradients(host, loss, [x, y], nested=True)
        return xp.sum(xp.real(dx * y + dy * dy))

    def everything(*arrays):
        return *call(*arrays), *gradients(host, loss, arrays), *gradients(host, slopes, arrays)

    return compiled(host, everything)(*(make(host, each, dtype) for each in VALUES[dtype]))


@pytest.mark.parametrize("dtype", VALUES)
@pytest.mark.parametrize(("host", "guest"), cases(*PAIRS))
def test_values_and_first_and_second_derivatives(host, guest, dtype):
    expected = program("torch", functools.partial(foreign, torch), dtype)
    found = program(host, wrapped(guest, foreign), dtype)
    assert len(found) == 7
    for array, reference in zip(found, expected, strict=True):
        assert (library_of(array), dtype_of(array)) == (library(host), dtype_of(reference))
        close(array, reference)


@each_ecosystem_pair
def test_an_unused_output_sends_no_gradient(host, guest):
    both = wrapped(guest, lambda xp, x: (2 * x, xp.sqrt(x)))
    close(gradient(host, lambda x: both(x)[0], [0.0, 4.0]), [2, 2])


@each_ecosystem_pair
def test_an_array_that_is_passed_twice_or_not_used(host, guest):
    fn = wrapped(guest, lambda xp, x, y, unused: x * y * y)
    close(gradient(host, lambda x: fn(x, x, x) + x, [1.0, 2.0]), [4, 13])


def test_an_mlx_guests_backward_on_another_thread():
    x = torch.tensor([0.5, -1.0], requires_grad=True)
    loss = wrapped("mlx", lambda xp, x: xp.sin(x))(x).sum()
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        other.submit(loss.backward).result()
    close(x.grad, x.detach().cos())

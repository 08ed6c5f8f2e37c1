"""A NumPy or CuPy guest that writes to its arrays."""

import pytest
import torch
from libraries import close
from stirring import X, by_torch, stir
from wrap_routes import HOSTS, array, grad, namespace, values

import gradbridge as gb


def derivative(host, loss, order):
    first = grad(host, loss)
    return first if order == 1 else grad(host, lambda x: namespace(host).sum(first(x) * x))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("guest", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("host", HOSTS)
def test_a_guest_writes_under_every_host(host, guest, order):
    def guest_function(x):
        x *= 2  # the host's array must not change
        return stir(x / 2)

    wrapped, x = gb.wrap(guest_function, guest), array(host, X)
    found = derivative(host, lambda x: namespace(host).sum(wrapped(x)), order)(x)
    close(values(found), by_torch(order), 1e-4)
    close(values(wrapped(x)), stir(X), 1e-5)
    close(values(x), X, 1e-7)


def test_a_guest_writes_under_torch_compile():
    wrapped, x = gb.wrap(stir, "numpy"), torch.tensor(X, requires_grad=True)
    torch.compile(lambda x: wrapped(x).sum(), fullgraph=True, backend="aot_eager")(x).backward()
    close(x.grad, by_torch(1), 1e-12)

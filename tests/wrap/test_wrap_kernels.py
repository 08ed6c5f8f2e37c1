"""A wrapped `gb.primitive` in eager torch: one node, on lent memory."""

import numpy as np
import pytest
import torch
from libraries import close
from torch.utils.checkpoint import checkpoint

import gradbridge as gb

X = np.array([0.3, -1.2, 0.8])


def leaf(values=X):
    return torch.tensor(values, requires_grad=True)


def kernel(forward, vjp, **options):
    return gb.wrap(gb.primitive(forward, vjp, **options), "numpy")


def test_nothing_is_copied_and_there_is_one_node():
    f, x = (
        kernel(
            lambda x, n: x**n, lambda g, out, x, n: (n * x ** (n - 1) * g, None), reads="inputs"
        ),
        leaf(),
    )
    with gb.trace() as report:
        y = f(x, 3)
        y.backward(torch.ones_like(y))
    assert len(report.crossings) == 5 and not any(x.reason for x in report.crossings)
    assert [type(node).__name__ for node, _ in y.grad_fn.next_functions] == ["AccumulateGrad"]
    close(x.grad, 3 * X**2)


KERNELS = {
    "inputs": (lambda a, b: a * b * b, lambda g, out, a, b: (g * b * b, 2 * g * a * b), "inputs"),
    "output": (lambda a, b: np.exp(a - b), lambda g, out, a, b: (g * out, -g * out), "output"),
    "nothing": (lambda a, b: a - 2 * b, lambda g, out, a, b: (g, -2 * g), ()),
    "two results": (
        lambda a, b: (a * b, np.exp(a), a.argmax()),
        lambda g, out, a, b: (g[0] * b + g[1] * out[1], g[0] * a),
        ("inputs", "output"),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", [(3,), (1,)], ids=["alike", "broadcast"])
def test_every_order_with_one_forward(name, shape):
    (forward, vjp, reads), runs = KERNELS[name], []
    arguments = leaf(), leaf(np.full(shape, 0.7))

    def f(*arguments):  # a new one each time, which has not yet learnt that it needs the tape
        return kernel(lambda *x: runs.append(1) or forward(*x), vjp, reads=reads)(*arguments)

    assert torch.autograd.gradcheck(f, arguments) and torch.autograd.gradgradcheck(f, arguments)
    runs.clear()
    y = f(*arguments)
    y = (y[0] if isinstance(y, tuple) else y) ** 3
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), arguments[0], create_graph=True)
    assert len(runs) == 1


@pytest.mark.parametrize("held", [lambda x: x, lambda x: x[:]], ids=["itself", "a view"])
def test_a_buffer_that_the_kernel_reuses_is_copied(held):
    buffer = np.zeros(3)
    f = kernel(
        lambda x: held(np.multiply(x, x, out=buffer)),
        lambda g, out, x: held(np.multiply(2 * x.data, g.data, out=buffer)),
    )
    x, other = leaf(), leaf(X * 2)
    outputs = f(x), f(other)
    grads = torch.autograd.grad(sum(outputs).sum(), (x, other))
    close(torch.stack([*outputs, *grads]), [X**2, 4 * X**2, 2 * X, 4 * X])


def test_results_are_the_callers_to_write():
    x, seed = leaf(), torch.ones(3, dtype=torch.float64)
    identity = kernel(lambda x: x, lambda g, out, x: g, reads=())
    torch.autograd.grad(identity(x).add_(1), x, seed)[0].add_(1)
    close(x, X)
    close(seed, [1, 1, 1])
    kernel(np.exp, lambda g, out, x: g * out, reads="output")(x).add_(1).sum().backward()
    close(x.grad, np.exp(X))


def test_an_argument_that_is_edited_before_backward_raises():
    x = leaf() * 1
    y = kernel(np.sin, lambda g, out, x: g * np.cos(x))(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (lambda g, out, x: None, "returned nothing"),
        (lambda g, out, x: (g, g), "2 gradients for 1"),
        (lambda g, out, x: g[:2], "returned shape"),
        (lambda g, out, x: 1.0, "returned a float"),
        (lambda g, out, x: g * x, 'Add "inputs"'),
    ],
)
def test_a_wrong_vjp_gets_the_tapes_error(vjp, message):
    with pytest.raises(gb.BridgeError, match=message):
        kernel(np.sin, vjp, reads=())(leaf()).sum().backward()


def test_among_other_features():
    sine = gb.primitive(np.sin, lambda g, out, x: g * np.cos(x))
    f, narrow, x = gb.wrap(sine, "numpy"), gb.wrap(sine, "numpy", dtype="float32"), leaf()
    for y in checkpoint(f, x, use_reentrant=False), narrow(x), torch.vmap(f)(x), f(x.flip(0)):
        close(torch.autograd.grad(y.sum(), x)[0], np.cos(X))
    with gb.no_grad():
        assert not f(x).requires_grad

"""What goes wrong with gradients at a boundary, on every host and guest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import STRICT
from wrap_routes import (
    SLOPE,
    X,
    array,
    check_gradient,
    each_guest,
    each_host,
    each_route,
    evaluate,
    grad,
    library,
    namespace,
    on_gpu,
    raises,
    smooth,
    total,
    values,
    wrapped,
)

import gradbridge as gb

Z = np.array([1 + 2j, -0.5 + 0.25j, 0.3 - 1j])


@each_route
def test_a_broadcast_gradient(host, guest):
    check_gradient(host, guest, smooth, total, X)


@each_route
def test_a_sliced_and_negated_gradient(host, guest):
    def loss(xp, f, x):
        joined = xp.concat([-f(x), x], axis=1)
        return xp.sum(joined * joined)

    check_gradient(host, guest, smooth, loss, np.stack([X, X + 1]))


@each_guest
@pytest.mark.parametrize("kind", ["conjugated", "negated", "sparse", "null"])
def test_the_lazy_gradients_of_torch(guest, kind):
    losses = {
        "conjugated": lambda y: (y.conj() * torch.tensor(Z, dtype=y.dtype)).real.sum(),
        "negated": lambda y: y.real.sum(),
        "sparse": lambda y: torch.nn.functional.embedding(
            torch.tensor([0, 2, 2]), y, sparse=True
        ).sum(),
        "null": lambda y: y.sgn().sum(),
    }
    x = torch.tensor(Z if kind == "conjugated" else X[:, None], requires_grad=True)
    found, expected = wrapped(guest, lambda xp, x: x * x)(x), x * x
    for y in found, expected:
        if kind == "negated":
            y.register_hook(lambda grad: torch.complex(grad, grad).conj().imag)
    grads = [
        torch.autograd.grad(losses[kind](y), x)[0].to_dense() + 0 * x for y in (found, expected)
    ]
    np.testing.assert_allclose(*map(values, grads), atol=1e-12)


@each_route
def test_complex_gradients_follow_the_host(host, guest):
    f = wrapped(guest, lambda xp, z: xp.real(z * xp.conj(z)))
    found = grad(host, lambda z: namespace(host).sum(f(z)))(array(host, [1 + 2j], "complex64"))
    assert values(found) == [2 - 4j if library(host) == "jax" else 2 + 4j]


@each_route
def test_complex_outputs(host, guest):
    def loss(xp, f, z):
        return xp.sum(xp.real(f(z) * (2 - 3j)))

    check_gradient(host, guest, lambda xp, z: z * z + 1j * xp.conj(z), loss, Z, "complex64")


@each_route
def test_the_fft_of_a_real_input(host, guest):
    def loss(xp, f, x):
        return xp.sum(xp.real(f(x) * (2 - 3j)))

    check_gradient(host, guest, lambda xp, x: xp.fft.rfft(x), loss, X)


@each_route
def test_a_second_derivative(host, guest):
    check_gradient(host, guest, smooth, lambda xp, f, x: xp.sum(f(x) * x), X, order=2)


@each_route
def test_an_unused_output_with_an_infinite_slope(host, guest):
    f = wrapped(guest, lambda xp, x: (2 * x, xp.sqrt(x)))
    assert values(grad(host, lambda x: f(x)[0].sum())(array(host, [0.0]))) == [2]


@each_route
def test_arrays_in_dicts(host, guest):
    def fn(xp, tree):
        return {"product": tree["a"] * tree["b"][0], "rest": [xp.tanh(tree["b"][1])]}

    def loss(xp, f, tree):
        out = f(tree)
        return xp.sum(out["product"] + out["rest"][0])

    check_gradient(host, guest, fn, loss, {"b": (X + 1, X * 2), "a": X, "unused": X})


@each_route
def test_integers_strings_and_keywords_pass_through(host, guest):
    def fn(xp, x, index, power, *, mode, scale):
        assert mode == "picked"
        return x[index] ** power * scale, index + 1, x > 0, None

    f = wrapped(guest, fn, static_argnames="mode")
    index = array(host, [2, 2, 1], "int32")

    def call(x):
        return f(x, index, 2, mode="picked", scale=0.5)

    _, shifted, positive, nothing = evaluate(host, call, array(host, X))
    assert (values(shifted).tolist(), values(positive).tolist()) == ([3, 3, 2], [1, 0, 1])
    assert (shifted.dtype, positive.dtype) == (index.dtype, (index > 0).dtype) and nothing is None
    found = grad(host, lambda x: call(x)[0].sum())(array(host, X))
    np.testing.assert_allclose(values(found), X * [0, 1, 2], rtol=1e-6)


@pytest.mark.parametrize("host", ["torch", "torch.func", "numpy"])
@pytest.mark.parametrize("guest", ["jax", "jax.jit"])
def test_float64_through_jax_with_x64_off(host, guest):
    f = wrapped(guest, lambda xp, x: (x - 1) ** 2)
    x = array(host, [1 + 1e-12], "float64")
    np.testing.assert_allclose(values(grad(host, lambda x: f(x).sum())(x)), [2e-12], rtol=1e-3)
    assert not jax.config.jax_enable_x64
    constant = wrapped(guest, lambda xp, x: x + xp.ones(1))
    assert constant(array(host, [1.0])).dtype == array(host, [1.0]).dtype  # and off for float32


@each_host
@pytest.mark.parametrize("guest", ["numpy", on_gpu("cupy")])
def test_a_reciprocal_in_float16(host, guest):
    """The tape's rule. A torch or JAX guest keeps its own, and both of those overflow."""
    f = wrapped(guest, lambda xp, x: xp.reciprocal(x))
    found = grad(host, lambda x: (f(x) * 0.001).sum())(array(host, [0.001], "float16"))
    np.testing.assert_allclose(values(found), [-1000], rtol=5e-3)


def relu_in_place(xp, x):
    if isinstance(x, torch.Tensor):
        return torch.nn.functional.relu(x, inplace=True) * 2
    x *= x > 0
    return x * 2


@each_route
def test_a_function_that_writes_to_its_argument(host, guest):
    f, x = wrapped(guest, relu_in_place), array(host, X)
    out, after = evaluate(host, lambda x: (f(x), x + 0), x)
    found = grad(host, lambda x: (f(x) + x * x).sum())(x)
    np.testing.assert_allclose(values(out), 2 * X * (X > 0), rtol=1e-6)
    np.testing.assert_allclose(values(found), 2 * (X > 0) + 2 * X, rtol=1e-6)
    assert values(x).tolist() == values(after).tolist() == X.astype("float32").tolist()


@each_host
@pytest.mark.parametrize("guest", ["torch", "numpy"])
def test_a_function_that_writes_to_an_integer_argument(host, guest):
    def fn(xp, x, index):
        index[0] = 2
        return x[index]

    f, index = wrapped(guest, fn), array(host, [0, 1], "int32")
    assert values(grad(host, lambda x: f(x, index).sum())(array(host, X))).tolist() == [0, 1, 1]
    assert values(index).tolist() == [0, 1]


def at_the_original_values_or_an_error(backward):
    try:
        found = backward()
    except RuntimeError as error:
        assert "in place" in str(error) or "inplace" in str(error)
    else:
        np.testing.assert_allclose(values(found), SLOPE, rtol=1e-5)


@each_guest
@pytest.mark.parametrize("edited", ["input", "output", "fused step"])
def test_an_edit_before_torchs_backward(guest, edited):
    x = torch.nn.Parameter(array("torch", X))
    y = wrapped(guest, smooth)(x)
    if edited == "fused step":
        x.grad = torch.ones(3)
        torch.optim.Adam([x], lr=1.0, fused=True).step()
    with torch.no_grad():
        {"input": x, "output": y}.get(edited, torch.zeros(1)).add_(1)
    if (guest, edited) == ("torch", "fused step"):
        assert y.grad_fn.next_functions[1][0].name() == "CloneBackward0"
    at_the_original_values_or_an_error(lambda: torch.autograd.grad(y.sum(), x)[0])


@each_guest
def test_an_output_that_backward_reads_can_be_edited(guest):
    x = array("torch", X).requires_grad_()
    y = wrapped(guest, lambda xp, x: xp.exp(x @ x))(x)
    if guest == "torch":
        y = y.clone()  # its own exp would refuse
    y.mul_(2).sum().backward()
    np.testing.assert_allclose(values(x.grad), 4 * X * np.exp(X @ X), rtol=1e-6)


@each_guest
@pytest.mark.parametrize("host", ["numpy", "torch", "jax"])
def test_an_edit_of_a_numpy_argument_before_backward(host, guest):
    f, factor = wrapped(guest, lambda xp, x, factor: x * factor), np.full(3, 2, "float32")
    vjp = {"numpy": gb.vjp, "torch": torch.func.vjp, "jax": jax.vjp}[host]
    out, pullback = vjp(lambda x: f(x, factor), array(host, X))
    jax.block_until_ready(out)
    factor[:] = 100
    assert values(pullback(array(host, [1, 1, 1]))[0]).tolist() == [2, 2, 2]


@each_guest
def test_new_data_assigned_before_the_tapes_backward(guest):
    x = gb.tensor(array("numpy", X), requires_grad=True)
    y = wrapped(guest, smooth)(x).sum()
    x.data = x.data + 1
    y.backward()
    np.testing.assert_allclose(x.grad, SLOPE, rtol=1e-5)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad * -3


def reversal_and_stop(xp, x):
    if xp is jnp:
        reversal = jax.custom_vjp(lambda x: x)
        reversal.defvjp(lambda x: (x, None), lambda _, grad: (grad * -3,))
        return reversal(x) * jax.lax.stop_gradient(x)
    if xp is gb.xp:
        reversal = gb.primitive(lambda x: x * 1, lambda grad, out, x: grad * -3)
        with gb.no_grad():
            frozen = x * 1
        return reversal(x) * frozen
    with torch.no_grad():
        frozen = x * 1
    return Reversal.apply(x) * frozen


@each_route
def test_a_custom_backward_and_no_grad_are_honoured(host, guest):
    f = wrapped(guest, reversal_and_stop)
    found = grad(host, lambda x: f(x).sum())(array(host, X))
    np.testing.assert_allclose(values(found), -3 * X, rtol=1e-6)


@each_host
def test_a_tracked_tensor_that_reaches_numpy_raises(host):
    f = gb.wrap(lambda x: np.asarray(x) * 2, "numpy")
    with raises(r"gb\.primitive.*detach\(\)"):
        grad(host, lambda x: f(x).sum())(array(host, X))


@each_host
def test_a_primitive_serves_every_host(host):
    cube = gb.primitive(lambda x: np.power(x, 3), lambda grad, out, x: 3 * grad * x * x)
    f = gb.wrap(cube, "numpy")
    first = grad(host, lambda x: f(x).sum())
    second = grad(host, lambda x: first(x).sum())
    np.testing.assert_allclose(values(first(array(host, X))), 3 * X**2, rtol=1e-6)
    np.testing.assert_allclose(values(second(array(host, X))), 6 * X, rtol=1e-6)


@each_host
def test_an_outside_adapter_is_a_guest_through_the_tape(host):
    check_gradient(host, STRICT, smooth, total, X, order=2)


@each_guest
def test_an_outside_adapter_is_a_host_through_the_tape(guest):
    check_gradient(STRICT, guest, smooth, total, X, order=2)


@each_route
def test_an_exception_arrives_with_its_message(host, guest):
    def fn(xp, x):
        raise ValueError("the mesh is inside out")

    with pytest.raises(ValueError, match="the mesh is inside out"):
        grad(host, lambda x: wrapped(guest, fn)(x).sum())(array(host, X))

"""A tracked array that a function closes over gets its gradient, or an error says what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import leaf
from wrap_routes import X, array, each_host, grad, raises, values, wrapped

import gradbridge as gb

PASS_IT_IN = "Pass (it|such arrays) in as"


@pytest.mark.parametrize("host", ["torch", "numpy"])
@pytest.mark.parametrize("guest", ["torch", "numpy"])
@pytest.mark.parametrize("tracked_input", [True, False])
def test_in_a_shared_graph_it_gets_its_gradient(host, guest, tracked_input):
    weight = leaf(guest, [1, 2, 3])
    x = leaf(host, X) if tracked_input else array(host, X)
    wrapped(guest, lambda xp, x: x * weight)(x).sum().backward()
    np.testing.assert_allclose(values(weight.grad), X, rtol=1e-6)


@pytest.mark.parametrize(
    ("host", "guest"),
    [
        *((host, guest) for host in ("jax", "jax.jit") for guest in ("torch", "numpy")),
        ("torch.func", "numpy"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"out_shapes": (3,)}])
def test_the_guests_own_kind_elsewhere_raises(host, guest, options):
    weight = leaf(guest, [1, 2, 3]) * 2
    f = wrapped(guest, lambda xp, x: x * weight, **options)
    with raises(PASS_IT_IN):
        grad(host, lambda x: f(x).sum())(array(host, X))


def test_it_raises_even_if_no_argument_is_tracked():
    weight = leaf("numpy", [1, 2, 3])
    f = gb.wrap(lambda x: x * weight, "numpy")
    with raises(PASS_IT_IN):
        torch.vmap(f)(torch.ones(2, 3))
    with pytest.raises(Exception, match=PASS_IT_IN):
        torch.compile(f, fullgraph=True, backend="aot_eager")(torch.ones(3))


def test_a_module_runs_forward_under_jax_and_differentiates_once_frozen():
    layer = torch.nn.Linear(3, 1)
    f, x = gb.wrap(layer, "torch"), array("jax", X)
    np.testing.assert_allclose(jax.jit(f)(x), values(layer(array("torch", X))), rtol=1e-6)
    with raises("wrap_module"):
        jax.grad(lambda x: f(x).sum())(x)
    layer.requires_grad_(False)
    np.testing.assert_allclose(jax.grad(lambda x: f(x).sum())(x), layer.weight[0])


@pytest.mark.parametrize("host", ["torch", "torch.func", "numpy"])
@pytest.mark.parametrize("guest", ["jax", "jax.jit"])
@pytest.mark.parametrize("kind", ["torch", "numpy"])
@pytest.mark.parametrize("use", ["converted", "returned"])
def test_another_librarys_in_a_jax_function_raises(host, guest, kind, use):
    weight = leaf(kind, [1, 2, 3])
    f = wrapped(guest, lambda xp, x: x * xp.asarray(weight) if use == "converted" else weight)
    with raises(PASS_IT_IN + "|gb.primitive"):
        grad(host, lambda x: f(x).sum())(array(host, X))


def test_a_call_under_no_grad_does_not_compile_a_parameter_in():
    weight = leaf("torch", [1, 2, 3])
    with torch.no_grad(), raises(PASS_IT_IN):
        gb.wrap(jax.jit(lambda x: x * jnp.asarray(weight)), "jax")(torch.ones(3))


@each_host
def test_a_torch_tensor_in_a_numpy_function_raises(host):
    weight = leaf("torch", [1, 2, 3])
    f = gb.wrap(lambda x: x * np.asarray(weight), "numpy")
    with raises(PASS_IT_IN):
        grad(host, lambda x: f(x).sum())(array(host, X))


@pytest.mark.parametrize("guest", ["torch", "numpy"])
@pytest.mark.parametrize("host", ["jax", "jax.jit"])
def test_a_tracer_in_another_librarys_function_raises(host, guest):
    def loss(weight):
        convert = torch.tensor if guest == "torch" else np.array
        return wrapped(guest, lambda xp, x: x * convert(np.asarray(weight)))(weight).sum()

    with raises(PASS_IT_IN):
        grad(host, loss)(array(host, X))


@pytest.mark.parametrize("guest", ["jax", "jax.jit"])
@pytest.mark.parametrize("host", ["torch", "numpy"])
def test_a_tracer_in_a_jax_function_of_another_host_raises(host, guest):
    def loss(weight):
        return wrapped(guest, lambda xp, x: x * weight)(array(host, X)).sum().item()

    with raises(PASS_IT_IN):
        jax.grad(loss)(array("jax", X))


def test_a_tracer_in_a_jax_function_under_jax_gets_its_gradient():
    def loss(weight):
        return gb.wrap(lambda x: x * weight, "jax")(array("jax", X)).sum()

    np.testing.assert_allclose(jax.grad(loss)(jnp.ones(3)), X, rtol=1e-6)


@pytest.mark.parametrize("host", ["jax", "jax.jit"])
def test_a_leaf_that_the_function_makes_for_itself_is_no_closure(host):
    def force(scale):
        position = torch.tensor(X, dtype=torch.float32, requires_grad=True)
        return torch.autograd.grad((scale * position**2).sum(), position, create_graph=True)[0]

    found = grad(host, lambda x: gb.wrap(force, "torch")(x).sum())(jnp.ones(3))
    np.testing.assert_allclose(found, 2 * X, rtol=1e-6)


@pytest.mark.parametrize("host", ["jax", "jax.jit"])
def test_nor_is_an_argument_that_it_starts_tracking(host):
    def force(scale, position):
        energy = (scale * position.requires_grad_() ** 2).sum()
        return torch.autograd.grad(energy, position, create_graph=True)[0]

    f, position = gb.wrap(force, "torch"), array("jax", X)
    np.testing.assert_allclose(grad(host, lambda x: f(x, position).sum())(position), 2 * X, 1e-6)


@pytest.mark.parametrize("host", ["jax.jit", "torch.func"])
def test_nor_is_the_argument_of_an_inner_grad(host):
    f = gb.wrap(lambda scale: gb.grad(lambda x: (scale * x * x).sum())(X.astype("f")), "numpy")
    found = grad(host, lambda x: f(x).sum())(array(host, [1, 1, 1]))
    np.testing.assert_allclose(values(found), 2 * X, rtol=1e-6)


def test_a_tracked_argument_that_is_not_the_hosts_raises():
    f = gb.wrap(torch.mul, "torch")
    with raises("cannot give it one"):
        f(array("jax", X), leaf("torch", X))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("grad", [jax.grad, lambda f: jax.jit(jax.grad(f)), gb.grad])
def test_a_reentrant_checkpoint_cannot_hide_an_argument(grad):
    def frozen_then_adapted(w):  # as peft runs a LoRA, after enable_input_require_grads
        embedded = torch.ones(2, requires_grad=True)
        return torch.utils.checkpoint.checkpoint(lambda h: h @ w, embedded, use_reentrant=True)

    with pytest.raises(Exception, match="use_reentrant=False"):
        grad(gb.wrap(frozen_then_adapted, "torch"))(np.ones(2, "float32"))

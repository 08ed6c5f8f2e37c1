"""A wrapped function among torch's own features."""

import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import close, numpy_memory
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from wrap_routes import CURVATURE, SLOPE, TORCH_XP, X, raises, smooth, wrapped

import gradbridge as gb

each_guest = pytest.mark.parametrize("guest", ["jax", "jax.jit", "numpy"])


def leaf(values=X, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def mixing(xp, a, b):
    return xp.sin(a) * xp.conj(b), xp.real(xp.sum(a * a * b))


@pytest.mark.parametrize(
    ("guest", "dtype"),
    [
        *itertools.product(["jax.jit", "numpy"], [torch.float64, torch.complex128]),
        ("jax", torch.float64),
    ],
)
def test_gradcheck_and_gradgradcheck(guest, dtype):
    torch.manual_seed(0)
    f, args = (
        wrapped(guest, mixing),
        [torch.randn(2, dtype=dtype, requires_grad=True) for _ in "ab"],
    )
    assert torch.autograd.gradcheck(f, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(f, args, check_fwd_over_rev=guest != "jax", fast_mode=True)


@each_guest
def test_retain_graph(guest):
    x = leaf()
    y = wrapped(guest, smooth)(x).sum()
    y.backward(retain_graph=True)
    y.backward()
    close(x.grad, 2 * SLOPE)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()


@each_guest
def test_a_third_derivative(guest):
    def third(f):
        x = leaf()
        y = f(x)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y

    close(third(wrapped(guest, smooth)), third(lambda x: smooth(torch, x)))


@each_guest
def test_forward_mode(guest):
    f = wrapped(guest, lambda xp, x: (smooth(xp, x), x > 0))
    with forward_ad.dual_level():
        y, positive = f(forward_ad.make_dual(leaf().detach(), torch.full((3,), 2.0)))
        close(forward_ad.unpack_dual(y).tangent, 2 * SLOPE)
    assert positive.tolist() == [True, False, True]


def layer(xp, w, x):
    return xp.tanh(w @ x) * xp.sum(x)


func = torch.func
TRANSFORMS = {
    "jvp": lambda f, w, x: func.jvp(f, (w, x[0]), (w * 2, x[1]))[1],
    "vjp": lambda f, w, x: func.vjp(f, w, x[0])[1](x[1, :2])[0],
    "jacrev": lambda f, w, x: func.jacrev(f, 1)(w, x[0]),
    "jacfwd": lambda f, w, x: func.jacfwd(f)(w, x[0]),
    "hessian": lambda f, w, x: func.hessian(lambda x: f(w, x).sum())(x[0]),
    "jacfwd twice": lambda f, w, x: func.jacfwd(func.jacfwd(f, 1), 1)(w, x[0]),
    "jacrev of jacfwd": lambda f, w, x: func.jacrev(func.jacfwd(f, 1))(w, x[0]),
    "vmap": lambda f, w, x: func.vmap(f, (None, 1))(w, x.T),
    "vmap twice": lambda f, w, x: func.vmap(lambda w: func.vmap(f, (None, 0))(w, x))(
        torch.stack([w, -w])
    ),
    "grad of vmap": lambda f, w, x: func.grad(lambda w: func.vmap(f, (None, 0))(w, x).sum())(w),
    "vmap of grad": lambda f, w, x: func.vmap(func.grad(lambda *a: f(*a).sum()), (None, 0))(w, x),
    "backward of vmap": lambda f, w, x: torch.autograd.grad(
        func.vmap(f, (None, 0))(w.requires_grad_(), x).sum(), w
    )[0],
}


@pytest.mark.parametrize(
    ("guest", "name"),
    [
        *itertools.product(["jax.jit", "numpy"], TRANSFORMS),
        *(("jax", name) for name in ("jvp", "vjp", "hessian", "vmap of grad")),  # slow to compile
    ],
)
def test_torch_func(guest, name):
    torch.manual_seed(0)
    w, x = torch.randn(2, 3), torch.randn(4, 3)
    expected = TRANSFORMS[name](lambda *args: layer(TORCH_XP, *args), w.clone(), x)
    close(TRANSFORMS[name](wrapped(guest, layer), w, x), expected)


def test_forward_mode_and_vmap_of_jax_that_has_neither():
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (x * x, x), lambda x, grad: (2 * x * grad,))
    f = gb.wrap(lambda x: square(x) if x > 0 else -x, "jax")
    x = leaf().detach()
    close(func.jvp(func.vmap(f), (x,), (torch.ones(3),))[1], [0.6, -1, 1.6])
    close(func.jvp(gb.wrap(jax.jit(square), "jax"), (x,), (torch.ones(3),))[1], 2 * X)


@pytest.mark.parametrize("guest", ["jax", "numpy"])
def test_a_legacy_batch_of_gradients_raises(guest):
    with raises("jacrev"):
        torch.autograd.functional.jacobian(wrapped(guest, smooth), leaf(), vectorize=True)


@each_guest
@pytest.mark.parametrize("route", ["backward", "create_graph", "func.grad"])
def test_the_forward_runs_once_a_step(guest, route):
    runs = []

    def fn(xp, x):
        if guest == "jax.jit":
            jax.debug.callback(lambda: runs.append(1))
        else:
            runs.append(1)
        return smooth(xp, x), x * 2

    f, x = wrapped(guest, fn), leaf()
    for _ in range(2):
        if route == "func.grad":
            found = func.grad(lambda x: f(x)[0].sum())(x)
        else:
            (found,) = torch.autograd.grad(f(x)[0].sum(), x, create_graph=route == "create_graph")
    jax.effects_barrier()
    assert len(runs) == 2
    close(found, SLOPE)


def test_a_jitted_function_is_traced_once_and_a_plain_one_never():
    seen = []

    def fn(x, scale):
        seen.append(isinstance(x + 0, jax.core.Tracer) and x.to_concrete_value() is None)
        return x * scale

    for f in gb.wrap(jax.jit(fn), "jax"), gb.wrap(fn, "jax"):
        for scale in (1.0, 2.0, 3.0):
            close(torch.autograd.grad(f(x := leaf(), scale).sum(), x)[0], [scale] * 3)
    assert seen == [True, False, False, False]


@pytest.mark.parametrize("guest", ["jax", "numpy"])
def test_a_function_with_noise_has_second_derivatives(guest):
    rng = np.random.default_rng(0)
    f, x = gb.wrap(lambda x: x * x * rng.uniform(1, 2), guest), leaf()
    y = f(x)
    torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()
    close(x.grad, 2 * y / x**2)
    curvature, y = func.jacfwd(
        func.grad(lambda x: ((y := f(x)).sum(), y), has_aux=True), has_aux=True
    )(x)
    close(curvature.diagonal(), 2 * y / x**2)


def test_an_impure_jax_function_has_first_derivatives_and_refuses_second_ones():
    count = itertools.count(2)
    f, x = gb.wrap(lambda x: x * x * next(count), "jax"), leaf()
    (first,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    close(first, 4 * X)
    with raises("other values"):
        first.sum().backward()


def jax_bytes():
    return sum(each.nbytes for each in jax.live_arrays())


def heavy(xp, x):
    return xp.sum(xp.tanh(xp.tanh(x @ x) @ x))


@each_guest
def test_backward_frees_what_was_saved(guest):
    f, x = wrapped(guest, heavy), torch.full((200, 200), 0.001, requires_grad=True)
    f(x).backward()
    with numpy_memory() as memory:
        before, losses = jax_bytes(), [f(x * 1) for _ in range(8)]
        assert memory()[0] + jax_bytes() - before > 8 * x.nbytes
        for loss in losses:
            loss.backward()
        assert memory()[0] + jax_bytes() - before < 3 * x.nbytes


@each_guest
def test_a_dropped_graph_dies_without_the_collector(guest):
    f = wrapped(guest, smooth)
    f(leaf())
    gc.disable()
    try:
        x = leaf()
        alive = weakref.ref(x.untyped_storage())
        y = f(x)
        del x, y
        jax.block_until_ready(jnp.zeros(()))  # JAX lets go of foreign memory at its next call
        assert alive() is None
    finally:
        gc.enable()


@each_guest
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(guest, reentrant):
    f, x = wrapped(guest, lambda xp, x: smooth(xp, x) * xp.sum(x)), leaf()
    checkpoint(lambda x: f(f(x * 2)), x, use_reentrant=reentrant).sum().backward()
    plain = lambda x: smooth(torch, x) * x.sum()  # noqa: E731
    close(x.grad, torch.autograd.grad(plain(plain(x * 2)).sum(), x)[0])


def test_checkpoint_drops_what_a_jitted_function_saved():
    f, x = wrapped("jax.jit", heavy), torch.full((200, 200), 0.001, requires_grad=True)
    f(x).backward()
    expected, x.grad, before = x.grad, None, jax_bytes()
    loss = checkpoint(f, x, use_reentrant=False)
    assert jax_bytes() - before < x.nbytes
    loss.backward()
    close(x.grad, expected)


@each_guest
def test_balanced_checkpointing(guest):
    x = leaf()
    with gb.checkpointing("balanced"):
        y = wrapped(guest, smooth)(x + 0).sum()
    close(
        torch.autograd.grad(torch.autograd.grad(y, x, create_graph=True)[0].sum(), x)[0], CURVATURE
    )


@each_guest
def test_autocast(guest):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(3, 4), torch.randn(5, 3)

    def step(f):
        with torch.autocast("cpu", torch.bfloat16):
            y = f(model(x))
        assert y.dtype == torch.bfloat16
        return torch.autograd.grad(y.float().sum(), model.weight)[0]

    close(step(wrapped(guest, smooth)), step(lambda x: smooth(torch, x)), 3e-2)


@each_guest
def test_grad_scaler_saves_a_tiny_gradient_and_skips_an_overflow(guest):
    f, x = wrapped(guest, smooth, dtype="float16"), leaf()
    assert not torch.autograd.grad(f(x).sum() * 1e-9, x)[0].any()
    optimizer, scaler = torch.optim.SGD([x], lr=1e9), torch.amp.GradScaler("cpu", 2.0**24)
    for weight in (1.0, 1e-9):  # the first overflows float16, and must not be stepped on
        optimizer.zero_grad()
        scaler.scale(f(x).sum() * weight).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**23
    close(x, X - SLOPE, 5e-3)


@each_guest
def test_no_grad_and_inference_mode(guest):
    f = wrapped(guest, smooth)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            y = f(leaf() * 1)
        assert not y.requires_grad
        close(y, np.tanh(X) * X)


@pytest.mark.parametrize("size", [3, 50_000])
def test_results_of_a_jitted_function_are_the_callers_to_write(size):
    constant = jnp.ones(size)
    f = gb.wrap(jax.jit(lambda x: (x, constant, jnp.exp(x), jnp.exp(x))), "jax")
    x = torch.zeros(size, requires_grad=True)
    for _ in range(2):
        outputs = f(x)
        for output, start in zip(outputs, [0, 1, 1, 1], strict=True):
            assert (output == start).all()
            output.add_(5)
        sum(outputs).sum().backward()
    assert (constant == 1).all() and (x == 0).all() and (x.grad == 6).all()


def test_a_jax_function_may_keep_its_argument():
    kept, x = [], torch.zeros(64)
    gb.wrap(lambda x: kept.append(x) or x, "jax")(x).add_(1)
    x.add_(1)
    assert not kept[0].any()


def test_the_parameters_of_a_jax_model_train_with_torch_optim():
    def model(params, x):
        for each in params["hidden"]:
            x = jnp.tanh(x @ each["w"] + each["b"])
        return x @ params["out"]

    def loss(apply, params, x):
        return ((apply(params, x) - x[:, :1] ** 2) ** 2).mean()

    keys = jax.random.split(jax.random.key(0), 3)
    hidden = [{"w": jax.random.normal(keys[0], (2, 8)), "b": jnp.zeros(8)}]
    native = {"hidden": hidden, "out": jax.random.normal(keys[1], (8, 1)) / 4}
    x = jax.random.normal(keys[2], (16, 2))
    params = jax.tree.map(torch.nn.Parameter, gb.convert(native, "torch"))
    optimizer = torch.optim.SGD(jax.tree.leaves(params), lr=0.05)
    apply, gradient = gb.wrap(jax.jit(model), "jax"), jax.jit(jax.grad(loss, 1), static_argnums=0)
    for _ in range(10):
        optimizer.zero_grad()
        loss(apply, params, gb.convert(x, "torch")).backward()
        optimizer.step()
        native = jax.tree.map(lambda p, g: p - 0.05 * g, native, gradient(model, native, x))
    jax.tree.map(close, params, native)


def test_forward_mode_through_a_jax_backward_that_clips_raises():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, grad: (grad.clip(-2, 2),))
    x = torch.ones(3)
    close(torch.func.jvp(gb.wrap(lambda x: clipped(x) * 1.5, "jax"), (x,), (x,))[1], x * 1.5)
    with pytest.raises(RuntimeError, match="not linear in its gradient"):
        torch.func.jvp(gb.wrap(lambda x: clipped(x) * 3, "jax"), (x,), (x,))


def test_a_jitted_guest_keeps_no_elementwise_result():
    x = torch.tensor([0.5], requires_grad=True)
    y = gb.wrap(jax.jit(lambda x: jnp.tanh(x) * x), "jax")(x)
    assert not y.grad_fn.job.runner.forward.pullback.residuals
    close(torch.autograd.grad(y, x)[0], [np.tanh(0.5) + 0.5 / np.cosh(0.5) ** 2], 1e-6)

"""A wrapped function among JAX's own transformations."""

import functools
import itertools
import os
import threading

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
import torch
from libraries import close
from torch.utils.checkpoint import checkpoint
from wrap_routes import SLOPE, Tally, X, evaluate, grad, raises, smooth, wrapped

import gradbridge as gb

each_guest = pytest.mark.parametrize("guest", ["torch", "numpy"])
each_host = pytest.mark.parametrize("host", ["jax", "jax.jit"])
x32 = X.astype("float32")


@each_guest
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("jit", [False, True])
def test_check_grads_at_order_two(guest, dtype, jit):
    f = wrapped(guest, lambda xp, a, b: (xp.sin(a) * xp.conj(b), xp.real(xp.sum(a * a * b))))
    shift = 0.5j if dtype == "complex128" else 0
    with jax.enable_x64(True):
        args = jnp.asarray(X + shift, dtype), jnp.asarray(X[::-1] - shift, dtype)
        as_jax = lambda *args: f(*map(jnp.asarray, args))  # noqa: E731 (it perturbs in NumPy)
        jax.test_util.check_grads(jax.jit(f) if jit else as_jax, args, order=2)


def layer(xp, w, x):
    return xp.tanh(w @ x) * xp.sum(x)


def scanned(f, w, x):
    return jax.lax.scan(lambda h, row: (f(w, h) + row, h.sum()), x[0], x)[0].sum()


TRANSFORMS = {
    "jvp": lambda f, w, x: jax.jvp(f, (w, x[0]), (w * 2, x[1]))[1],
    "jacrev": lambda f, w, x: jax.jacrev(f, 1)(w, x[0]),
    "jacfwd": lambda f, w, x: jax.jacfwd(f)(w, x[0]),
    "hessian": lambda f, w, x: jax.hessian(lambda x: f(w, x).sum())(x[0]),
    "jacrev of jacfwd": lambda f, w, x: jax.jacrev(jax.jacfwd(f, 1))(w, x[0]),
    "linearize": lambda f, w, x: jax.vmap(jax.linearize(lambda x: f(w, x), x[0])[1])(x),
    "vmap": lambda f, w, x: jax.vmap(f, (None, 1))(w, x.T),
    "vmap twice": lambda f, w, x: jax.vmap(jax.vmap(f, (None, 0)), (0, None))(
        jnp.stack([w, -w]), x
    ),
    "vmap of nothing": lambda f, w, x: jax.vmap(f, (None, 0))(w, x[:0]),
    "grad of vmap": lambda f, w, x: jax.grad(lambda w: jax.vmap(f, (None, 0))(w, x).sum())(w),
    "vmap of grad": lambda f, w, x: jax.vmap(jax.grad(lambda *a: f(*a).sum()), (None, 0))(w, x),
    "grad of scan": lambda f, w, x: jax.grad(scanned, 1)(f, w, x),
    "remat": lambda f, w, x: jax.grad(jax.checkpoint(lambda w: f(w, f(w, x[0])).sum()))(w),
    "cond": lambda f, w, x: jax.grad(
        lambda w: jax.lax.cond(w.sum() > -99, f, lambda w, x: x, w, x[0]).sum()
    )(w),
}


@each_guest
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(guest, name):
    rng = np.random.default_rng(0)
    w, x = (jnp.asarray(rng.normal(0, 0.5, shape), "float32") for shape in [(3, 3), (4, 3)])
    found = functools.partial(TRANSFORMS[name], wrapped(guest, layer))
    expected = jax.jit(functools.partial(TRANSFORMS[name], functools.partial(layer, jnp)))(w, x)
    close(jax.jit(found)(w, x), expected)
    close(found(w, x), expected)


@each_guest
def test_a_linear_function_can_be_transposed(guest):
    f = wrapped(guest, lambda xp, x: x[1:] - 2 * x[:-1])
    close(jax.linear_transpose(f, x32)(jnp.array([1.0, 10.0]))[0], [-2, -19, 10])


def test_vmap_of_torch_code_that_looks_at_values():
    f = gb.wrap(lambda x: x * x if x.item() > 0 else -x, "torch")
    close(jax.jit(jax.vmap(jax.grad(f)))(x32), [0.6, -1, 1.6])


def test_a_program_has_no_trip_through_pure_callback():
    text = jax.jit(jax.grad(lambda x: wrapped("torch", smooth)(x).sum())).lower(x32).as_text()
    assert text.count("xla_buffer_python_cpu_callback") == 2  # forward and backward


@each_guest
def test_an_eager_call_runs_once_even_under_a_derivative(guest):
    runs = Tally()
    f = wrapped(guest, lambda xp, x: runs.add() or smooth(xp, x))
    f(jnp.asarray(x32))
    close(jax.grad(lambda x: f(x).sum())(x32), SLOPE)
    assert len(runs) == 2


@each_guest
def test_a_shape_that_depends_on_values(guest):
    f = wrapped(guest, lambda xp, x: x[x > 0] ** 2)
    for x in x32, -x32:
        close(jax.grad(lambda x: f(x).sum())(x), 2 * x * (x > 0))
    with raises("out_shapes="):
        jax.jit(f)(x32).block_until_ready()
    sized = wrapped(guest, lambda xp, x: x[x > 0] ** 2, out_shapes=(2,))
    close(jax.jit(jax.grad(lambda x: sized(x).sum()))(x32), 2 * X * (X > 0))


def test_a_function_that_refuses_stand_ins_takes_out_shapes():
    def fn(x, *, copies):
        assert x.min() < 0, "needs a negative"
        return {"y": x.repeat(copies), "at": x.argmin(), "size": x.abs().max().item()}

    with pytest.raises(AssertionError, match=r"(?s)needs a negative.*out_shapes="):
        jax.jit(lambda x: gb.wrap(fn, "torch")(x, copies=2))(x32)

    def shapes(x, *, copies):
        return {"y": (len(x32) * copies,), "at": jax.ShapeDtypeStruct((), "int32"), "size": ()}

    out = jax.jit(lambda x: gb.wrap(fn, "torch", out_shapes=shapes)(x, copies=2))(x32)
    close(out["y"], np.tile(X, 2))
    assert (out["at"], out["size"]) == (1, np.float32(1.2))


def test_a_python_integer_that_depends_on_values_raises():
    f = gb.wrap(lambda x: (x * 2, x.argmax().item()), "torch")
    with raises("Return such values as arrays"):
        jax.block_until_ready(jax.jit(f)(x32))


@each_guest
def test_an_exception_at_run_time_keeps_its_message(guest):
    def fn(xp, x):
        if (x < 0).any():
            raise ValueError("the mesh is inside out")
        return x

    with pytest.raises(Exception, match="the mesh is inside out"):
        jax.jit(wrapped(guest, fn))(x32).block_until_ready()
    with pytest.raises(ValueError, match="the mesh is inside out"):
        jax.grad(lambda x: wrapped(guest, fn)(x).sum())(x32)


def test_what_a_function_caches_or_keeps_stays_valid():
    window, kept = functools.cache(torch.hann_window), []

    def fn(x):
        kept.append(x[1:])
        return x * window(len(x))

    f = jax.jit(lambda x: gb.wrap(fn, "torch")(x * 2) + 1)
    for scale in (1, 5):
        close(f(x32 * scale), 2 * scale * X * torch.hann_window(3).numpy() + 1)
    close(kept[-2], 2 * X[1:])


@each_host
def test_labels_arrive_as_int64_and_indices_return_as_int32(host):
    def fn(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels), logits.argmax(-1)

    loss, best = evaluate(host, gb.wrap(fn, "torch"), jnp.asarray(x32)[None], jnp.array([2]))
    close(loss, float(-jax.nn.log_softmax(x32)[2]))
    assert best.dtype == jnp.int32 and best.tolist() == [2]
    with raises("do not fit"):
        evaluate(host, gb.wrap(lambda x: x.long() << 40, "torch"), jnp.ones(1))


@each_host
@each_guest
def test_float64_inside_with_x64_off(host, guest):
    f = wrapped(guest, lambda xp, x: ((x + 1e-10) - x) * 1e10 * x, dtype="float64")
    assert evaluate(host, f, jnp.asarray(x32)).dtype == jnp.float32
    close(grad(host, lambda x: f(x).sum())(jnp.asarray(x32)), [1, 1, 1], 1e-4)


@each_host
def test_the_callers_modes_do_not_reach_the_guest(host):
    f = gb.wrap(lambda x: x @ x, "torch")
    g = gb.wrap(lambda x: x @ x, "numpy")
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        close(grad(host, f)(jnp.asarray(x32)), 2 * X, 1e-6)
    with gb.no_grad():
        close(grad(host, g)(jnp.asarray(x32)), 2 * X, 1e-6)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


class ThroughNumPy(Once):
    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().numpy()
        return torch.from_numpy(3 * grad.detach().numpy() * x**2)


class Writing(Once):
    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(3 * ctx.saved_tensors[0] ** 2)


@each_host
@pytest.mark.parametrize("function", [Once, ThroughNumPy])
def test_a_backward_that_is_not_differentiable_raises_only_if_that_matters(host, function):
    f, x = gb.wrap(lambda x: function.apply(x) + x * x, "torch"), jnp.asarray(x32)
    first = jax.grad(lambda x: f(x).sum())
    close(evaluate(host, first, x), 3 * X**2 + 2 * X)
    with raises("cannot itself be differentiated"):
        grad(host, lambda x: first(x).sum())(x)
    with raises("cannot itself be differentiated"):
        evaluate(host, lambda x: jax.jvp(f, (x,), (x,)), x)


@each_host
def test_a_backward_that_writes_to_its_gradient(host):
    def both(x, cotangent):
        return jax.vjp(gb.wrap(Writing.apply, "torch"), x)[1](cotangent)[0]

    cotangent = jnp.ones(3)
    close(evaluate(host, both, jnp.asarray(x32), cotangent), 3 * X**2)
    assert cotangent.tolist() == [1, 1, 1]


def dropout(x):
    return torch.nn.functional.dropout(x, 0.5) * torch.rand(x.shape) + torch.randn_like(x) * x


def output_and_gradient(f):
    def both(x):
        y, pullback = jax.vjp(f, x)
        return y, pullback(jnp.ones_like(y))[0]

    return both


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.jit(jax.vmap(f))])
def test_backward_has_the_forwards_mask_and_each_call_another(transform):
    both = transform(output_and_gradient(gb.wrap(dropout, "torch")))
    first, second = both(jnp.ones((2, 32))), both(jnp.ones((2, 32)))
    close(*first)
    close(*second)
    assert (first[0] != second[0]).all()


def test_each_step_of_a_scan_and_each_example_draws_anew():
    f = gb.wrap(dropout, "torch")

    for steps in functools.partial(jax.lax.map, f), jax.vmap(f):
        y, gradient = jax.jit(output_and_gradient(steps))(jnp.ones((2, 32)))
        close(gradient, y)
        assert (y[0] != y[1]).all()


def test_a_random_function_under_checkpoint_and_a_batched_cond():
    f = gb.wrap(dropout, "torch")
    close(*jax.jit(output_and_gradient(jax.checkpoint(f)))(jnp.ones(32)))
    either = jax.vmap(lambda p, x: output_and_gradient(lambda x: jax.lax.cond(p, f, jnp.abs, x))(x))
    y, gradient = either(jnp.array([True, False]), jnp.ones((2, 32)))
    close(y, gradient)
    assert (y[0] != 1).all() and (y[1] == 1).all()


@each_guest
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_a_python_float(guest, derivative):
    close(derivative(wrapped(guest, lambda xp, x: xp.sin(x)))(0.7), derivative(jnp.sin)(0.7))


def test_masks_follow_torchs_seed():
    both, results = jax.jit(output_and_gradient(gb.wrap(dropout, "torch"))), []
    for _ in range(2):
        torch.manual_seed(3)
        results.append(both(jnp.ones(8))[0].tolist())
    assert results[0] == results[1]


def test_another_thread_that_draws_disturbs_nothing():
    random = jax.jit(output_and_gradient(gb.wrap(dropout, "torch")))
    plain = jax.jit(jax.grad(lambda x: wrapped("torch", smooth)(x).sum()))
    random(jnp.ones(64)), plain(x32)
    done = threading.Event()

    def draw():
        while not done.is_set():
            torch.rand(1000)

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(20):
            close(*random(jnp.ones(64)))
            close(plain(x32), SLOPE)
    finally:
        done.set()
        thread.join()


def test_a_draw_on_a_branch_that_the_trial_missed_says_so():
    f = gb.wrap(lambda x: dropout(x) if x.sum() > 10 else x, "torch")
    with raises("draw before any branch"):
        jax.jit(f)(jnp.full(3, 10.0)).block_until_ready()


@pytest.mark.parametrize(
    "f",
    [
        gb.wrap(dropout, "torch", out_shapes=(3,)),
        gb.wrap(lambda x: checkpoint(dropout, x, use_reentrant=False), "torch"),
    ],
)
def test_randomness_without_a_seed_is_right_eagerly_and_raises_under_jit(f):
    close(*output_and_gradient(f)(jnp.ones(3)))
    with raises("could not draw again"):
        grad("jax.jit", lambda x: f(x).sum())(jnp.asarray(x32))


def test_a_second_run_has_the_mask_of_an_eager_first_one():
    f, x = gb.wrap(lambda x: torch.dropout(x * x, 0.5, True), "torch"), jnp.ones(32)
    (y, slope), (_, curvature) = jax.jvp(output_and_gradient(f), (x,), (x,))
    assert set(y.tolist()) == {0, 2}
    close(slope, 2 * y), close(curvature, 2 * y)


@each_host
def test_an_impure_function_raises_where_it_runs_again(host):
    count, generator = itertools.count(2), torch.Generator()
    rewound = jax.checkpoint(gb.wrap(lambda x: x * torch.rand(1, generator=generator), "torch"))
    y, gradient = evaluate(host, output_and_gradient(rewound), jnp.asarray(x32))
    close(gradient, y / X)
    for f in (
        gb.wrap(lambda x: x * next(count), "torch", out_shapes=(3,)),
        gb.wrap(lambda x: x * next(count), "numpy"),
    ):
        y, gradient = evaluate(host, output_and_gradient(f), jnp.asarray(x32))
        close(gradient, y / X)
        with raises("must be pure"):
            grad(host, lambda x, f=f: jax.checkpoint(f)(x).sum())(jnp.asarray(x32))


def test_a_function_that_writes_to_its_own_tensors_does_so_once_eagerly_and_raises_under_jit():
    norm, x = torch.nn.BatchNorm1d(1, affine=False, momentum=1), jnp.asarray(x32)[:, None]
    slope = jax.grad(lambda x: (gb.wrap(norm, "torch")(x) ** 3).sum())
    with raises("must be pure"):
        jax.jit(slope)(x)
    assert norm.num_batches_tracked == 0 and norm.running_mean == 0
    norm.momentum = 0.5
    jax.grad(lambda x: slope(x)[0, 0])(x)  # which runs it again
    assert norm.num_batches_tracked == 1
    close(norm.running_mean, [X.mean() / 2])


@each_guest
def test_a_sharded_array(guest):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("rows",))
    rows = jax.sharding.PartitionSpec("rows")
    x = jax.device_put(np.stack([x32, x32]), jax.sharding.NamedSharding(mesh, rows))
    f = wrapped(guest, smooth)
    by_shard = jax.shard_map(f, mesh=mesh, in_specs=rows, out_specs=rows)
    for each in f, jax.jit(f), by_shard, jax.jit(by_shard):
        close(jax.grad(lambda x, each=each: each(x).sum())(x), np.stack([SLOPE, SLOPE]))


@each_guest
def test_weights_that_every_shard_shares(guest):
    mesh, spec = (
        jax.sharding.Mesh(np.array(jax.devices("cpu")), ("rows",)),
        jax.sharding.PartitionSpec,
    )
    specs = {"in_specs": (spec(), spec("rows")), "out_specs": spec("rows")}
    f = jax.shard_map(wrapped(guest, lambda xp, w, x: x * w), mesh=mesh, **specs)
    close(jax.jit(jax.grad(lambda w: f(w, np.stack([x32, 2 * x32])).sum()))(x32), 3 * X)


@pytest.mark.parametrize("way", ["torch", "numpy"])
def test_a_write_to_an_argument_that_starts_after_tracing_stays_in_the_guest(way):
    config, x = {"writes": False}, jnp.ones(2**13)

    def fn(x):
        square = x.clone() ** 2
        if config["writes"]:
            (x if way == "torch" else x.detach().numpy())[:] = 5
        return square.sum()

    f = jax.jit(jax.value_and_grad(gb.wrap(fn, "torch")))
    for config["writes"] in False, True, True:
        value, grad = f(x)
        assert value == 2**13 and (grad == 2).all() and (x == 1).all()


def test_dropout_that_is_switched_on_after_tracing_raises():
    layer = torch.nn.Dropout().eval()
    f = jax.jit(gb.wrap(layer, "torch"))
    close(f(x32), X)
    layer.train()
    with pytest.raises(Exception, match="random"):
        f(x32).block_until_ready()


def test_a_write_that_state_outside_the_snapshot_starts_raises(tmp_path):
    flag = str(tmp_path / "writes")
    f = jax.jit(
        lambda x: gb.wrap(lambda x: torch.nn.functional.relu(x, os.path.exists(flag)), "torch")(
            x * 2
        )
    )
    f(x32).block_until_ready()
    os.mkdir(flag)
    with pytest.raises(Exception, match="wrote to an argument"):
        f(x32).block_until_ready()


def test_wrapped_functions_nest():
    inner = gb.wrap(np.tanh, "numpy")
    outer = gb.wrap(lambda x: inner(x) * x, "torch")
    close(jax.jit(jax.grad(lambda x: outer(x).sum()))(x32), SLOPE)
    back_in_jax = gb.wrap(jax.jit(jnp.tanh), "jax")
    outer = gb.wrap(lambda x: back_in_jax(x) * x, "torch")
    close(jax.grad(lambda x: outer(x).sum())(x32), SLOPE)
    close(jax.jit(jax.grad(lambda x: outer(x).sum()))(x32), SLOPE)


def test_custom_root_with_a_dense_tangent_solve():
    square = gb.wrap(torch.square, "torch")

    def root(a):
        def tangent_solve(linear, y):
            return y / jax.grad(linear)(y)

        return jax.lax.custom_root(
            lambda z: square(z) - a, 1.0, lambda *_: jnp.sqrt(a), tangent_solve
        )

    close(jax.grad(root)(4.0), 0.25)

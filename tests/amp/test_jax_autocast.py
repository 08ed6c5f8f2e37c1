"""`gb.amp.autocast` on native JAX code, against the same casts written by hand."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec
from libraries import pairings

import gradbridge as gb

HALF, OFF = gb.amp.autocast("bfloat16"), gb.amp.autocast(None)
rng = np.random.default_rng(0)
W, X = (jnp.asarray(rng.normal(size=shape) / 2, "float32") for shape in ((6, 6), (4, 6)))
# XLA would otherwise skip some roundings, wherever it happens to fuse ops.
jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


def by_hand(a, b):
    return (a.astype("bfloat16") @ b.astype("bfloat16")).astype("float32")


def assert_close(ours, theirs, rtol=1e-5):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol, atol=1e-6)


def plain(dot, w, x):
    return jnp.tanh(dot(x, w))


def jitted(dot, w, x):
    return jax.jit(lambda w, x: plain(dot, w, x))(w, x)


def batched(dot, w, x):
    return jax.vmap(lambda row: plain(dot, w, row))(x)


def scanned(dot, w, x):
    return lax.scan(lambda h, w: (plain(dot, w, h), None), x, jnp.stack([w, w.T]))[0]


def branched(dot, w, x):
    return lax.cond(x[0, 0] < 9, lambda: dot(x, w), lambda: x)


def checkpointed(dot, w, x):
    return jax.checkpoint(lambda w: plain(dot, w, x))(w)


def with_jvp(dot, w, x):
    layer = jax.custom_jvp(lambda w, x: dot(x, w))
    layer.defjvp(lambda p, t: (dot(p[1], p[0]), 2 * dot(p[1], t[0])))
    return layer(w, x)


def with_vjp(dot, w, x):
    layer = jax.custom_vjp(lambda w, x: dot(x, w))
    layer.defvjp(lambda w, x: (dot(x, w), x), lambda x, grad: (2 * dot(x.T, grad), None))
    return layer(w, x)


def sharded(dot, w, x):
    mesh, rows = jax.make_mesh((2,), ("i",), (AxisType.Auto,)), PartitionSpec("i")
    layer = jax.shard_map(functools.partial(plain, dot), mesh=mesh, in_specs=rows, out_specs=rows)
    return layer(jnp.concatenate([w, w.T]), x)


STRUCTURES = [plain, jitted, batched, scanned, branched, checkpointed, with_jvp, with_vjp, sharded]
PLACES = {
    "inside grad": lambda block, f: jit(jax.value_and_grad(block(f))),
    "around grad": lambda block, f: jit(block(jax.value_and_grad(f))),
    "around jit": lambda block, f: block(jit(jax.value_and_grad(f))),
    "between grad and jit": lambda block, f: jit(jax.value_and_grad(block(jax.jit(f)))),
}


def loss_of(structure, dot):
    return lambda w: (structure(dot, w, X) * X).sum()


@functools.cache
def expected(structure, dot):
    return jit(jax.value_and_grad(loss_of(structure, dot)))(W)


@pytest.mark.parametrize(("structure", "place"), pairings(STRUCTURES, PLACES))
def test_products_take_half_operands_in_both_passes(structure, place):
    found = PLACES[place](HALF, loss_of(structure, jnp.matmul))(W)
    assert_close(found, expected(structure, by_hand))


@pytest.mark.parametrize("structure", [checkpointed, with_jvp, with_vjp])
def test_the_same_without_jit(structure):
    loss = loss_of(structure, jnp.matmul)
    for step in jax.value_and_grad(HALF(loss)), HALF(jax.value_and_grad(loss)):
        assert_close(step(W), expected(structure, by_hand))


@pytest.mark.parametrize(("structure", "place"), pairings([plain, with_vjp, scanned], PLACES))
def test_none_keeps_both_passes_of_a_part_in_float32(structure, place):
    def loss(dot, block):
        return lambda w: dot(block(structure)(jnp.matmul, w, X), W).sum()

    reference = jit(jax.value_and_grad(loss(by_hand, lambda f: f)))(W)
    assert_close(PLACES[place](HALF, loss(jnp.matmul, OFF))(W), reference)
    if structure is not scanned:
        assert_close(HALF(jax.value_and_grad(loss(jnp.matmul, OFF)))(W), reference)


def test_the_casts_by_hand_differ_from_float32():
    with pytest.raises(AssertionError):
        assert_close(expected(plain, jnp.matmul)[1], expected(plain, by_hand)[1], rtol=1e-4)


def test_a_while_loop_forward_mode_and_second_order():
    def looped(dot, w):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, dot(c[1], w)), (0, X))[1]

    def results(dot, block):
        slope = jax.grad(lambda w: jax.grad(block(loss_of(plain, dot)))(w).sum())
        return jit(lambda w: (block(looped)(dot, w), slope(w)))(W)

    assert_close(results(jnp.matmul, HALF), results(by_hand, lambda f: f))
    tangent = jax.jvp(HALF(lambda w: X @ w), [W], [W.T])[1]
    assert_close(tangent, by_hand(X, W.T))


def test_an_eager_shard_map_and_a_block_inside_a_loop_body():
    assert_close(HALF(sharded)(jnp.matmul, W, X), sharded(by_hand, W, X))
    inside = jit(lambda w: scanned(HALF(jnp.matmul), w, X))(W)
    assert_close(inside, jit(lambda w: scanned(by_hand, w, X))(W))


def test_convolutions_and_einsums():
    def both(cast, x, w):
        image, kernel = cast(x[None, None]), cast(w[None, None, :2, :2])
        return lax.conv(image, kernel, (1, 1), "SAME"), jnp.einsum("ij,kj", cast(x), cast(w))

    reference = jax.tree.map(jnp.float32, both(jnp.bfloat16, X, W))
    assert_close(HALF(both)(jnp.asarray, X, W), reference)


def test_the_innermost_block_decides():
    def nested(w):
        with OFF, gb.amp.autocast("float16"):
            return X @ w

    reference = (X.astype("float16") @ W.astype("float16")).astype("float32")
    assert_close([HALF(nested)(W), HALF(jit(nested))(W)], [reference] * 2)


@pytest.mark.parametrize("transform", [lambda f: f, jit], ids=["eager", "jit"])
def test_what_the_user_wrote_is_respected(transform):
    def written(x, w):
        x16, w16 = x.astype("float16"), w.astype("float16")
        return (
            jnp.matmul(x, w, precision="highest"),
            x16 @ w16,
            x16.astype("float32") @ w16.astype("float32").T,
            x16.astype("float32")[:, :3] @ w16.astype("float32")[:3],
            jnp.exp(x16.astype("float32")).astype("float16").astype("float32"),
            x.sum(0).astype("float16").astype("float32"),
            (x * 9).astype("int32") @ (w * 9).astype("int32"),
        )

    assert_close(HALF(transform(written))(X, W), transform(written)(X, W))
    with jax.enable_x64(True):
        wide = W.astype("float64")
        np.testing.assert_array_equal(HALF(transform(jnp.matmul))(wide, wide), wide @ wide)
        to_float64 = transform(functools.partial(lax.dot, preferred_element_type="float64"))
        np.testing.assert_allclose(HALF(to_float64)(X, W), np.float64(X) @ np.float64(W), 1e-5)


def test_linear_algebra_stays_in_float32_in_both_passes():
    def loss(a):
        solved = jnp.linalg.solve(a, W) + jnp.linalg.cholesky(a) + jnp.linalg.qr(a)[1]
        return solved.sum() + jnp.linalg.eigh(a)[0][0] + jnp.linalg.svd(a, False)[1][0]

    a, step = W @ W.T + jnp.eye(6), jit(jax.value_and_grad(loss))
    assert_close(HALF(step)(a), step(a))
    if jax.__version_info__ < (0, 12, 2):  # which refuses half operands before any block sees them
        # Without the block, JAX has no kernel for this.
        half = HALF(jit(jnp.linalg.solve))(a.astype("float16"), W.astype("float16"))
        np.testing.assert_allclose(half, np.linalg.solve(a, W), atol=5e-3)


NORMS = {
    "power": lambda x: x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6),
    "product": lambda x: x / jnp.sqrt((x * x).mean(-1, keepdims=True)),
    "variance": lambda x: (x - x.mean()) / jnp.sqrt(x.var()),
    "norm": lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    "logsumexp": lambda x: jnp.log(jnp.exp(x / 32).sum(-1)),
}


@pytest.mark.parametrize(("name", "transform"), pairings(NORMS, [jit, lambda f: f]))
def test_a_norm_of_float16_values_does_not_overflow(name, transform):
    norm, x = NORMS[name], (X * 1000).astype("float16")
    exact = norm(x.astype("float32"))
    assert not np.allclose(norm(x), exact, atol=0.1)
    found = gb.amp.autocast("float16")(transform(norm))(x)
    assert found.dtype == x.dtype
    np.testing.assert_allclose(found, exact, rtol=2e-3, atol=2e-3)


MOVES = {
    "slice": lambda s: s[1:],
    "gather": lambda s: s[np.array([2, 0])],
    "dynamic slice": lambda s: lax.dynamic_slice(s, [1], [2]),
    "running sum": lambda s: jnp.cumsum(s)[-1],
    "join": lambda s: jnp.pad(
        jnp.stack([s, jnp.concatenate([s[1:], s[:1]])]), 1, constant_values=1
    ),
    "order": lambda s: jnp.sort(s)[:2] + lax.top_k(s, 2)[0] + lax.cummax(s)[1:],
    "nearest": lambda s: s[jnp.argmin(s)],
    "round": jnp.floor,
    "psum": jax.vmap(lambda s: lax.psum(s, "rows"), axis_name="rows"),
}


def test_squares_that_are_moved_before_their_root_do_not_overflow():
    def roots(x):
        return {name: jnp.sqrt(move(x**2)).sum() for name, move in MOVES.items()}

    x, block = np.float16([500, 300, 400]), gb.amp.autocast("float16")
    found, exact = (
        jit(lambda x, f=f: (f(x), jax.jacrev(f)(x)))(x.astype(dtype))
        for f, dtype in ((block(roots), "float16"), (roots, "float32"))
    )
    assert_close(found, jax.tree.map(np.float16, exact), rtol=2e-3)


def test_a_norm_across_shards_does_not_overflow():
    mesh, split = jax.make_mesh((2,), ("i",), (AxisType.Auto,)), PartitionSpec("i")

    @jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
    def norm(h):
        return h / jnp.sqrt(lax.psum((h**2).sum(), "i"))

    assert gb.amp.autocast("float16")(jit(norm))(np.float16([300] * 4)).tolist() == [0.5] * 4


def test_a_check_for_overflow_sees_the_value_that_leaves_the_block():
    with gb.amp.autocast("float16"):
        square = jnp.float16(300) ** 2
        assert jnp.isinf(square) and not jnp.isfinite(square)
    assert square == np.inf


def test_the_gradient_of_a_float16_norm():
    def loss(x):
        return (NORMS["power"](x).astype("float32") * W[:4]).sum() * 1000

    x = (X * 1000).astype("float16")
    found = jax.grad(gb.amp.autocast("float16")(loss))(x)
    np.testing.assert_allclose(found, jax.grad(loss)(x.astype("float32")), atol=5e-3)


def test_a_jitted_function_compiles_once_for_each_setting(caplog):
    @jax.jit
    def product(w):
        return X @ w

    def results():
        return [block(product)(W) for block in (HALF, lambda f: f, gb.amp.autocast("float16"))]

    first = results()
    with jax.log_compiles():
        again = results()
    assert not [each.message for each in caplog.records if "Compiling" in each.message]
    assert_close(again, first)
    assert len({float(each.sum()) for each in first}) == 3


def test_a_callback_leaves_no_float32_program_under_the_blocks_key():
    product = jit(lambda w: X @ w)
    with HALF:
        jax.debug.callback(product, W)
        assert_close(product(W), by_hand(X, W))


def test_donation_and_mutable_references():
    @functools.partial(jit, donate_argnums=0)
    def step(w, total):
        total[...] += X @ w
        return w + 1

    w, total = W + 0, jax.new_ref(jnp.zeros_like(X))
    HALF(step)(w, total)
    assert w.is_deleted()
    assert_close(total[...], by_hand(X, W))


def test_nnx_updates_its_state_inside_the_block():
    from flax import nnx  # which does not load under every JAX that the other tests serve

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(6, 6, rngs=rngs), nnx.BatchNorm(6, momentum=0.0, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
    with HALF:
        model(X)
        assert_close(layers[1].mean[...], by_hand(X, layers[0].kernel[...]).mean(0))
        grads = nnx.jit(nnx.grad(lambda model: model(X).sum()))(model)
    assert {each.dtype.name for each in jax.tree.leaves(grads)} == {"float32"}


def test_a_block_inside_a_linen_module_and_around_an_equinox_model():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            with HALF:
                return nn.Dense(6, use_bias=False, kernel_init=lambda *_: W)(x)

    assert_close(Model().init_with_output(jax.random.key(0), X)[0], by_hand(X, W))
    layer = eqx.nn.Linear(6, 6, key=jax.random.key(0))
    assert_close(HALF(layer)(X[0]), by_hand(layer.weight, X[0]) + layer.bias)


def test_the_tape_on_jax_arrays_keeps_its_own_precision():
    def gradient():
        w = gb.tensor(W, requires_grad=True)
        with OFF:
            loss = gb.xp.sum((X @ w) ** 2)
        loss.backward()
        return w.grad

    assert_close(HALF(gradient)(), gradient())


def test_nothing_is_left_after_blocks_that_raise_or_end_out_of_order():
    def inside(block):
        with block:
            yield

    first, second = inside(HALF), inside(gb.checkpointing("balanced"))
    next(first), next(second), first.close()
    assert_close(X @ W, np.asarray(X) @ np.asarray(W))
    second.close()
    with pytest.raises(TypeError), HALF:
        X @ X
    with jax.set_mesh(None):  # which JAX refuses under any trace
        assert_close(X @ W, np.asarray(X) @ np.asarray(W))


def test_no_tracer_leaks():
    with jax.checking_leaks():
        for place in PLACES.values():
            place(HALF, lambda w: NORMS["power"]((X @ w).astype("float16")).sum())(W)

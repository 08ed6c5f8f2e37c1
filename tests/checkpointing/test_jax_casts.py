"""Casts of native JAX arrays under "balanced": what jax.vjp keeps, and the gradients."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradbridge as gb

BRIDGE = gb.AutodiffBridge(gb.Backend("jax", dtype="float32"), gb.Backend("jax", dtype="bfloat16"))
down, up = BRIDGE.into_target, BRIDGE.from_target

rng = np.random.default_rng(0)
W = jnp.asarray(rng.normal(size=(24, 40)) / 4, jnp.float32)
X = jnp.asarray(rng.normal(size=(3, 24)), jnp.bfloat16)
STACK = jnp.asarray(rng.normal(size=(2, 24, 24)) / 4, jnp.float32)


def total(y):
    return jnp.sin(y.astype(jnp.float32)).sum()


def residuals(fn, *args):
    return jax.tree.leaves(jax.vjp(fn, *args)[1])


def kept(fn, *args, size=W.size):
    """The dtypes of the residuals that are as large as the weight."""
    return sorted(each.dtype.name for each in residuals(fn, *args) if each.size == size)


def assert_same_bits(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(a.astype(jnp.float32), b.astype(jnp.float32))


def assert_same_but_for_rounding(ours, theirs):
    """XLA skips roundings where it fuses ops, and a sum of gradients may take another order."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a.astype(jnp.float32), b.astype(jnp.float32), 0.02, 0.02)


def matmul(w, x):
    return total(x @ down(w))


def three_readers(w, x):
    low = down(w)
    return total(x @ low) + total((x * 3) @ low) + total((x @ low) @ low.T)


def rearranged(w, x):
    return total(jnp.einsum("abc,xc->xab", down(w).T.reshape(4, 10, 24), x))


def jitted_reader(w, x):
    return total(jax.jit(lambda w, x: jnp.tanh(w.T @ x.T))(down(w), x))


def batched(w, x):
    return total(jax.vmap(lambda column: x @ down(column), in_axes=1)(w))


MODELS = [matmul, three_readers, jitted_reader, *map(jax.jit, (matmul, rearranged, batched))]


@pytest.mark.parametrize("fn", MODELS)
def test_the_weight_is_kept_in_place_of_its_cast(fn):
    assert set(kept(fn, W, X)) == {"bfloat16"}
    expected = jax.grad(fn, (0, 1))(W, X)
    with gb.checkpointing("balanced"):  # the same jitted function, so its cache must miss
        assert kept(fn, W, X) == ["float32"]
        assert_same_but_for_rounding(jax.grad(fn, (0, 1))(W, X), expected)


@pytest.mark.parametrize("model", [three_readers, rearranged])
@pytest.mark.usefixtures("optimized_xla")
def test_a_jitted_gradient_has_the_same_bits(model):
    # Left to itself, XLA may skip a rounding wherever it happens to fuse.
    exact = {"xla_allow_excess_precision": False}
    step = jax.jit(jax.grad(model, (0, 1)), compiler_options=exact)
    expected = step(W, X)
    with gb.checkpointing("balanced"):
        assert_same_bits(step(W, X), expected)


def test_the_residual_is_the_weights_own_buffer():
    with gb.checkpointing("balanced"):
        (large,) = (each for each in residuals(matmul, W, X) if each.size == W.size)
    assert large.unsafe_buffer_pointer() == W.unsafe_buffer_pointer()


def test_backward_redoes_the_cast_and_no_matmul():
    def count(name):
        return str(jax.make_jaxpr(jax.grad(matmul, (0, 1)))(W, X)).count(name)

    matmuls, casts = count("dot_general"), count(":bf16[24,40] = convert_element_type")
    with gb.checkpointing("balanced"):
        assert count("dot_general") == matmuls == 3
        assert count(":bf16[24,40] = convert_element_type") > casts


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_the_block_may_be_inside_the_function(transform):
    def inside(w, x):
        with gb.checkpointing("balanced"):
            return matmul(w, x)

    assert kept(transform(inside), W, X) == ["float32"]
    assert kept(transform(matmul), W, X) == ["bfloat16"]


def test_none_suspends_it():
    with gb.checkpointing("balanced"), gb.checkpointing("none"):
        assert kept(matmul, W, X) == ["bfloat16"]


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_frozen_weight(transform):
    def loss(x):
        return transform(matmul)(W, x)

    expected = jax.grad(loss)(X)
    with gb.checkpointing("balanced"):
        assert kept(loss, X) == ["float32"]
        assert_same_but_for_rounding(jax.grad(loss)(X), expected)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_an_activation_is_kept_in_the_narrower_dtype(transform):
    def widened(x, w):
        return total(up(x * 2) @ w)

    def narrowed(x, w):
        return total(down(x * 2) @ w)

    assert kept(transform(widened), X, W, size=X.size) == ["float32"]
    expected = jax.grad(transform(widened), (0, 1))(X, W)
    with gb.checkpointing("balanced"):
        assert kept(transform(widened), X, W, size=X.size) == ["bfloat16"]
        assert kept(transform(narrowed), up(X), down(W), size=X.size) == ["bfloat16"]
        assert_same_bits(jax.grad(transform(widened), (0, 1))(X, W), expected)


def test_a_cast_of_a_cast():
    def loss(w, x):
        return total(x.astype(jnp.float32) @ up(down(w)))

    expected = jax.grad(loss, (0, 1))(W, X)
    with gb.checkpointing("balanced"):
        large = [each for each in residuals(loss, W, X) if each.size == W.size]
        assert_same_bits(jax.grad(loss, (0, 1))(W, X), expected)
    assert [each.unsafe_buffer_pointer() for each in large] == [W.unsafe_buffer_pointer()]


@pytest.mark.parametrize("cast_inside", [False, True])
def test_layers_in_a_scan(cast_inside):
    def layer(h, w):
        return jnp.tanh(h @ (down(w) if cast_inside else w)), None

    def loss(stack, x):
        return total(jax.lax.scan(layer, x, stack if cast_inside else down(stack))[0])

    assert kept(loss, STACK, X, size=STACK.size) == ["bfloat16"]
    expected = jax.grad(loss, (0, 1))(STACK, X)
    with gb.checkpointing("balanced"):
        assert kept(loss, STACK, X, size=STACK.size) == ["float32"]
        assert_same_bits(jax.grad(loss, (0, 1))(STACK, X), expected)


def test_forward_mode_and_second_order():
    bridge = gb.AutodiffBridge(
        gb.Backend("jax", dtype="float16"), gb.Backend("jax", dtype="float32")
    )
    x = jnp.asarray([0.5, -1.25, 2.0], jnp.float16)

    def cubes(x):
        wide = bridge.into_target(x)
        return (wide * wide * wide).sum()

    with gb.checkpointing("balanced"):
        assert_same_bits(jax.jacfwd(cubes)(x), 3 * x.astype(jnp.float32) ** 2)
        assert_same_bits(jax.hessian(cubes)(x), jnp.diag(6 * x))
        assert_same_bits(jax.jacrev(jax.grad(cubes))(x), jnp.diag(6 * x))


def test_other_readers_are_left_to_jax():
    @jax.custom_vjp
    def flipped(x):
        return x

    flipped.defvjp(lambda x: (x, None), lambda _, grad: (-grad,))
    seen = []
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    split = jax.sharding.PartitionSpec("i")

    def loss(w):
        low = down(w)
        jax.debug.callback(lambda value: seen.append(value.shape), low)
        if low[0, 0] > 100:  # Python control flow needs real values
            return 0.0
        sharded = jax.shard_map(jnp.sin, mesh=mesh, in_specs=split, out_specs=split)(low)
        chosen = jax.lax.cond(True, jnp.sin, jnp.cos, low)
        frozen = jax.lax.stop_gradient(low) * jax.checkpoint(jnp.cos)(low)
        return sum(map(total, (jax.nn.relu(low), flipped(low), sharded, chosen, frozen)))

    expected = jax.grad(loss)(W)
    with gb.checkpointing("balanced"):
        assert_same_but_for_rounding(jax.grad(loss)(W), expected)
    jax.effects_barrier()
    assert seen == [W.shape] * 2


def test_eager_steps_compile_once(caplog):
    with gb.checkpointing("balanced"):
        jax.grad(matmul, (0, 1))(W, X)
        with jax.log_compiles():
            jax.grad(matmul, (0, 1))(W, X)
    assert [record.message for record in caplog.records if "Compiling" in record.message] == []


def test_nothing_is_left_after_an_exception():
    def fails(w):
        total(X @ down(w))
        raise KeyError

    state = jax.extend.core.get_opaque_trace_state()
    w = W + 1
    alive = weakref.ref(w)
    with pytest.raises(KeyError), gb.checkpointing("balanced"):
        jax.grad(fails)(w)
    del w
    gc.collect()
    assert alive() is None
    assert jax.extend.core.get_opaque_trace_state() == state
    assert kept(matmul, W, X) == ["bfloat16"]


def test_no_tracer_leaks():
    with gb.checkpointing("balanced"), jax.checking_leaks():
        assert kept(jax.jit(three_readers), W, X) == ["float32"]

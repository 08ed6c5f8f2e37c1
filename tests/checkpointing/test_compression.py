"""`compress="int8"`: less memory, a gradient that is near, and no error where one would hurt."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from replay_checks import Block, assert_same_bits, bf16, convnet, grads, leaf, plain
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradbridge as gb
from gradbridge.adapters._contract import registry
from gradbridge.adapters._saving import codecs

F = nn.functional
N = 64  # a square of this side is the smallest that is compressed
each_strategy = pytest.mark.parametrize("strategy", ["none", "balanced"])


def int8(strategy):
    return functools.partial(gb.checkpointing, strategy, compress="int8")


def distance(found, expected):
    found, expected = (torch.cat([x.flatten().float() for x in xs]) for xs in (found, expected))
    return float((found - expected).norm() / expected.norm())


def step(block, forward, leaves, **options):
    """The loss, the gradients and the trace of one step."""
    torch.manual_seed(0)
    with gb.trace() as report, block():
        loss = forward()
    return loss, grads(loss, leaves, **options), report


def allocated(block, forward):
    """What a forward allocates and does not free, by the allocator's own account."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile, block():
        loss = forward()
    assert loss.requires_grad
    return sum(x.nbytes() for x in profile.kineto_results.events() if x.name() == "[memory]")


def round_trip(codec, array):
    adapter = registry.owner_of(array)
    parts = codec.encode(adapter, array)
    return codec.decode(adapter, array.shape[0], array.dtype, *parts)


@settings(max_examples=60)
@given(
    st.sampled_from(["float16", "float32", "float64"]).flatmap(
        lambda dtype: arrays.arrays(dtype, st.integers(1, 100))
    ),
    st.sampled_from(["numpy", "torch"]),
)
def test_each_value_is_within_half_a_step_or_exact(values, library):
    found = gb.convert(round_trip(codecs.INT8, gb.convert(values, library)), "numpy")
    ordinary = np.abs(values) < np.finfo(values.dtype).max
    np.testing.assert_array_equal(found[~ordinary], values[~ordinary])
    assert (found[values == 0] == 0).all()
    for start in range(0, len(values), codecs.GROUP):
        group = slice(start, start + codecs.GROUP)
        before, after = (x[group][ordinary[group]].astype(float) for x in (values, found))
        rounding = np.finfo(values.dtype)
        bound = np.abs(before).max(initial=0) * (0.5 / codecs.LEVELS + 2 * float(rounding.eps))
        assert (np.abs(after - before) <= bound + float(rounding.smallest_subnormal)).all()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_bfloat16_and_bits(library):
    values = np.r_[np.linspace(-1, 1, 70000), np.inf, -np.inf, np.nan].astype("float32")
    found = round_trip(codecs.INT8, gb.convert(values, library, dtype="bfloat16"))
    np.testing.assert_allclose(gb.convert(found, "numpy", dtype="float32"), values, atol=0.01)
    mask = np.random.default_rng(0).random(1001) < 0.5
    assert (gb.convert(round_trip(codecs.BITS, gb.convert(mask, library)), "numpy") == mask).all()


def transformer(dropout=0.0):
    return nn.Sequential(Block(N, dropout), Block(N, dropout)), torch.randn(4, 64, N)


def images():
    return convnet()[0], torch.randn(4, 4, 24, 24)


@each_strategy
@pytest.mark.parametrize("build", [transformer, functools.partial(transformer, 0.2), images])
@pytest.mark.parametrize("autocast", [False, True])
def test_models_hold_less_and_get_a_near_gradient(build, strategy, autocast):
    model, x = build()
    forward, weights = (
        bf16(autocast)(lambda: F.silu(model(x).float()).sum()),
        list(model.parameters()),
    )
    loss, expected, _ = step(plain, forward, weights)
    ours, found, report = step(int8(strategy), forward, weights)
    assert_same_bits(ours, loss)
    assert 0 < distance(found, expected) < 0.03
    exact = allocated(functools.partial(gb.checkpointing, strategy), forward)
    share = 0.85 if autocast else 0.65 if build is images else 0.5  # Hardswish's input is exact
    assert allocated(int8(strategy), forward) < share * exact
    assert report.bytes_compressed > report.bytes_stored / 2 and not report.bytes_offloaded


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class SavesItsResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, graph):
        with torch.set_grad_enabled(graph):
            ctx.save_for_backward(y := x * 2)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.saved_tensors[0], None


def beside_a_tolerant_op(h):
    out = Custom.apply(h)
    with torch.no_grad():
        F.silu(h)
    return out


EXACT = {
    "max": lambda h: h.amax(1),
    "log": lambda h: h.abs().log(),
    "division": lambda h: 1 / h,
    "cross entropy": lambda h: F.cross_entropy(h, torch.arange(N)),
    "binary cross entropy": lambda h: F.binary_cross_entropy(h.sigmoid(), torch.ones(N, N)),
    "a value that a tolerant op saved first": lambda h: F.silu(h) + h.log(),
    "a phase": lambda h: (100 * h).sin() + (100 * h).cos(),
    "the log of a softmax": lambda h: (h.softmax(1) + 1e-9).log(),
    "the log of a sigmoid": lambda h: (h.sigmoid() + 1e-9).log(),
    "relu6": F.relu6,
    "leaky relu": F.leaky_relu,
    "selu": F.selu,
    "hardsigmoid": F.hardsigmoid,
    "a norm of each feature": lambda h: F.batch_norm(h, None, None, training=True).abs(),
    "a norm of short rows": lambda h: F.layer_norm(h.view(-1, 4), (4,))[:, 0],
    "relu": torch.relu,
    "relu in place": lambda h: (h + 1).relu_(),
    "a mask": lambda h: h.masked_fill(h > 0.01, 0),
    "indices": lambda h: h.sort().values,
    "small": lambda h: F.silu(h[:8].clone()),
    "one statistic a row": lambda h: F.silu(h.reshape(-1, 1)),
    "a custom function": Custom.apply,
    "a custom function that ends in a tolerant op": lambda h: SavesItsResult.apply(h, False),
    "a custom function with a graph of its own": lambda h: SavesItsResult.apply(h, True),
    "a custom function, then a tolerant op": lambda h: Custom.apply(h) + h * 2,
    "a custom function, then a tolerant op without a graph": beside_a_tolerant_op,
    "a slice of a large tensor": lambda h: F.silu(h.repeat(16, 1)[:N]),
    "complex": lambda h: torch.complex(h, h).square().imag,
}


@each_strategy
@pytest.mark.parametrize("op", EXACT.values(), ids=EXACT)
def test_what_stays_exact(op, strategy):
    a, b = leaf(N, N), leaf(N, N)

    def forward():
        return op(a @ b).sum()

    assert_same_bits(step(int8(strategy), forward, [a])[:2], step(plain, forward, [a])[:2])


@each_strategy
@pytest.mark.parametrize("kind", ["trained", "frozen", "cached", "computed"])
def test_weights_stay_exact(strategy, kind):
    w, x = nn.Parameter(torch.randn(N, N), requires_grad=kind != "frozen"), leaf(2, N)

    def forward():
        return F.linear(x, w.tanh() * 2 if kind == "computed" else w).float().sum()

    with bf16():
        expected = step(plain, forward, [x])[1]
        if kind != "cached":
            torch.clear_autocast_cache()
        _, found, report = step(int8(strategy), forward, [x])
    assert_same_bits(found, expected)
    assert not report.bytes_compressed


@each_strategy
def test_attention_keeps_all_that_goes_into_its_exponential(strategy):
    qkv, bias = leaf(3, 8, 8, N, 8), torch.randn(8, 8, N, N)

    def forward():
        return F.scaled_dot_product_attention(*(each.flip(0) for each in qkv), attn_mask=bias).sum()

    _, found, report = step(int8(strategy), forward, [qkv])
    assert report.bytes_compressed == qkv.nbytes * 2 // 3  # the values and the result
    assert distance(found, step(plain, forward, [qkv])[1]) < 0.03


@each_strategy
def test_the_probabilities_of_written_out_attention_are_compressed(strategy):
    scores, v = leaf(2, 2, N, N), leaf(N, 4)

    def forward():
        return (scores.flip(0).softmax(-1) @ v).square().sum()

    _, found, report = step(int8(strategy), forward, [scores, v])
    assert report.bytes_compressed == scores.nbytes
    assert distance(found, step(plain, forward, [scores, v])[1]) < 0.03


@each_strategy
def test_the_values_of_a_fused_projection_are_compressed_apart(strategy):
    x, w = torch.randn(4, N, 16), leaf(16, 3 * N)

    def forward():
        qkv = (x @ w / 4).flip(0).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*qkv).sum()

    _, found, report = step(int8(strategy), forward, [w])
    one = 4 * N * N * 4
    assert report.bytes_compressed == x.nbytes + 2 * one  # the values and the result
    assert report.bytes_stored < 2.8 * one
    assert distance(found, step(plain, forward, [w])[1]) < 0.03


def test_autocasts_cache_does_not_hold_the_weights_casts():
    layers = nn.Sequential(*(nn.Linear(N, N) for _ in range(8)))
    with bf16():
        held = allocated(int8("balanced"), lambda: layers(leaf(1, N)).sum())
    assert held < 2 * N * N


@each_strategy
def test_a_storage_that_is_saved_twice_is_compressed_once(strategy):
    w = leaf(N, N)

    def forward():
        h = w @ w
        return (F.silu(h) + F.gelu(h.T) + h @ w).sum()

    _, found, report = step(int8(strategy), forward, [w], retain_graph=True)
    assert (report.bytes_compressed, report.bytes_stored) == (4 * N * N, N * N * 36 // 32)
    assert distance(found, step(plain, forward, [w])[1]) < 0.05
    assert "compressed from 16.0 KiB" in repr(report)


@each_strategy
def test_non_finite_values_reach_the_gradient(strategy):
    w, h = leaf(N, N), torch.randn(N, N)
    h[0, :3] = torch.tensor([math.inf, -math.inf, math.nan])
    _, (found,), report = step(int8(strategy), lambda: (w * h).sum(), [w])
    torch.testing.assert_close(found, h, atol=0.03, rtol=0, equal_nan=True)
    assert report.bytes_compressed == h.nbytes


@each_strategy
@pytest.mark.parametrize("inside", [False, True])
def test_an_edit_of_a_compressed_tensor_does_no_harm(strategy, inside):
    w, h = leaf(N, N), torch.randn(N, N)
    expected = h.clone()
    with int8(strategy)():
        loss = (w * h).sum()
        if inside:
            loss = loss + (w * h.mul_(2)).sum()
    h.zero_()
    torch.testing.assert_close(grads(loss, [w])[0], expected * (1 + 2 * inside), atol=0.06, rtol=0)


def test_an_inner_block_without_it_is_exact():
    a, b, w = leaf(N, N), leaf(N, N), leaf(N, N)
    with int8("balanced")():
        h = a @ b
        other = F.silu(h).sum()
        with gb.checkpointing("balanced"):
            loss = ((h + 1) * w).sum()
    assert_same_bits(grads(loss + other, [w])[0], h.detach() + 1)


@each_strategy
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_inputs_of_torchs_checkpoint(strategy, reentrant):
    def run(block):
        torch.manual_seed(0)
        model, x = transformer()
        with gb.trace() as report, block():
            loss = checkpoint(model[1], model[0].out(x), use_reentrant=reentrant).sum()
        loss.backward()
        return [each.grad for each in model[1].parameters()], report.bytes_compressed / x.nbytes

    found, compressed = run(int8(strategy))
    assert compressed == 2 and 0 < distance(found, run(plain)[0]) < 0.03


@pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning")
@each_strategy
def test_what_a_compiled_block_saves(strategy):
    """Its input, which has as many elements as its weight, and two results. Not the queries."""
    weight, x = nn.Parameter(torch.randn(N * 8, N) / 8), leaf(N * 8, N)

    def block(x, weight):
        q = F.silu(F.linear(x, weight)).view(8, 8, N, N)
        return F.scaled_dot_product_attention(q, q, q).float().sum()

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    forward = bf16()(lambda: compiled(x.flip(0), weight))
    try:
        _, expected, _ = step(plain, forward, [x, weight])
        for _ in range(2):
            _, found, report = step(int8(strategy), forward, [x, weight])
            assert report.bytes_compressed == 2 * (x.numel() + 2 * (8 * N) ** 2)
            assert 0 < distance(found, expected) < 0.05
    finally:
        torch.compiler.reset()


def compiled_steps(op, **options):
    """The gradient of `op`, broken down as Inductor would, without and with int8. And the trace."""
    a, b = leaf(N, N), leaf(N, N)
    compiled = torch.compile(
        lambda a, b: op(a @ b).sum(), backend="aot_eager_decomp_partition", **options
    )
    try:
        _, expected, _ = step(plain, lambda: compiled(a, b), [a])
        return expected, *step(int8("none"), lambda: compiled(a, b), [a])[1:]
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize("name", ["max", "log", "division", "cross entropy", "a phase"])
def test_what_stays_exact_in_a_compiled_function(name):
    expected, found, _ = compiled_steps(EXACT[name])
    assert_same_bits(found, expected)


@pytest.mark.parametrize(("op", "dynamic"), [(F.gelu, False), (F.silu, True)])
def test_a_compiled_activation_tolerates_int8(op, dynamic):
    expected, found, report = compiled_steps(op, dynamic=dynamic)
    assert report.bytes_compressed == 4 * N * N and 0 < distance(found, expected) < 0.03


@pytest.mark.parametrize("options", [{"compress": "int4"}, {"compress": True}, {"offload": "disk"}])
def test_an_unknown_option_names_the_choice(options):
    with pytest.raises(gb.BridgeError, match=r'Pass "(int8|cpu)" or None'):
        gb.checkpointing("balanced", **options)


class TestTheTape:
    def step(self, block, forward, library="numpy"):
        rng = np.random.default_rng(0)
        a, b = (gb.convert(rng.normal(size=(N, N)).astype("f4") / 4, library) for _ in range(2))
        a, b = (gb.tensor(each, requires_grad=True) for each in (a, b))
        with gb.trace() as report, block():
            loss = forward(a @ b, b).sum()
        loss.backward()
        return [gb.convert(each, "torch") for each in (loss.data, a.grad, b.grad)], report

    @each_strategy
    @pytest.mark.parametrize("library", ["numpy", "torch"])
    def test_it_stores_less_and_gets_a_near_gradient(self, strategy, library):
        def forward(h, w):
            return gb.xp.gelu(gb.xp.relu(gb.xp.tanh(h) @ w) @ w + 1) * h

        (loss, *found), report = self.step(int8(strategy), forward, library)
        exact = functools.partial(gb.checkpointing, strategy)
        (expected_loss, *expected), before = self.step(exact, forward, library)
        assert_same_bits(loss, expected_loss)
        assert 0 < distance(found, expected) < 0.03
        assert report.bytes_stored < 0.4 * before.bytes_stored

    @each_strategy
    @pytest.mark.parametrize(
        "forward",
        [
            lambda h, _: h.max(axis=1),
            lambda h, _: np.log(np.abs(h)),
            lambda h, _: gb.xp.silu(h) + 1 / h,
            lambda h, _: np.sin(100 * h) + np.cos(100 * h),
            lambda h, _: np.log(gb.xp.softmax(h) + 1e-9),
            lambda h, _: np.log(gb.xp.sigmoid(h) + 1e-9),
            lambda h, _: gb.xp.relu(h),
            lambda h, _: np.where(h > 0, h, 0),
            lambda h, w: h.sum() + np.ones((2, N), "f2") @ w.astype("f2").T.sum(0),
            lambda h, w: h[:2] @ (w * 2).T,
        ],
    )
    def test_what_stays_exact(self, strategy, forward):
        assert_same_bits(self.step(int8(strategy), forward)[0], self.step(plain, forward)[0])

    @each_strategy
    def test_views_share_one_copy(self, strategy):
        def forward(h, w):
            return gb.xp.silu(h.T) + gb.xp.gelu(h) + h.reshape(-1).reshape(N, N) @ w

        found, report = self.step(int8(strategy), forward)
        assert report.bytes_compressed == 4 * N * N
        assert distance(found, self.step(plain, forward)[0]) < 0.01

    def test_approximations_stay_in_the_block(self):
        w, v = (
            gb.tensor(np.random.default_rng(x).random((N, N)), requires_grad=True) for x in (0, 1)
        )
        with int8("balanced")():
            h = w @ w
            other = np.square(h).sum()
        with gb.checkpointing("balanced"):
            loss = ((h + 1) * v).sum()
        (loss + other).backward()
        np.testing.assert_array_equal(v.grad, w.data @ w.data + 1)

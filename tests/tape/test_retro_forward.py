"""On the tape, "balanced" gives the same bits as "none" from no more memory."""

import collections
import gc
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from libraries import STRATEGIES, close, numpy_memory

import gradbridge as gb
from gradbridge import xp

SIDE = 64
SIZE = 4 * SIDE * SIDE
RNG = np.random.default_rng(0)
VALUES = (RNG.normal(size=(4, SIDE, SIDE)) / 4).astype("float32")

OPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a - b[0],
    lambda a, b: a @ b / 8.0,
    lambda a, b: a * 0.5 + 0.1,
    lambda a, b: a * VALUES[3],
    lambda a, b: a + VALUES[3],
    lambda a, b: a * b.detach(),
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a[:, :1] * b,
    lambda a, b: a.mean(axis=0) + b,
    lambda a, b: a.astype("float16"),
    lambda a, b: a.astype("float32"),
    lambda a, b: xp.where(a > 0, a, b),
    lambda a, b: xp.concat([a[:8], b[8:]]),
    lambda a, b: xp.tanh(a),
    lambda a, b: xp.sin(a),
    lambda a, b: xp.relu(a),
    lambda a, b: xp.gelu(a),
    lambda a, b: xp.log_softmax(a, axis=-1),
]


def array_bytes():
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([arrays]).traces)


def run(forward, strategy, **options):
    """The bytes held between forward and backward, and the gradients' bits."""
    leaves = [gb.tensor(each, requires_grad=True) for each in VALUES[:3]]
    tracemalloc.start()
    try:
        with gb.checkpointing(strategy), np.errstate(all="ignore"):
            loss = forward(*leaves)
        held = array_bytes()
        loss.backward(**options)
        if options:
            loss.backward()
        grads = [None if leaf.grad is None else leaf.grad.tobytes() for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        assert array_bytes() < 200, "something is still stored after backward"
    finally:
        tracemalloc.stop()
    return held, grads


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.sampled_from(range(len(OPS))), st.integers(1, 4), st.integers(1, 30)),
        min_size=3,
        max_size=20,
    ),
    st.sampled_from([{}, {"retain_graph": True}]),
)
def test_random_graphs(program, options):
    def forward(*values):
        values = list(values)
        for op, i, j in program:
            values.append(OPS[op](values[-i % len(values)], values[-j % len(values)]))
        return (values[-1] * values[-2]).mean()

    (plain_bytes, plain), (bytes_, grads) = (run(forward, s, **options) for s in STRATEGIES)
    assert grads == plain
    assert bytes_ <= plain_bytes


@pytest.mark.parametrize(
    ("forward", "plain", "balanced"),
    [
        # A recipe would pin the product and gain nothing.
        (lambda a, b, c: xp.sin(a @ b + c[0] @ c).sum(), 1, 1),
        # Two stored parents would be worse than one stored sum.
        (lambda a, b, c: xp.sin(a @ b + b @ c).sum(), 1, 1),
        # gelu keeps its input anyway, so its result is free to redo.
        (lambda a, b, c: (xp.gelu(a @ b) @ c).sum(), 2, 1),
        # The narrow parent is half the size.
        (lambda a, b, c: ((a.astype("f16") @ b.astype("f16")).astype("f32") @ c).sum(), 2, 0.5),
        (lambda a, b, c: xp.tanh(xp.sin(a * b) * xp.exp(c)).sum(), 4, 0),
    ],
)
def test_the_rule_counts_bytes(forward, plain, balanced):
    held = [round(run(forward, strategy)[0] / SIZE, 1) for strategy in STRATEGIES]
    assert held == [plain, balanced]


@pytest.mark.parametrize("retain_graph", [False, True])
def test_50_chained_diamonds_replay_each_value_once(retain_graph):
    calls = collections.Counter()

    def forward(x, *, depth):
        calls[depth] += 1
        return x / 2

    halve = gb.primitive(forward, lambda grad, *_, depth: grad / 2, reads=(), memory_bound=True)
    x = y = gb.tensor(np.ones(8), requires_grad=True)
    with gb.checkpointing("balanced"):
        for depth in range(50):
            y = halve(y, depth=depth)
            y = y * 1.0 + y * 1.0
        loss = (y * y).sum()
    loss.backward(retain_graph=retain_graph)
    assert calls == dict.fromkeys(range(50), 2)
    close(x.grad, np.full(8, 2), 0)


def test_a_replayed_value_is_released_at_its_last_read():
    weights = [gb.tensor(np.eye(256), requires_grad=True) for _ in range(20)]
    x = gb.tensor(np.ones((1, 256), "float32"), requires_grad=True)

    def loss(y):
        for weight in weights:
            y = y @ (weight * 1.0).astype("float32")
        return y.sum()

    gc.collect()
    with numpy_memory() as memory, gb.no_grad(), gb.checkpointing("balanced"):
        grad = gb.grad(loss)(x.data)
        assert memory()[1] < 2 * weights[0].data.nbytes
    close(grad, np.ones((1, 256)), 0)


def test_higher_orders_replay_too():
    def function(x):
        with gb.checkpointing("balanced"):
            return xp.tanh(xp.sin(x * x) * xp.exp(x))

    gb.check_grads(function, (RNG.normal(size=3),), order=3)


def test_values_that_also_leave_for_torch_are_each_replayed_once():
    bridge, count = gb.AutodiffBridge("torch", "numpy"), 40
    weight = torch.linspace(0, 1, 64 * 64, dtype=torch.float64).reshape(64, 64).requires_grad_()
    start = gb.tensor(np.full(64, 0.3), requires_grad=True)
    twin = torch.tensor(np.full(64, 0.3), requires_grad=True)
    with gb.trace() as report:
        with gb.checkpointing("balanced"):
            h = start
            loss = sum((bridge.from_target(h := np.sin(h)) @ weight).sum() for _ in range(count))
        loss.backward()
    assert report.replayed["sin"] == count * start.nbytes
    h = twin
    expected = sum(((h := h.sin()) @ weight).sum() for _ in range(count))
    for found, wanted in zip(
        (start.grad, weight.grad), torch.autograd.grad(expected, (twin, weight)), strict=True
    ):
        close(found, wanted, 1e-12)

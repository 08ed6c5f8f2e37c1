"""The backward pass: what it frees, reuses and refuses, at any size and on any thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from libraries import LIBRARIES, STRATEGIES, close, dtype_of, make, numpy_memory, read

import gradbridge as gb
from gradbridge import xp

N = 2**15
SIZE = 8 * N


def ones():
    return gb.tensor(np.ones(N), requires_grad=True)


def test_a_second_backward_raises_and_changes_no_grad():
    x, w = ones(), ones()
    loss = (x * x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match=r"multiply.*retain_graph=True"):
        (loss + w.sum()).backward()
    assert w.grad is None
    close(x.grad, np.full(N, 2), 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_graph_that_saved_nothing_can_run_again(strategy):
    x = ones()
    with gb.checkpointing(strategy):
        half = (x * 2.0).astype("float16")
        for _ in range(2):
            (half * half).astype("float64").sum().backward()
    close(x.grad, np.full(N, 16), 0)


def test_only_what_a_tracked_input_reads_is_kept():
    x, constant = ones(), gb.tensor(np.ones(N))
    with numpy_memory() as memory:
        loss = (((x + 1.0) * 2.0 * constant).reshape(2, -1) + xp.exp(constant)[0]).sum()
        assert memory()[0] < SIZE / 10
    loss.backward()
    close(x.grad, np.full(N, 2), 0)


def test_backward_reuses_only_its_own_buffers():
    x, seed = ones(), np.ones(N)
    y = x
    for _ in range(20):
        y = y * 1.5 + 1.0
    with numpy_memory() as memory:
        y.backward(seed)
        assert memory()[1] < 1.2 * SIZE
    assert (seed == 1).all()
    close(x.grad, np.full(N, 1.5**20))

    a, b, c = ones(), ones(), ones()
    ((a * 2.0 + b * 3.0 + c) * 5.0).sum().backward()
    assert [leaf.grad[0] for leaf in (a, b, c)] == [10, 15, 5]
    a.grad = b.grad = None
    ((a + b) * 5.0).sum().backward()
    assert not np.shares_memory(a.grad, b.grad)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_broadcasting_is_undone_in_float32(library, dtype):
    bias = gb.tensor(make(library, [[0, 0]], dtype), requires_grad=True)
    rows = make(library, np.ones((4096, 2)), dtype)
    (bias + rows).backward(rows)
    assert dtype_of(bias.grad) == dtype
    close(bias.grad, [[4096, 4096]], 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_chain_of_100000_ops_runs_and_is_freed(strategy):
    x = y = gb.tensor(np.ones(2), requires_grad=True)
    with gb.checkpointing(strategy):
        for _ in range(100_000):
            y = y + 1.0
        loss = (y * y).sum()
    loss.backward(retain_graph=True)
    del y, loss
    close(x.grad, [200_002] * 2, 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("steps", "train"), [(4000, True), (1000, False)])
def test_loops_leave_memory_flat(strategy, steps, train):
    w = gb.tensor(np.ones(4), requires_grad=True)

    def loop(count):
        with gb.checkpointing(strategy):
            shared = w * 2.0
            for _ in range(count):
                y = xp.sin(shared)
                if train:
                    y.backward(w.data)
                    w.data, w.grad = w.data - 1e-3 * w.grad, None

    loop(100)
    with numpy_memory() as memory:
        loop(steps)
        assert memory()[1] < 30_000  # less than one pointer for each step of training


def test_threads_build_and_run_graphs_at_once_each_in_its_own_modes():
    w = gb.tensor(np.ones((8, 8), "float32"), requires_grad=True)
    barrier = threading.Barrier(4)
    modes = [gb.no_grad, gb.amp.autocast, *[lambda s=s: gb.checkpointing(s) for s in STRATEGIES]]

    def work(mode):
        with mode():
            barrier.wait()
            for _ in range(100):
                y = (w * 2.0) @ w.detach()
                if y.requires_grad:
                    y.sum().backward()
            barrier.wait()
        return y.requires_grad, dtype_of(y)

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(work, modes))
    assert seen == [(False, "float32"), (True, "float16"), (True, "float32"), (True, "float32")]
    assert (read(w.grad) == 3 * 100 * 16).all()

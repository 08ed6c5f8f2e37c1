"""`offload="cpu"` without a GPU: the tape on the model of streams, and torch over a lazy link."""

import collections
import contextlib
import functools
import types

import numpy as np
import pytest
import torch
from budget_checks import Stack, least_of, on_x, train
from gpu import simulated_cuda
from replay_checks import (
    Block,
    assert_like_plain,
    assert_same_bits,
    bf16,
    grads,
    leaf,
    plain,
    score,
)
from torch.utils.checkpoint import checkpoint

import gradbridge as gb
from gradbridge.adapters._arrays import pinned
from gradbridge.adapters._contract import registry
from gradbridge.adapters._saving import offload, packed
from gradbridge.adapters._saving.link import Link
from gradbridge.adapters._torch.checkpointing import packing

N, LAYERS = 64, 12
ONE = 4 * N * N
each_strategy = pytest.mark.parametrize("strategy", ["none", "balanced"])


def offloading(strategy="none", **options):
    return gb.checkpointing(strategy, offload="cpu", **options)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(offload, "PAGE", 6000)  # an array takes two and a part
    monkeypatch.setattr(pinned, "SMALLEST", 1024)


def with_async_copies(library, machine):
    """Add to the stand-in for CuPy what its link calls. Host pages are watched for races too."""
    cupy, pages = type(library).owns.__globals__["cupy"], {}
    make_array, make_stream = cupy.ndarray.__init__, cupy.cuda.Stream.__init__

    def copy(values, block, to_host, address, nbytes, stream):
        host = np.ctypeslib.as_array((np.ctypeslib.ctypes.c_uint8 * nbytes).from_address(address))
        page = pages.setdefault(address, types.SimpleNamespace(used={}, written={}))
        machine.log("to host" if to_host else "to device", nbytes)
        machine.launch(stream.key, *(([block], [page]) if to_host else ([page], [block])))
        np.copyto(*((host, values) if to_host else (values, host)))

    def array(self, values, block, base=None):
        make_array(self, values, block, base)
        self.data.copy_to_host_async = functools.partial(copy, values, block, True)
        self.data.copy_from_host_async = functools.partial(copy, values, block, False)

    cupy.ndarray.__init__ = array
    cupy.ndarray.__int__ = lambda self: int(self.get())
    cupy.cuda.Stream.__init__ = lambda self, ptr=None, non_blocking=0: make_stream(self, ptr)
    cupy.empty = lambda shape, dtype: library.xp.empty(shape, dtype=dtype)


@pytest.fixture
def cuda(monkeypatch):
    machine = simulated_cuda.new_machine()
    library = simulated_cuda.adapter("one", machine)
    with_async_copies(library, machine)
    monkeypatch.setattr(registry, "_adapters", {**registry._adapters, "one": library})
    monkeypatch.setattr(registry, "_by_type", {})
    yield types.SimpleNamespace(library=library, **vars(machine.shared))
    assert not machine.shared.races, machine.shared.races[0]


def tape_forward(block, device="cuda:0"):
    values = np.random.default_rng(0).normal(size=(N, N)).astype("float32") / 8
    h = w = gb.tensor(gb.convert(values, "one", device=device), requires_grad=True)
    with block:
        for _ in range(LAYERS):
            h = gb.xp.square(h @ w) / 64 + h
    return h.sum(), w


def tape_gradient(block, **options):
    loss, w = tape_forward(block, **options)
    loss.backward()
    return w.grad.values


def count(cuda, kind):
    return sum(each[0] == kind for each in cuda.log)


@each_strategy
@pytest.mark.parametrize("compress", [None, "int8"])
@pytest.mark.parametrize(("gpu", "side_stream"), [(0, False), (1, True)])
def test_the_tape_gets_the_same_bits_without_a_race(cuda, strategy, compress, gpu, side_stream):
    expected = tape_gradient(gb.checkpointing(strategy, compress=compress))
    stream = simulated_cuda.on_side_stream(cuda.library, gpu) if side_stream else plain()
    with stream:  # and no trace, whose counts of NaNs would wait for the GPU and so hide races
        loss, w = tape_forward(offloading(strategy, compress=compress), f"cuda:{gpu}")
    cuda.log.clear()
    loss.backward()
    np.testing.assert_array_equal(w.grad.values, expected)
    reloaded = sum(each[1] for each in cuda.log if each[0] == "to device")
    assert reloaded >= (LAYERS - offload.WINDOW) * ONE / (4 if compress else 1)
    assert not count(cuda, "host waits")


@pytest.mark.parametrize("waiter", ["the side stream", "the array's stream"])
def test_the_model_finds_each_wait_that_is_left_out(cuda, waiter, monkeypatch):
    link = cuda.library.streams.link(0)
    wait, side = link.wait, waiter == "the side stream"
    monkeypatch.setattr(link, "wait", lambda x, event: (x is link.side) == side or wait(x, event))
    tape_gradient(offloading())
    assert cuda.races
    cuda.races.clear()


def test_host_memory_is_reused_even_from_a_graph_that_is_dropped(cuda):
    tape_forward(offloading())
    pages = count(cuda, "pin")
    for _ in range(2):
        tape_gradient(offloading())
    assert count(cuda, "pin") == pages == 3 * (2 * LAYERS - 1)


def test_what_exceeds_the_budget_stays_on_the_gpu(cuda, monkeypatch):
    pool = offload.HostPool(cuda.library.streams.link(0), 7 * offload.PAGE)
    monkeypatch.setattr(packed, "pool_of", lambda *_: pool)
    with gb.trace() as report:
        found = tape_gradient(offloading())
    np.testing.assert_array_equal(found, tape_gradient(plain()))
    assert (report.bytes_offloaded, count(cuda, "pin")) == (2 * ONE, 6)
    assert report.bytes_stored == (2 * LAYERS - 1) * ONE


def test_a_retained_graph_is_reloaded_again(cuda):
    loss, w = tape_forward(offloading())
    loss.backward(retain_graph=True)
    loss.backward()
    np.testing.assert_array_equal(w.grad.values, 2 * tape_gradient(plain()))


class LazyLink(Link):
    """Copies CPU tensors as late as a GPU may: when something waits for them."""

    side = "side"

    def __init__(self):
        self.queue, self.queued, self.uploads = collections.deque(), 0, 0

    def current(self):
        return "main"

    def record(self, stream):
        return self.queued

    def wait(self, stream, event):
        while stream == "main" and self.queued - len(self.queue) < event:
            np.copyto(*self.queue.popleft()[:2])

    def pin(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8)

    def empty(self, nbytes, stream):
        return torch.full((nbytes,), 255, dtype=torch.uint8)

    def download(self, device, host):
        self.queue.append((np.from_dlpack(host), np.from_dlpack(device)))
        self.queued += 1

    def upload(self, host, device):
        self.download(host, device)
        self.uploads += 1


@pytest.fixture
def link(monkeypatch):
    pool = offload.HostPool(LazyLink(), 1 << 30)
    for module in packed, packing:
        monkeypatch.setattr(module, "host_pool", lambda adapter, array: pool)
    return pool.link


@each_strategy
@pytest.mark.parametrize("compress", [None, "int8"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_torch_gets_the_same_bits(link, strategy, compress, checkpointed):
    def run(**options):
        torch.manual_seed(0)
        blocks, x = torch.nn.ModuleList(Block(N, 0.1) for _ in range(5)), torch.randn(2, 32, N)
        block = gb.checkpointing(strategy, compress=compress, **options)
        with gb.trace() as report, block, bf16():
            for each in blocks:
                x = checkpoint(each, x, use_reentrant=False) if checkpointed else each(x)
            loss = score(x)
        first = grads(loss, blocks.parameters(), retain_graph=True)
        return (first, grads(loss, blocks.parameters())), report

    found, report = run(offload="cpu")
    assert_same_bits(found, run()[0])
    assert report.bytes_offloaded > 0.9 * report.bytes_stored and link.uploads


def test_a_budget_offloads_the_inputs_of_what_it_runs_again(link):
    model = Stack(depth=16)
    expected, least = train(model, on_x), least_of(model, on_x, offload="cpu")
    assert least < 0.85 * least_of(model, on_x)
    plan = gb.memory_budget(model, least, offload="cpu")
    assert_same_bits(train(model, on_x), expected)
    assert "packed inputs" in str(plan) and link.uploads


def chain(w, inputs):
    return sum((w * each).sum() for each in inputs)


def test_the_newest_stay_and_reloads_start_ahead(link):
    w, inputs = leaf(N, N), [torch.randn(N, N) for _ in range(LAYERS)]
    with offloading():
        products = [w * each for each in inputs]
    ahead = []
    for product, each in zip(products[::-1], inputs[::-1], strict=True):
        assert_same_bits(grads(product.sum(), [w]), (each,))
        ahead.append(link.uploads // 3)
    assert ahead == [min(n + 1, LAYERS - offload.WINDOW) for n in range(LAYERS)]


@each_strategy
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("edited", [0, -1], ids=["copied", "being copied"])
def test_an_edit_never_overtakes_its_copy(link, strategy, inside, edited):
    w, inputs = leaf(N, N), [torch.randn(N, N) for _ in range(LAYERS)]
    expected = grads(chain(w, inputs), [w])
    with contextlib.ExitStack() as block:
        block.enter_context(offloading(strategy))
        loss = chain(w, inputs)
        if not inside:
            block.close()
        inputs[edited].zero_()
    if inside or edited == 0:
        assert_same_bits(grads(loss, [w]), expected)
    else:
        with pytest.raises(gb.BridgeError, match="changed in place"):
            loss.backward()


@each_strategy
def test_on_the_host_it_does_nothing(strategy):
    def run(block):
        w, v = leaf(N, N), gb.tensor(np.ones((N, N)), requires_grad=True)
        with gb.trace() as report, offloading(strategy) if block is not plain else plain():
            loss, other = (w @ w).sin().sum(), np.sin(v @ v).sum()
        other.backward()
        assert not report.offloaded
        return grads(loss, [w]), torch.tensor(v.grad)

    assert_like_plain(run)

"""The order of our CUDA calls, checked against a model of the rules. No GPU runs these."""

import concurrent.futures
import contextlib
import itertools
import time
import types
import weakref

import numpy as np
import pytest
import simulated_cuda
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from simulated_cuda import LEGACY, on_side_stream

import gradbridge as gb
from gradbridge.adapters._arrays import handover, pinned
from gradbridge.adapters._contract import registry

VALUES = np.linspace(0.1, 0.9, 6, dtype=np.float32).reshape(2, 3)
NAMES = ["one", "two", "hidden"]
PAIRS = list(itertools.permutations(NAMES, 2))


@contextlib.contextmanager
def simulation():
    """Two libraries like CuPy and one like JAX, on two GPUs. A race fails the block."""
    machine = simulated_cuda.new_machine()
    libraries = {x: simulated_cuda.adapter(x, machine, like_jax=x == "hidden") for x in NAMES}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_adapters", {**registry._adapters, **libraries})
        patch.setattr(registry, "_by_type", {})
        yield types.SimpleNamespace(**libraries, **vars(machine.shared), named=libraries)
        leases_end()
    assert not machine.shared.races, machine.shared.races[0]


@pytest.fixture
def cuda():
    with simulation() as simulated:
        yield simulated


def leases_end():
    """Wait for the thread that ends leases to have dealt with all that came before."""
    last = np.zeros(1)
    gone = weakref.ref(last)
    handover._lease_queue().put(handover._EndedLease(None, 0, (), last))
    del last
    deadline = time.monotonic() + 60
    while gone() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    assert gone() is None


def pending(library, device="cuda:0"):
    """VALUES, from a kernel that the host has not waited for."""
    array = gb.convert(VALUES, library.name, device=device)
    with array.device:
        return array * 1


def read(array):
    return gb.convert(array, "numpy")


def events(cuda, *kinds):
    return [event for event in cuda.log if event[0] in kinds]


def elsewhere(function):
    """Call it on a new thread, whose GPU and streams are the defaults, as torch's engine does."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def assert_close(found, expected):
    np.testing.assert_allclose(read(found), expected, rtol=1e-5, atol=1e-6)


def test_the_model_finds_the_races_that_bare_dlpack_leaves(cuda):
    with on_side_stream(cuda.one):
        source = pending(cuda.one)
        view = cuda.two.from_dlpack(types.SimpleNamespace(
            __dlpack_device__=source.__dlpack_device__,
            __dlpack__=lambda stream, source=source: source.__dlpack__(stream=stream or LEGACY),
        ))  # fmt: skip
        view * 2
        assert not cuda.races
        source += 1
        assert len(cuda.races) == 1
        del source, view
    assert len(cuda.races) == 2
    cuda.races.clear()


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
@pytest.mark.parametrize("options", [{}, {"copy": False}, {"dtype": "float16"}], ids=str)
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_a_hand_over_is_ordered_from_write_to_release(cuda, source, target, options, device):
    source, target, index = cuda.named[source], cuda.named[target], int(device[-1])
    with on_side_stream(source, index), on_side_stream(target, index):
        array = pending(source, device)
        cuda.log.clear()
        moved = gb.convert(array, target.name, **options)
        assert not events(cuda, "download", "upload") or source is cuda.hidden
        assert (moved.block is array.block) == (options == {"copy": False})
        with moved.device:
            result = moved[0] * 2
            if moved.block is not array.block and not source.immutable:
                assert not events(cuda, "host waits")
                array += 1
        del array, moved
        leases_end()
        assert result.device.id == index
        np.testing.assert_allclose(read(result), 2 * VALUES[0], rtol=1e-3)


def test_one_stream_shares_and_nothing_waits(cuda):
    x = gb.tensor(pending(cuda.one), requires_grad=True)
    bridge = gb.AutodiffBridge("one", "two")
    cuda.log.clear()
    inside = bridge.into_target(x)
    assert inside.data.block is x.data.block
    bridge.from_target(gb.xp.sin(inside)).backward(x.data)
    assert not events(cuda, "stream waits", "host waits", "download", "upload")
    assert x.grad.block.library == "one"
    assert_close(x.grad, np.cos(VALUES) * VALUES)


def test_the_streams_and_the_gpu_that_each_producer_is_given_in_order(cuda):
    with on_side_stream(cuda.one, 1) as stream:
        array = pending(cuda.one, "cuda:1")
        cuda.log.clear()
        gb.convert(array, "two")
    assert events(cuda, "export", "stream waits") == [
        ("export", "one", 1, LEGACY),
        ("stream waits", (1, LEGACY)),
        ("export", "two", 1, stream.ptr),
        ("stream waits", (1, stream.ptr)),
    ]


def test_a_lease_lasts_as_long_as_any_view_and_no_longer(cuda):
    with on_side_stream(cuda.two):
        array = pending(cuda.one)
        memory, row = weakref.ref(array.block), gb.convert(array, "two", copy=False)[0]
        del array
        leases_end()
        row * 2
        assert memory() is not None
        del row
    leases_end()
    assert memory() is None


@pytest.mark.parametrize("view", [np.s_[::-1], np.s_[:, ::2], np.s_[1]], ids=str)
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_any_layout_crosses_without_the_host(cuda, source, target, view):
    array = pending(cuda.named[source])[view]
    moved = gb.convert(array, target)
    assert not events(cuda, "download")
    assert_close(moved, VALUES[view])


@pytest.mark.parametrize("target", NAMES)
def test_a_move_between_gpus_orders_both(cuda, target):
    with on_side_stream(cuda.one, 0), on_side_stream(cuda.one, 1), on_side_stream(cuda.two, 1):
        moved = gb.convert(pending(cuda.one).T, target, device="cuda:1")
        assert moved.device.id == 1 and not events(cuda, "download")
        assert_close(moved, VALUES.T)


@pytest.mark.parametrize("target", ["two", "hidden"])
def test_an_unknown_producer_is_ordered_too(cuda, target):
    class Foreign:
        def __init__(self, array):
            self.__dlpack_device__, self.array = array.__dlpack_device__, array

        def __dlpack__(self, *, stream):
            return self.array.__dlpack__(stream=stream)

    with on_side_stream(cuda.one):
        result = gb.convert(Foreign(pending(cuda.one)), target) * 2
    assert_close(result, 2 * VALUES)


@pytest.mark.parametrize(("found", "wanted"), [("float16", "float32"), ("float32", "float16")])
def test_the_narrower_dtype_travels(cuda, found, wanted):
    array = gb.convert(VALUES.astype(found), "one", dtype=wanted)
    gb.convert(array, "numpy", dtype=found)
    assert events(cuda, "upload", "download") == [("upload", 12), ("download", 12)]


@pytest.mark.parametrize("options", [{}, {"copy": True}, {"dtype": "float16"}], ids=str)
@pytest.mark.parametrize(("source", "target"), [("one", "hidden"), ("hidden", "one")])
def test_a_trees_small_arrays_change_library_together(cuda, source, target, options):
    source = cuda.named[source]
    with on_side_stream(cuda.one):
        tree = [pending(source) * i for i in range(12)]
        tree += [tree[1].T, gb.convert(np.arange(3), source.name, device="cuda:0")]
        cuda.log.clear()
        moved = gb.convert(tree, target, **options)
        assert len(events(cuda, "export")) <= 4  # a pack and the integers, and a wait for each
        del tree
        assert len({id(each.block) for each in moved}) == len(moved)
        assert all(each.dtype == options.get("dtype", "float32") for each in moved[:-1])
        expected = [*(VALUES * i for i in range(12)), VALUES.T, np.arange(3)]
        for each, values in zip(moved, expected, strict=True):
            np.testing.assert_allclose(gb.convert(each, "numpy"), values, rtol=1e-3)


def test_a_tree_moves_in_few_transfers_with_one_wait(cuda):
    tree = [VALUES + i for i in range(40)] + [np.arange(3), np.int64(4), VALUES.T, np.ones(2**18)]
    there = gb.convert(tree, "one", device="cuda:1")
    assert len(events(cuda, "upload")) == 4 and len(events(cuda, "host waits")) == 1
    assert events(cuda, "upload", "host waits")[-1] == ("host waits",)  # the host may write again
    assert len({id(each.block) for each in there}) == len(tree)
    cuda.log.clear()
    back = gb.convert(there, "torch")
    assert len(events(cuda, "download")) <= 4 and len(events(cuda, "host waits")) == 1
    assert events(cuda, "download", "host waits")[-1] == ("host waits",)
    assert all(np.array_equal(x.numpy(), y) for x, y in zip(back, tree, strict=True))


def test_large_downloads_are_pinned_within_a_budget(cuda, monkeypatch):
    monkeypatch.setattr(pinned, "_BUDGET", 2 * pinned.SMALLEST)
    large = gb.convert(np.ones(pinned.SMALLEST, np.uint8), "one")
    read(large[1:])
    assert not events(cuda, "pin")
    kept = [read(large)[:1] for _ in range(3)]
    assert len(events(cuda, "pin")) == 2
    kept.clear()
    assert read(large).all() and len(events(cuda, "pin")) == 3


def test_ops_run_on_the_arrays_gpu_and_refuse_two(cuda):
    x = gb.tensor(pending(cuda.one, "cuda:1"), requires_grad=True)
    loss = gb.xp.sum(gb.xp.sin(x)[0] * x)
    elsewhere(loss.backward)
    assert x.grad.device.id == 1
    expected = np.sin(VALUES[0]) + np.array([np.cos(VALUES[0]) * VALUES.sum(0), np.zeros(3)])
    assert_close(x.grad, expected)
    with pytest.raises(gb.BridgeError, match="different GPUs"):
        x + gb.tensor(pending(cuda.one))


def test_what_indexing_makes_for_itself_is_on_the_arrays_gpu(cuda):
    x = gb.tensor(pending(cuda.one, "cuda:1"), requires_grad=True)
    (x[x > 0.5].sum() + gb.xp.sort(x)[:, -1].sum()).backward()
    assert_close(x.grad, [[0, 0, 1], [1, 1, 2]])


def test_a_leaf_of_the_default_stream_gets_its_gradient_from_a_side_stream(cuda):
    x = gb.tensor(pending(cuda.one), requires_grad=True)
    with on_side_stream(cuda.one):
        for _ in range(2):
            gb.xp.sum(x * x).backward()
    assert x.grad.block.stream == (0, LEGACY)
    assert_close(x.grad, 4 * VALUES)


@pytest.mark.parametrize("target", ["two", "hidden"])
def test_a_second_derivative_is_ordered(cuda, target):
    bridge = gb.AutodiffBridge("one", target)
    slope = gb.grad(lambda x: bridge.from_target(gb.xp.sin(bridge.into_target(x))).sum())
    with on_side_stream(cuda.one), on_side_stream(cuda.two):
        found = gb.grad(lambda x: slope(x).sum())(pending(cuda.one))
        assert_close(found, -np.sin(VALUES))


def test_backward_keeps_a_stream_that_was_chosen_by_use(cuda):
    x = gb.tensor(pending(cuda.one), requires_grad=True)
    loss = gb.xp.sum(x * x)
    with on_side_stream(cuda.one) as stream:
        loss.backward()
        assert cuda.one.cuda.get_current_stream() is stream
        assert_close(x.grad, 2 * VALUES)


def test_a_gradient_for_another_stream_is_in_that_streams_memory(cuda):
    x = gb.tensor(pending(cuda.one))
    _, pull = gb.vjp(gb.xp.sin, x)
    with on_side_stream(cuda.one):
        (grad,) = pull(pending(cuda.one))
        result = getattr(grad, "_data", grad) * 1
        del grad
        assert_close(result, np.cos(VALUES) * VALUES)


@pytest.mark.parametrize("strategy", ["none", "balanced"])
def test_a_gpu_copy_of_a_live_host_array_is_moved_again_under_balanced(cuda, strategy):
    weights = torch.nn.Parameter(torch.tensor(VALUES))
    with on_side_stream(cuda.one, 1):
        x = gb.tensor(pending(cuda.one, "cuda:1"), requires_grad=True)
        with gb.checkpointing(strategy):
            moved = gb.AutodiffBridge("torch", "one").into_target(weights, device="cuda:1")
            memory, loss = weakref.ref(moved.data.block), gb.xp.sum(moved * x)
        del moved
        assert (memory() is None) == (strategy == "balanced")
        cuda.log.clear()
        elsewhere(loss.backward)
        assert len(events(cuda, "upload")) == (strategy == "balanced")
        assert_close(x.grad, VALUES)
        assert_close(weights.grad, VALUES)


@pytest.mark.parametrize("guest", ["two", "numpy"])
@pytest.mark.parametrize("index", [0, 1])
def test_wrap_runs_its_guest_on_the_hosts_gpu_and_stream(cuda, guest, index):
    seen = []

    def function(x):
        seen.append(cuda.two.cuda.get_current_stream().key)
        return gb.xp.sin(x) * x

    with on_side_stream(cuda.one, index) as stream:
        x = gb.tensor(pending(cuda.one, f"cuda:{index}"), requires_grad=True)
        elsewhere(gb.xp.sum(gb.wrap(function, guest)(x)).backward)
        assert guest == "numpy" or seen == [stream.key]
        assert_close(x.grad, np.cos(VALUES) * VALUES + np.sin(VALUES))


def test_the_scaler_works_on_each_leafs_gpu(cuda):
    scaler = gb.amp.LossScaler()
    leaves = [gb.tensor(pending(cuda.one, f"cuda:{i}"), requires_grad=True) for i in (0, 1, 1)]
    for leaf in leaves:
        scaler.scale(gb.xp.sum(leaf * leaf)).backward()
    cuda.log.clear()
    assert scaler.unscale(leaves)
    assert len(events(cuda, "download")) == 2
    for leaf in leaves:
        assert_close(leaf.grad, 2 * VALUES)


PLACES = st.tuples(st.sampled_from([*NAMES, "numpy", "torch"]), st.sampled_from([0, 0, 1]))
OPS = {
    "sin": lambda xp, x, first: xp.sin(x),
    "square": lambda xp, x, first: x * x,
    "rows": lambda xp, x, first: x[0] * x + x,
    "skip": lambda xp, x, first: xp.tanh(x) * first,
}


@given(
    stages=st.lists(st.tuples(PLACES, st.sampled_from(list(OPS))), min_size=1, max_size=5),
    sides=st.sets(st.tuples(st.sampled_from(["one", "two"]), st.sampled_from([0, 1]))),
    start=PLACES,
    strategy=st.sampled_from(["none", "balanced"]),
    threaded=st.booleans(),
)
@example(  # a move between GPUs is replayed on a thread that knows neither stream
    stages=[(("one", 0), "rows"), (("two", 1), "sin"), (("two", 0), "square")],
    sides={("two", 1), ("one", 0)},
    start=("numpy", 0),
    strategy="balanced",
    threaded=True,
)
def test_any_chain_of_libraries_gpus_and_streams_is_ordered(
    stages, sides, start, strategy, threaded
):
    expected = first = torch.tensor(VALUES, requires_grad=True)
    for _, op in stages:
        expected = OPS[op](torch, expected, first)
    expected.sum().backward()

    def backend(library, index):
        return gb.Backend(library, device=f"cuda:{index}" if library in NAMES else "cpu")

    with simulation() as cuda, contextlib.ExitStack() as streams:
        for library, index in sorted(sides):
            streams.enter_context(on_side_stream(cuda.named[library], index))
        leaf = gb.convert(VALUES.copy(), backend(*start))
        leaf = leaf.requires_grad_() if start[0] == "torch" else gb.tensor(leaf, requires_grad=True)
        x, here = leaf, start[0]
        with gb.checkpointing(strategy):
            for place, op in stages:
                x = gb.AutodiffBridge(here, backend(*place)).into_target(x)
                again = gb.AutodiffBridge(start[0], backend(*place)).into_target(leaf)
                x, here = OPS[op](torch if place[0] == "torch" else gb.xp, x, again), place[0]
            loss = x.sum()
        del x, again
        elsewhere(loss.backward) if threaded else loss.backward()
        assert_close(leaf.grad, first.grad.numpy())
        del loss, leaf

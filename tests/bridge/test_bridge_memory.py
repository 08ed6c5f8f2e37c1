"""What a crossing holds between forward and backward, measured by the allocators."""

import gc
import itertools
import time
import tracemalloc

import jax
import numpy as np
import pytest
import torch
from libraries import LIBRARIES, STRATEGIES, leaf, numpy_memory, read
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import gradbridge as gb

SIDE = 512
HALF_BYTES = 2 * SIDE * SIDE


class Held(TorchDispatchMode):
    """The bytes of the arrays that all three libraries made since entry, and still hold."""

    def __enter__(self):
        gc.collect()
        self.storages, self.jax_before = {}, self.in_jax()
        tracemalloc.start()
        return super().__enter__()

    def __exit__(self, *error):
        tracemalloc.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not op.is_view:
            storage = result.untyped_storage()
            self.storages[StorageWeakRef(storage)] = storage.nbytes() * storage.resizable()
        return result

    @staticmethod
    def in_jax():
        return sum(array.nbytes for array in jax.live_arrays())

    def __call__(self):
        gc.collect()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
        in_torch = sum(size for storage, size in self.storages.items() if not storage.expired())
        return sum(trace.size for trace in traces) + in_torch + self.in_jax() - self.jax_before

    def settles_below(self, nbytes):
        """XLA's threads let go of a program's operands some time after its results are ready."""
        for _ in range(100):
            if self() < nbytes:
                return True
            time.sleep(0.05)
        return False


@pytest.mark.parametrize(("source", "target"), list(itertools.product(LIBRARIES, LIBRARIES)))
def test_the_cast_of_a_live_weight_is_not_held(source, target):
    rng = np.random.default_rng(0)
    values, batch = rng.normal(size=(SIDE, SIDE)) / 16, rng.normal(size=(2, SIDE))
    bridge = gb.AutodiffBridge(source, gb.Backend(target, dtype="float16"))
    grads = {}
    for strategy in STRATEGIES:
        weight, x = leaf(source, values), leaf(target, batch, "float16")
        with Held() as measure:
            with gb.checkpointing(strategy):
                y = x @ bridge.into_target(weight)
                loss = (y * y).sum()
            if strategy == "balanced":
                assert measure.settles_below(0.05 * HALF_BYTES)
            else:
                assert measure() >= HALF_BYTES
            loss.backward()
            grads[strategy] = read(weight.grad).tobytes(), read(x.grad).tobytes()
            weight.grad = None
            assert measure.settles_below(0.05 * HALF_BYTES)
    assert grads["balanced"] == grads["none"]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("ends_in_torch", [True, False])
def test_kept_losses_hold_nothing(strategy, ends_in_torch):
    bridge = gb.AutodiffBridge(
        gb.Backend("torch", dtype="float32"), gb.Backend("numpy", dtype="float16")
    )
    x, losses = leaf("torch", np.ones((64, 256))), []
    with Held() as measure:
        for _ in range(100):
            with gb.checkpointing(strategy):
                h = np.tanh(bridge.into_target(x.sin()))
                losses.append((bridge.from_target(h).cos() if ends_in_torch else h * h).mean())
            losses[-1].backward()
        del h
        assert measure() < 2 * x.nbytes  # the gradient, and 100 scalars


def test_the_cast_back_into_torch_is_replayed():
    bridge = gb.AutodiffBridge(gb.Backend("torch", dtype="float32"), "numpy")
    h, head = leaf("numpy", np.ones((SIDE, SIDE)), "float16"), leaf("torch", np.ones(SIDE))
    with Held() as measure:
        with gb.checkpointing("balanced"):
            loss = (bridge.from_target(np.tanh(h)) @ head).sum()
        assert measure() < 1.05 * HALF_BYTES  # tanh's own result
    loss.backward()
    np.testing.assert_allclose(read(head.grad), SIDE * np.tanh(1), rtol=1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("backward", [False, True])
def test_a_graph_across_a_bridge_dies_without_the_collector(strategy, backward):
    bridge, x = gb.AutodiffBridge("torch", "numpy"), leaf("torch", np.ones(2**14))

    def step():
        with gb.checkpointing(strategy):
            loss = bridge.from_target(np.sin(np.tanh(bridge.into_target(x.sin())))).sum()
        if backward:
            loss.backward(retain_graph=True)

    step()
    with numpy_memory() as memory:
        for _ in range(20):
            step()
        assert memory()[0] < 2 * x.nbytes  # x.grad, at most

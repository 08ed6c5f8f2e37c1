"""An edit before backward gives the gradient at the original values, or an error."""

import numpy as np
import pytest
import torch
from libraries import LIBRARIES, STRATEGIES, address, close, leaf

import gradbridge as gb

CHANGED = "changed in place|modified by an inplace"


def fused_step(x):
    x.grad = torch.ones_like(x)
    torch.optim.Adam([x], lr=1.0, fused=True).step()
    x.grad = None


EDITS = {
    "in place": lambda x: x.detach().mul_(3),
    "through a view": lambda x: x.detach()[:1].zero_(),
    "a fused optimizer": fused_step,
}


@pytest.mark.parametrize("target", LIBRARIES)
@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("edit", EDITS)
def test_editing_a_torch_input(target, dtype, strategy, edit):
    if (target, dtype, edit) == ("torch", None, "a fused optimizer"):
        dtype = "bfloat16"  # without a cast the bridge is the identity, and torch is on its own
    bridge = gb.AutodiffBridge("torch", gb.Backend(target, dtype=dtype))
    x = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    with gb.checkpointing(strategy):
        view = bridge.into_target(x).reshape(2, 1)[:, 0]
        loss = (view * view).sum()
    EDITS[edit](x)
    # Backward reads the input's own memory if it was shared, or if its copy is to be replayed.
    # Only a replay within torch reads a snapshot.
    shared = dtype is None and target != "jax"
    if shared or (strategy == "balanced" and target != "torch"):
        with pytest.raises(RuntimeError, match=CHANGED):
            loss.backward()
        assert x.grad is None
    else:
        loss.backward()
        close(x.grad, [2, 4], 0)


def test_moving_an_input_to_shared_memory_before_backward_raises():
    bridge, x = gb.AutodiffBridge("torch", "numpy"), torch.tensor([1.0, 2.0], requires_grad=True)
    loss = (bridge.into_target(x) ** 2).sum()
    x.share_memory_()
    with pytest.raises(gb.BridgeError, match="moved to shared memory"):
        loss.backward()
    loss = (bridge.into_target(x) ** 2).sum()
    x.share_memory_()  # it is there already
    loss.backward()
    close(x.grad, [2, 4], 0)


def test_shared_torch_memory_is_checked_in_forward_too():
    x = torch.ones(2)
    shared = gb.AutodiffBridge("torch", "numpy").into_target(x)
    assert address(shared) == address(x)
    x.add_(1)
    for use in (lambda: shared * 2.0, lambda: shared.data, lambda: shared.detach().tolist()):
        with pytest.raises(gb.BridgeError, match=CHANGED):
            use()


def test_an_edit_that_backward_does_not_read_is_harmless():
    bridge, x = gb.AutodiffBridge("torch", "numpy"), leaf("torch", [1, 2])
    h = x * 2
    y = bridge.from_target(bridge.into_target(h) * 3.0)
    h.mul_(10)  # the edge was captured on the way in
    y.sum().backward()
    close(x.grad, [6, 6], 0)


@pytest.mark.parametrize("source", ["numpy", "jax"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_editing_a_torch_output(source, strategy, dtype):
    bridge, x = gb.AutodiffBridge(source, gb.Backend("torch", dtype=dtype)), leaf(source, [0, 0])
    with gb.checkpointing(strategy):
        saved = gb.xp.exp(x)
        y = bridge.into_target(saved)
        y.mul_(3).relu_()
        loss = y.square().sum()
    loss.backward()
    close(saved, [1, 1], 0)
    close(x.grad, [18, 18], 0)


@pytest.mark.parametrize("target", LIBRARIES)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_editing_a_raw_numpy_input(target, strategy, dtype):
    constant = gb.convert(np.array([1, 2], "float32"), "numpy", copy=True)
    w = leaf(target, [5, 5], dtype)
    with gb.checkpointing(strategy):
        bridge = gb.AutodiffBridge("numpy", gb.Backend(target, dtype=dtype))
        loss = (bridge.into_target(constant) * w).sum()
    constant[:] = 0
    loss.backward()
    close(w.grad, [1, 2], 0)


def test_an_inference_tensor_is_copied_since_its_writes_are_unseen():
    with torch.inference_mode():
        x = torch.tensor([1.0, 2.0])
    w = leaf("numpy", [5, 5])
    loss = (gb.AutodiffBridge("torch", "numpy").into_target(x) * w).sum()
    with torch.inference_mode():
        x.zero_()
    loss.backward()
    close(w.grad, [1, 2], 0)

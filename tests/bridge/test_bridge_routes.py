"""Every pair of backends, against closed forms and all-torch twins."""

import itertools

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from libraries import LIBRARIES, STRATEGIES, STRICT, close, dtype_of, leaf, library_of, make, read

import gradbridge as gb

ALL = [*LIBRARIES, STRICT]
ROUTES = list(itertools.product(ALL, ALL))
X = [[0.5, -1.25, 2.0], [1.5, 0.25, -0.75]]
W = [[1.0, -2.0, 0.5], [3.0, 0.25, -1.5]]


def total(x):
    return x.sum() if isinstance(x, torch.Tensor) else gb.xp.sum(x)


@pytest.mark.parametrize(("source", "target"), ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_round_trip_is_the_only_path(source, target, dtype, strategy):
    dtype = "float64" if target == STRICT and dtype != "float32" else dtype
    bridge = gb.AutodiffBridge(gb.Backend(source, dtype="float32"), gb.Backend(target, dtype=dtype))
    x, w = leaf(source, X), leaf(target, W, dtype)
    with gb.checkpointing(strategy):
        there = bridge.into_target(x)
        back = bridge.from_target(there * w)
        loss = total(back * x.detach())
    assert isinstance(there, torch.Tensor if target == "torch" else gb.Tensor)
    assert isinstance(back, torch.Tensor if source == "torch" else gb.Tensor)
    loss.backward()
    for array, place in ((there, target), (w.grad, target), (back, source), (x.grad, source)):
        assert library_of(array) == place
    assert [dtype_of(a) for a in (there, w.grad, back, x.grad)] == [dtype] * 2 + ["float32"] * 2
    close(x.grad, np.multiply(X, W), 0)
    close(w.grad, np.multiply(X, X), 0)


@pytest.mark.parametrize("source", ALL)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("target", ["jax", STRICT])
def test_the_device_is_honoured_forward_backward_and_in_replay(source, target, strategy):
    device = jax.devices("cpu")[1] if target == "jax" else array_api_strict.Device("device1")
    bridge = gb.AutodiffBridge(gb.Backend(source, device="cpu"), target)
    x = leaf(source, X)
    w = gb.tensor(gb.convert(make(target, W), target, device=device), requires_grad=True)
    with gb.checkpointing(strategy), gb.trace() as report:
        there = bridge.into_target(x, device=device)
        back = bridge.from_target(there * w)
        total(back).backward()
    assert there.device == w.grad.device == device
    assert back.device == x.grad.device == x.device
    replayed = [each.target.device for each in report.crossings if each.direction == "replay"]
    assert replayed == ["cpu:1"] * (strategy == "balanced")
    close(x.grad, W, 0)
    close(w.grad, X, 0)


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_complex_gradients_follow_torch(source, target):
    bridge = gb.AutodiffBridge(source, gb.Backend(target, dtype="complex64"))
    z, x = leaf(source, [1 + 2j], "complex64"), leaf(source, [3.0])
    product = bridge.into_target(z) * (bridge.into_target(x) * 1j)
    total(abs(bridge.from_target(product, like=z)) ** 2).backward()
    close(z.grad, [9 * (2 + 4j)])
    close(x.grad, [2 * 3 * 5])
    assert dtype_of(x.grad) == "float32"


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_trees_carry_gradients_and_pass_the_rest_through(source, target):
    bridge = gb.AutodiffBridge(source, target)
    x = leaf(source, [0.0, 4.0])
    tree = bridge.into_target({"x": [x], "labels": make(source, [1, 2], "int32"), "name": "text"})
    assert (library_of(tree["labels"]), dtype_of(tree["labels"])) == (target, "int32")
    used, _unused = bridge.from_target((2 * tree["x"][0], tree["x"][0] ** 0.5))
    total(used).backward()
    assert tree["name"] == "text"
    close(x.grad, [2, 2], 0)


def test_each_direction_refuses_the_wrong_library():
    bridge = gb.AutodiffBridge("torch", "numpy")
    with pytest.raises(TypeError, match=r"(?s)\['a'\].*into_target.*takes torch.*one of numpy"):
        bridge.into_target({"a": gb.tensor([1.0])})
    with pytest.raises(TypeError, match=r"from_target.*takes numpy.*one of torch"):
        bridge.from_target(torch.ones(1))
    with pytest.raises(TypeError, match="no gradient"):
        gb.AutodiffBridge("torch", gb.Backend("numpy", dtype="int8"))


def test_from_target_needs_to_know_the_dtype():
    bridge = gb.AutodiffBridge("torch", gb.Backend("numpy", dtype="float16"))
    tree = {"a": torch.ones(1, dtype=torch.float64), "b": torch.ones(1, dtype=torch.bfloat16)}
    there = bridge.into_target(tree)
    with pytest.raises(ValueError, match="like="):
        bridge.from_target(there)
    assert [dtype_of(x) for x in bridge.from_target(there, like=tree).values()] == [
        "float64",
        "bfloat16",
    ]
    assert bridge.from_target(there, like=tree["a"])["b"].dtype == torch.float64
    assert bridge.from_target(np.arange(2)).dtype == torch.int64
    with pytest.raises(ValueError, match="same tree"):
        bridge.from_target(there, like=[tree["a"]])
    with pytest.raises(TypeError, match="like= takes an array"):
        bridge.from_target(there, like="float32")


def test_like_gives_the_device():
    model = jax.device_put(jnp.ones(1), jax.devices("cpu")[1])
    bridge = gb.AutodiffBridge("jax", "numpy")
    assert bridge.from_target(np.ones(1, "f4"), like=model).device == model.device
    assert bridge.from_target(np.ones(1, "f4"), like=model, device="cpu").device != model.device


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_native_jax_stays_native_under_jit_and_grad(strategy):
    bridge = gb.AutodiffBridge("jax", gb.Backend("jax", dtype="bfloat16"))

    def loss(x):
        with gb.checkpointing(strategy):
            half = bridge.into_target(x)
            assert half.dtype == jnp.bfloat16
            return bridge.from_target(half * half, like=x).sum()

    x = make("jax", X)
    assert isinstance(bridge.into_target(x), jax.Array)
    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss)), jax.vmap(jax.grad(loss))):
        close(gradient(x), 2 * read(x), 0)


def test_native_torch_works_under_torch_func():
    bridge = gb.AutodiffBridge("torch", gb.Backend("torch", dtype="bfloat16"))
    gradient = torch.func.grad(lambda x: bridge.into_target(x).square().sum())
    close(torch.func.vmap(gradient)(make("torch", X)), 2 * np.array(X), 0)


def test_stand_ins_cannot_leave_their_library():
    from_jax, from_torch = gb.AutodiffBridge("jax", "numpy"), gb.AutodiffBridge("torch", "numpy")
    x = torch.ones(2, requires_grad=True)

    def dual():
        with torch.autograd.forward_ad.dual_level():
            from_torch.into_target(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))

    def batched_backward():
        y = from_torch.from_target(from_torch.into_target(x) * 2)
        torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)

    for attempt in (
        lambda: jax.grad(from_jax.into_target)(1.0),
        lambda: torch.func.grad(from_torch.into_target)(x),
        dual,
        batched_backward,
    ):
        with pytest.raises(gb.BridgeError, match=r"gb\.wrap"):
            attempt()


@pytest.mark.parametrize(("source", "target"), list(itertools.product(LIBRARIES, LIBRARIES)))
def test_a_crossing_records_only_when_both_grad_modes_allow(source, target):
    bridge, x = gb.AutodiffBridge(source, gb.Backend(target, dtype="float16")), leaf(source, X)
    with gb.no_grad():
        assert not bridge.into_target(x).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            there = bridge.into_target(x)
        assert there.requires_grad == ("torch" not in (source, target))
        close(there, X, 0)

"""`gb.amp.autocast`, against the same casts written out in torch."""

import numpy as np
import pytest
import torch
from libraries import LIBRARIES, STRATEGIES, close, dtype_of, make

import gradbridge as gb
from gradbridge import xp

VALUES = np.random.default_rng(0).normal(size=(3, 8, 8)) / 2


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_mlp(library, dtype, strategy):
    w, v = (gb.tensor(make(library, each), requires_grad=True) for each in VALUES[:2])
    with gb.amp.autocast(dtype), gb.checkpointing(strategy):
        logits = xp.relu(make(library, VALUES[2]) @ w) @ v
        scores = xp.log_softmax(logits, axis=-1)
        scores[:, 0].sum().backward()
    assert [dtype_of(x) for x in (logits, scores, w.grad)] == [dtype, "float32", "float32"]

    half = getattr(torch, dtype)
    tw, tv, tx = (make("torch", each).requires_grad_() for each in VALUES)
    twin = (tx.to(half) @ tw.to(half)).relu() @ tv.to(half)
    twin.float().log_softmax(-1)[:, 0].sum().backward()
    close(w.grad, tw.grad, 2 * torch.finfo(half).eps)
    close(v.grad, tv.grad, 2 * torch.finfo(half).eps)


@pytest.mark.parametrize("library", LIBRARIES)
def test_which_ops_run_in_which_precision(library):
    single = gb.tensor(make(library, np.ones((2, 2))))
    half = single.astype("float16")
    with gb.amp.autocast("float16"):
        low = [
            single @ single,
            xp.einsum("ij,jk", single, half),
            xp.tensordot(single, half, axes=1),
        ]
        low += [xp.tanh(half), half * half]
        full = [xp.exp(half), xp.log(half), xp.softmax(half, axis=0), half.sum(), half.mean()]
        with gb.amp.autocast(None):
            full.append(single @ single)
    assert {dtype_of(x) for x in low} == {"float16"}
    assert {dtype_of(x) for x in full} == {"float32"}


def test_float64_and_integers_are_left_alone():
    with gb.amp.autocast("bfloat16"):
        for dtype in ("float64", "int32", "complex64"):
            x = gb.tensor(np.ones((2, 2), dtype))
            assert dtype_of(x @ x) == dtype


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_products_accumulate_in_float32(library, dtype):
    row = gb.tensor(make(library, np.ones((1, 4096))), requires_grad=True)
    with gb.amp.autocast(dtype):
        assert (row @ row.T).item() == 4096


def test_torchs_autocast_does_not_reach_the_tape():
    w, twin = gb.tensor(make("torch", VALUES[0]), requires_grad=True), make("torch", VALUES[0])
    with torch.autocast("cpu", torch.bfloat16):
        (w @ w @ w).sum().backward()
    close(w.grad, torch.func.grad(lambda w: (w @ w @ w).sum())(twin))

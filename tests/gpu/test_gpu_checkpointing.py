"""`gb.checkpointing` on CUDA: its kernels are not those of the CPU, and its copies can race."""

import contextlib

import numpy as np
import pytest
import torch
from checkpointing.fused_checks import check_fused_codec
from checkpointing.replay_checks import Block
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradbridge as gb
from gradbridge.adapters._torch.cuda import TorchStreams

pytestmark = pytest.mark.gpu


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, 0.1, "gelu", batch_first=True, norm_first=True)
    return nn.Sequential(layer, nn.RMSNorm(128), nn.Linear(128, 128)), (8, 32, 128)


def convolutional():
    def block(norm):
        return [nn.Conv2d(16, 16, 3, padding=1), norm, nn.ReLU(inplace=True)]

    layers = [*block(nn.BatchNorm2d(16)), *block(nn.GroupNorm(4, 16)), nn.Conv2d(16, 4, 1)]
    return nn.Sequential(*layers), (8, 16, 32, 32)


@pytest.mark.parametrize("build", [transformer, convolutional])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("side_stream", [False, True])
def test_the_same_bits_from_less_memory(build, dtype, side_stream):
    def step(strategy):
        torch.manual_seed(0)
        model, shape = build()
        model, x = model.cuda(), torch.randn(shape, device="cuda")
        torch.cuda.synchronize()
        before = torch.cuda.memory_allocated()
        with torch.cuda.stream(stream) if side_stream else contextlib.nullcontext():
            autocast = torch.autocast("cuda", dtype, enabled=dtype is not None)
            with gb.checkpointing(strategy), autocast, sdpa_kernel(SDPBackend.MATH):
                loss = model(x).float().square().mean()
        held = torch.cuda.memory_allocated() - before
        loss.backward()
        torch.cuda.synchronize()
        return held, [*(each.grad for each in model.parameters()), *model.buffers()]

    stream = torch.cuda.Stream()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        step("none")  # cuBLAS takes its workspaces
        (plain_bytes, plain), (nbytes, found) = step("none"), step("balanced")
    assert all(map(torch.equal, found, plain))
    assert nbytes < 0.9 * plain_bytes


def test_the_gpus_copy_of_a_host_weight_is_moved_again():
    weight = nn.Parameter(torch.randn(1024, 1024))
    x = torch.ones(1, 1024, device="cuda", requires_grad=True)
    bridge = gb.AutodiffBridge("torch", gb.Backend("torch", device="cuda"))
    (x @ bridge.into_target(weight.detach())).sum().backward()  # cuBLAS takes its workspaces
    expected, x.grad, before = x.grad, None, torch.cuda.memory_allocated()
    with gb.checkpointing("balanced"):
        loss = (x @ bridge.into_target(weight)).sum()
    assert torch.cuda.memory_allocated() - before < 0.05 * weight.nbytes
    loss.backward()
    assert torch.equal(x.grad, expected) and (weight.grad == 1).all()


def deep_step(block, stall=lambda: None, edit=lambda tensor: None):
    """The gradient and the peak of a step that saves 24 tensors of 16 MiB."""
    torch.manual_seed(0)
    h, w = torch.randn(4096, 1024, device="cuda"), torch.randn(1024, 1024, device="cuda") / 32
    w.requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with block:
        for _ in range(12):
            stall()
            h = nn.functional.softplus(product := h @ w)
            edit(product)
            torch.full_like(h, torch.nan)  # takes whatever memory has just been freed
    h.register_hook(lambda _: stall())
    h.sum().backward()
    return w.grad, torch.cuda.max_memory_allocated() - before


def stall_on(stream):
    def stall():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)

    return stall


@pytest.mark.parametrize("strategy", ["none", "balanced"])
@pytest.mark.parametrize("compress", [None, "int8"])
@pytest.mark.parametrize("late", ["the copies", "the kernels"])
@pytest.mark.parametrize("side_stream", [False, True])
def test_offloading_has_the_same_bits_whoever_falls_behind(strategy, compress, late, side_stream):
    stream = torch.cuda.Stream() if side_stream else torch.cuda.current_stream()
    stall = stall_on(TorchStreams.link(0).side if late == "the copies" else stream)
    with torch.cuda.stream(stream):
        expected, peak = deep_step(gb.checkpointing(strategy, compress=compress))
        found, lower = deep_step(
            gb.checkpointing(strategy, compress=compress, offload="cpu"), stall
        )
        assert torch.equal(found, expected)
    assert lower < peak


def test_a_write_waits_for_the_offload_that_it_would_overtake():
    block, stall = gb.checkpointing("none", offload="cpu"), stall_on(TorchStreams.link(0).side)
    found, _ = deep_step(block, stall, lambda product: product.detach().zero_())
    assert torch.equal(found, deep_step(contextlib.nullcontext())[0])


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("compress", [None, "int8"])
def test_offloading_on_the_tape(library, compress):
    def gradient(**options):
        values = np.random.default_rng(0).normal(size=(1024, 1024)).astype("float32") / 32
        h = w = gb.tensor(gb.convert(values, library, device="cuda:0"), requires_grad=True)
        with gb.trace() as report, gb.checkpointing("none", compress=compress, **options):
            for _ in range(12):
                h = gb.xp.softplus(h @ w)
        h.sum().backward()
        return gb.convert(w.grad, "numpy"), report.bytes_offloaded

    (found, offloaded), (expected, _) = gradient(offload="cpu"), gradient()
    assert offloaded and np.array_equal(found, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_fused_codec(dtype):
    check_fused_codec("cuda", dtype)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")  # Inductor's
@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
@pytest.mark.parametrize("compiled", [False, True])
def test_int8_around_cudas_attention_kernels(backend, compiled):
    def step(block):
        with gb.trace() as report, block, torch.autocast("cuda", torch.bfloat16):
            loss = forward(x).float().square().mean()
        parts = torch.autograd.grad(loss, list(model.parameters()))
        return torch.cat([each.flatten() for each in parts]), report

    torch.manual_seed(0)
    model, x = Block(128).cuda(), torch.randn(8, 256, 128, device="cuda")
    forward = torch.compile(model) if compiled else model
    with sdpa_kernel(backend):
        expected, _ = step(contextlib.nullcontext())
        found, report = step(gb.checkpointing("none", compress="int8"))
    assert 0 < (found - expected).norm() < 0.05 * expected.norm()
    assert report.bytes_compressed > report.bytes_stored


def test_masks_are_kept_as_bits():
    def step(strategy):
        torch.manual_seed(0)
        x = torch.ones(1 << 20, device="cuda", requires_grad=True)
        with gb.trace() as report, gb.checkpointing(strategy):
            loss = nn.functional.dropout(x).sum()
        return torch.autograd.grad(loss, x)[0], report.bytes_stored

    (found, stored), (expected, _) = step("balanced"), step("none")
    assert torch.equal(found, expected) and stored == 1 << 17

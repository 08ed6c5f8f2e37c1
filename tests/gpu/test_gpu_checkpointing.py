"""`"balanced"` around torch models on CUDA, whose kernels are not those of the CPU."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradbridge as gb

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

"""`gb.memory_budget` on CUDA, against the allocator's own count of the peak."""

import contextlib
import copy

import pytest
import torch
from checkpointing.budget_checks import least_of, train
from checkpointing.replay_checks import Block
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradbridge as gb

pytestmark = pytest.mark.gpu


def transformer():
    return nn.Sequential(*(Block(256, 0.1) for _ in range(12))), (32, 256, 256)


def convolutional():
    def block():
        layers = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in "ab"]
        return nn.Sequential(*layers[0], *layers[1][:2])

    return nn.Sequential(*(block() for _ in range(12))), (64, 32, 64, 64)


def workload(build, dtype=None):
    torch.manual_seed(0)
    model, shape = build()
    x = torch.randn(shape, device="cuda")

    def loss(model):
        # The other attention kernels add in no fixed order.
        with torch.autocast("cuda", dtype, enabled=bool(dtype)), sdpa_kernel(SDPBackend.MATH):
            return model(x).float().square().mean()

    train(model.cuda(), loss, steps=1)  # cuBLAS takes its workspaces
    model.zero_grad()
    return model, loss


def peak_of(model, loss):
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss(model).backward()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("build", [transformer, convolutional])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("side_stream", [False, True])
def test_every_step_fits_with_the_same_bits(build, dtype, side_stream):
    stream = torch.cuda.stream(torch.cuda.Stream()) if side_stream else contextlib.nullcontext()
    with stream, torch.backends.cudnn.flags(enabled=True, deterministic=True):
        model, loss = workload(build, dtype)
        least, plain = least_of(model, loss), peak_of(model, loss)
        budget = (least + plain) // 2
        reference = copy.deepcopy(model)
        gb.memory_budget(model, budget)
        torch.testing.assert_close(train(model, loss), train(reference, loss), rtol=0, atol=0)
        gb.memory_budget(model, budget)
        first, later = peak_of(model, loss), peak_of(model, loss)
    assert first <= budget
    assert budget - 0.15 * plain <= later <= budget


@pytest.mark.parametrize("options", [{"compress": "int8"}, {"offload": "cpu"}])
def test_packed_inputs_lower_the_least_budget(options):
    model, loss = workload(lambda: (nn.Sequential(*(Block(256) for _ in range(48))), (64, 64, 256)))
    least = least_of(model, loss, **options)
    assert least < least_of(model, loss)
    gb.memory_budget(model, 1.02 * least, **options)
    assert max(peak_of(model, loss), peak_of(model, loss)) <= 1.02 * least


def test_without_a_budget_the_plan_follows_what_is_free():
    model, loss = workload(lambda: (transformer()[0], (256, 256, 256)))
    plain, total = peak_of(model, loss), torch.cuda.mem_get_info()[1]
    model.zero_grad()
    torch.cuda.empty_cache()
    plan = gb.memory_budget(model)
    try:
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_allocated() + 0.9 * plain) / total
        )
        peak_of(model, loss)
        roomy = peak_of(model, loss)
        model.zero_grad()
        torch.cuda.empty_cache()
        state = torch.empty(plain // 3, dtype=torch.uint8, device="cuda")  # as an optimizer's
        assert peak_of(model, loss) < roomy - state.nbytes / 2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "run again" in str(plan) or "balanced" in str(plan)

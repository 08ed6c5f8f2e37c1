"""Running steps under a memory budget, and comparing them with plain torch from outside."""

import copy
import gc
import itertools
import re

import pytest
import torch
from torch import nn

import gradbridge as gb
from gradbridge.adapters._saving.sizes import parse_size


def peak_of(step):
    """The highest total of the CPU allocator's events, as torch's profiler hears them."""
    gc.collect(0)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = (each for each in profile.kineto_results.events() if each.name() == "[memory]")
    changes = sorted((each.start_ns(), each.nbytes()) for each in events)
    return max(itertools.accumulate(nbytes for _, nbytes in changes))


def least_of(model, loss, **options):
    """The least budget for a step, as the refusal of a tiny one gives it."""
    model = copy.deepcopy(model)
    gb.memory_budget(model, 2, **options)
    with pytest.raises(gb.BridgeError, match="cannot fit") as caught:
        loss(model).backward()
    return parse_size(re.search(r"least that it needs is (.*?),", str(caught.value))[1])


def train(model, loss, steps=2):
    """Everything that some steps leave behind: losses, gradients, buffers and the next draw."""
    torch.manual_seed(0)
    found = []
    for _ in range(steps):
        model.zero_grad()
        (value := loss(model)).backward()
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        found.append([value.detach(), *gradients, *(each.clone() for each in model.buffers())])
    return found, torch.rand(1)


def assert_like_plain(model, loss, budget=None, redone=True):
    """A measured and a settled step give plain torch's bits. The least budget is the default."""
    plain = copy.deepcopy(model)
    plan = gb.memory_budget(model, budget or least_of(model, loss))
    torch.testing.assert_close(train(model, loss), train(plain, loss), rtol=0, atol=0)
    assert ("run again" in str(plan)) == redone
    return plain


class Apply(nn.Module):
    """A module with a function for its forward, and any attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *args, **kwargs):
        return self.function(self, x, *args, **kwargs)


class Residual(nn.Module):
    """A block that saves nine times its input, and applies `extra` on the way."""

    def __init__(self, extra=None, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.extra = nn.Identity() if extra is None else extra

    def forward(self, x, *args, **kwargs):
        return x + self.down(self.extra(self.up(x).sin(), *args, **kwargs))


class Stack(nn.Module):
    def __init__(self, extra=lambda: None, depth=4, block=Residual):
        super().__init__()
        self.blocks = nn.ModuleList(block(extra()) for _ in range(depth))

    def forward(self, x, *args, **kwargs):
        for block in self.blocks:
            x = block(x, *args, **kwargs)
        return x.square().mean()


X = torch.randn(512, 16, generator=torch.Generator().manual_seed(0))


def on_x(model):
    return model(X)


def settled(model, loss=on_x):
    """The model, with its first step behind it, under the least budget."""
    plan = gb.memory_budget(model, least_of(model, loss))
    train(model, loss, steps=1)
    model.zero_grad()
    return plan

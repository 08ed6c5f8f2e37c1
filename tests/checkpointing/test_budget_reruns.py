"""A module that a budget runs again sees what it saw at first, and updates nothing twice."""

import dataclasses
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from budget_checks import (
    Apply,
    Residual,
    Stack,
    X,
    assert_like_plain,
    least_of,
    on_x,
    settled,
    train,
)
from replay_checks import assert_same_bits, bf16, grads
from test_compression import Custom
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import gradbridge as gb


def count_calls(self, x):
    self.calls += 1
    self.history.append(self.calls)
    return (x * self.calls * len(self.history)).cos()


def average(self, x):
    self.mean.data.mul_(0.5).add_(x.detach().mean(0))
    return x * self.mean.clone()


def rebind(self, x):
    self.mean = self.mean + x.detach().mean(0)
    return x * self.mean


class ReadsTwice(Custom):
    @staticmethod
    def backward(ctx, grad):
        return (ctx.saved_tensors[0] + ctx.saved_tensors[0]) * grad


def with_inner_gradient(self, x):
    return x * torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


EXTRAS = {
    "dropout": lambda: nn.Dropout(0.3),
    "batch norm": lambda: nn.BatchNorm1d(64, momentum=None),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)),
    "in place": lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True)),
    "attributes": lambda: Apply(count_calls, calls=0, history=[]),
    "a buffer's data": lambda: Apply(average, mean=nn.Buffer(torch.ones(64))),
    "a new buffer": lambda: Apply(rebind, mean=nn.Buffer(torch.ones(64))),
    "its own generator": lambda: Apply(
        lambda self, x: x * torch.rand(64, generator=self.source), source=torch.Generator()
    ),
    "a recurrent layer": lambda: Apply(
        lambda self, x: x * self.rnn(x[:4])[0][3], rnn=nn.GRU(64, 64)
    ),
    "custom function": lambda: Apply(lambda _, x: ReadsTwice.apply(x)),
    "a product": lambda: Apply(lambda _, x: x * (1 + x / 9).prod(1, keepdim=True)),
    "an unused branch": lambda: Apply(lambda _, x: (x.exp(), x.cos())[1]),
    "its own checkpoint": lambda: Apply(
        lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=nn.GELU()
    ),
    "an inner gradient": lambda: Apply(with_inner_gradient),
    "numpy code": lambda: Apply(lambda _, x: gb.wrap(np.tanh, "numpy")(x)),
}


@pytest.mark.parametrize("extra", EXTRAS.values(), ids=EXTRAS)
def test_a_step_leaves_what_plain_torch_leaves(extra):
    model = Stack(extra)
    plain = assert_like_plain(model, on_x)
    for ours, theirs in zip(model.modules(), plain.modules(), strict=True):
        assert getattr(ours, "history", None) == getattr(theirs, "history", None)


def test_draws_of_python_and_numpy_are_repeated():
    model = Stack(lambda: Apply(lambda _, x: (x * (random.random() + np.random.randn())).cos()))
    plan, found = gb.memory_budget(model, least_of(model, on_x)), []
    for _ in range(2):
        random.seed(0), np.random.seed(0)
        found.append((train(model, on_x), random.random(), np.random.rand()))
        plan.remove()
    assert_same_bits(*found)


def attend(_, x):
    heads = x.view(1, 8, 64, 64)
    return nn.functional.scaled_dot_product_attention(heads, heads, heads).view_as(x)


@pytest.mark.parametrize(
    "block", [bf16, lambda: gb.amp.autocast("bfloat16"), lambda: sdpa_kernel(SDPBackend.MATH)]
)
def test_the_settings_around_forward_are_repeated(block):
    def loss(model):
        with block():
            return model(X)

    assert_like_plain(Stack(lambda: Apply(attend)), loss)


@dataclasses.dataclass(slots=True)
class Notes:
    seen: list
    calls: int = 0


def test_a_cache_that_is_passed_in_is_updated_once():
    def use(_, x, *, notes):
        notes.seen.append(x.mean(0))
        notes.calls += 1
        return (x * sum(notes.seen) / notes.calls).cos()

    caches = []

    def loss(model):
        caches.append(Notes([]))
        return model(X, notes=caches[-1])

    assert_like_plain(Stack(lambda: Apply(use)), loss)
    assert {(len(each.seen), each.calls) for each in caches} == {(4, 4)}


def test_a_module_that_writes_to_a_closure_is_not_run_again():
    counter = torch.zeros(())
    model = Stack(lambda: Apply(lambda _, x: x * counter.add_(1).clone()))
    gb.memory_budget(model, "10MB")
    train(model, on_x)
    assert counter == 8


class InPlaceStack(Stack):
    def forward(self, x):
        x = x.clone()
        for block in self.blocks:
            x += block(x)
        return x.square().mean()


class CastsFirst(Residual):
    def forward(self, x):
        return super().forward(2 * x)


def test_an_input_that_is_overwritten_after_the_call():
    assert_like_plain(InPlaceStack(block=CastsFirst), on_x)


def test_one_module_that_is_called_many_times():
    model = Stack(lambda: nn.Dropout(0.1), depth=1)
    model.blocks.extend([model.blocks[0]] * 4)
    assert_like_plain(model, on_x)


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript_is_not_run_again():
    model = Stack(lambda: torch.jit.trace(nn.BatchNorm1d(64), X.repeat(1, 4)), depth=2)
    before = model.blocks[0].extra.num_batches_tracked.clone()
    gb.memory_budget(model, "10MB")
    train(model, on_x)
    assert model.blocks[0].extra.num_batches_tracked == before + 2


def test_a_lazy_module():
    def first_steps(budget):
        torch.manual_seed(0)
        model = Stack(lambda: nn.Sequential(nn.LazyLinear(64), nn.Dropout(0.5)))
        if budget:
            gb.memory_budget(model, budget)
        return train(model, on_x)

    assert_same_bits(first_steps("10MB"), first_steps(None))


CHANGES = {
    "a write through data": lambda model: [each.data.mul_(2) for each in model.parameters()],
    "eval": lambda model: model.eval(),
    "another rate": lambda model: [setattr(each.extra, "p", 0.9) for each in model.blocks],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("first", [True, False], ids=["measured", "settled"])
def test_a_change_before_backward_does_not_reach_the_second_run(change, first):
    model, loss = Stack(lambda: nn.Dropout(0.5)), bf16()(on_x)
    ((_, *expected),), _ = train(model, loss, steps=1)
    model.zero_grad()
    gb.memory_budget(model, "1GB") if first else settled(model, loss)
    torch.manual_seed(0)
    value = loss(model)
    change(model)
    assert_same_bits(list(grads(value, model.parameters())), expected)


def test_a_saved_tensor_that_is_modified_raises_as_in_plain_torch():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    gb.memory_budget(model, "1GB")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(X).mul_(2).sum().backward()


def test_retained_graphs_and_second_derivatives():
    def penalised(model):
        x = X.clone().requires_grad_()
        value = model(x)
        value.backward(retain_graph=True)
        return value + grads(value, [x], create_graph=True)[0].square().sum()

    assert_like_plain(Stack(lambda: nn.Dropout(0.2)), penalised, "2.2MB")


def test_two_forwards_before_one_backward():
    assert_like_plain(Stack(nn.Dropout), lambda model: model(X) * model(X + 1), "1.1MB")


@pytest.mark.parametrize("first", [True, False], ids=["measured", "settled"])
def test_a_forward_without_a_backward_is_freed_at_once(first):
    model = Stack()
    gb.memory_budget(model, "1GB") if first else settled(model)
    gc.collect()
    gc.disable()
    try:
        x = X.clone()
        value, storage = model(x), weakref.ref(x.untyped_storage())
        assert torch._C._is_cow_tensor(x)
        del value
        assert not any(map(torch._C._is_cow_tensor, (x, *model.parameters())))
        del x
        assert storage() is None
    finally:
        gc.enable()

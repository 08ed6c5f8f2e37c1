"""A rerun sees hooks, globals and closures as they were, or raises if it cannot."""

import contextvars
import functools
import gc
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from budget_checks import Apply, Residual, Stack, X, assert_like_plain, on_x, peak_of, settled
from replay_checks import assert_same_bits
from torch import nn

import gradbridge as gb
from gradbridge.adapters._torch.budget import fingerprints

BUDGET = "1MB"  # more than the least, and less than the plain peak
steps = 0


def scaled_by(factor):
    return Stack(lambda: Apply(lambda _, x: (x * factor()).cos()))


def nothing():
    pass


# Each case gives a model, what happens between forward and backward, and a reader of its state.


def a_global():
    global steps
    steps = 0

    def count():
        global steps
        steps += 1
        return steps

    return scaled_by(count), nothing, lambda: steps


def a_closure_that_the_caller_changes():
    temperature = 1.0

    def anneal():
        nonlocal temperature
        temperature *= 0.9

    return scaled_by(lambda: temperature), anneal, lambda: temperature


def a_class_attribute():
    class Scale(nn.Module):
        factor = 1.0

        def forward(self, x):
            return (x * self.factor).cos()

    return Stack(Scale), lambda: setattr(Scale, "factor", Scale.factor + 1), lambda: Scale.factor


def generators():
    a, b, c = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)

    def draw():
        return a.random() + b.random() + torch.rand(64, generator=c)

    return scaled_by(draw), nothing, draw


def arrays_that_are_edited():
    tensor, array = torch.ones(64), np.ones(64, "float32")

    def edit():
        tensor.add_(1), np.add(array, 1, out=array)

    return scaled_by(lambda: tensor + torch.tensor(array)), edit, lambda: tensor.clone()


def a_wrapped_function():
    calls = []
    scale = gb.wrap(lambda x: calls.append(1) or x * len(calls), "numpy")
    return Stack(lambda: Apply(lambda _, x: scale(x).cos())), nothing, lambda: len(calls)


def with_hooks(hook):
    model = Stack()
    return model, [block.up.register_forward_hook(hook) for block in model.blocks]


def a_hook_that_logs(length=0):
    log = [0.0] * length
    model, _ = with_hooks(lambda _, args, output: log.append(output.sum().item()))
    return model, nothing, lambda: torch.tensor(log)


def a_hook_with_a_long_log():
    return a_hook_that_logs(5000)


def a_log_that_is_cleared_before_backward():
    log = []
    model, _ = with_hooks(lambda _, args, output: log.append(1) or output * len(log))
    return model, log.clear, lambda: len(log)


def a_method_of_the_model_as_a_hook():
    class Counting(Stack):
        calls = 0

        def count(self, _, args):
            self.calls += 1
            return args[0] * self.calls

    model = Counting()
    for block in model.blocks:
        block.up.register_forward_pre_hook(model.count)
    return model, nothing, lambda: model.calls


def hooks_that_come_and_go():
    model, handles = Stack(), []

    def toggle():
        if handles:
            while handles:
                handles.pop().remove()
        else:
            handles.extend(x.up.register_forward_hook(lambda *x: 2 * x[2]) for x in model.blocks)

    return model, toggle, lambda: len(handles)


CASES = [
    a_global, a_closure_that_the_caller_changes, a_class_attribute, generators,
    arrays_that_are_edited, a_wrapped_function, a_hook_that_logs, a_hook_with_a_long_log,
    a_log_that_is_cleared_before_backward, a_method_of_the_model_as_a_hook, hooks_that_come_and_go,
]  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_state_are_plain_torchs(case):
    def run(budget):
        torch.manual_seed(0)
        (model, between, state), found = case(), []
        plan = budget and gb.memory_budget(model, budget)
        for _ in range(2):  # a measured step, and a settled one
            loss = model(X) * model(X[:256])
            between()
            model.zero_grad()
            loss.backward()
            found.append([state(), *(each.grad for each in model.parameters())])
            model.zero_grad()
        if plan:
            model(X)
            assert "run again" in str(plan)
        return found

    assert_same_bits(run(BUDGET), run(None))


def test_a_hook_on_every_module_that_is_removed_before_backward():
    def gradients():
        with nn.modules.module.register_module_forward_hook(lambda _, args, output: output / 2):
            loss = model(X)
        return torch.autograd.grad(loss, list(model.parameters()))

    expected = (model := Stack(), gradients())[1]
    gb.memory_budget(model, BUDGET)
    assert_same_bits([gradients(), gradients()], [expected, expected])


def test_features_that_hooks_collect_train_fit_and_are_freed():
    features = []
    model, _ = with_hooks(lambda _, args, output: features.append(output.mean()))

    def gradients():
        features.clear()
        loss = model(X) + sum(features)
        return torch.autograd.grad(loss, list(model.parameters())), len(features)

    expected = gradients()
    gb.memory_budget(model, "2MB")
    assert_same_bits([gradients(), gradients()], [expected, expected])
    assert peak_of(gradients) < 2e6
    gb.memory_budget(model, "2MB")
    model(X)
    feature, features = weakref.ref(features[-1]), []
    gc.collect()
    assert feature() is None


def test_a_global_tensor_that_is_saved_and_then_edited_raises_as_in_plain_torch():
    factor = torch.ones(64)
    model = scaled_by(lambda: factor)
    settled(model)
    loss = model(X)
    factor.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class DropPath(Residual):
    def forward(self, x):
        keep = np.random.default_rng().random((len(x), 1), "float32")
        return super().forward(x) * torch.from_numpy(keep)


def counted():
    counter = itertools.count(1)
    return scaled_by(lambda: next(counter))


UNREWINDABLE = {"an iterator": counted, "an unseeded mask": lambda: Stack(block=DropPath)}


@pytest.mark.parametrize("build", UNREWINDABLE.values(), ids=UNREWINDABLE)
@pytest.mark.parametrize("deferred", [False, True], ids=["at once", "at the end, as on a GPU"])
def test_state_that_cannot_be_rewound_raises(build, deferred, monkeypatch):
    monkeypatch.setattr(fingerprints, "_is_ready", lambda _: not deferred)
    gb.memory_budget(model := build(), BUDGET)
    with pytest.raises(gb.BridgeError, match=r"ran blocks\.\d again in backward.*other values"):
        on_x(model).backward()


@pytest.mark.parametrize(("later", "how"), [((512, 2), "other values"), ((3, 1), "it saved")])
def test_a_settled_step_raises_too_and_so_does_a_second_backward(later, how):
    setting = contextvars.ContextVar("setting", default=(512, 1))

    def extra(_, x):
        rows, factor = setting.get()
        return x + (factor * x[:rows]).exp().sum()

    settled(model := Stack(lambda: Apply(extra)))
    loss = model(X)
    setting.set(later)
    for _ in range(2):
        with pytest.raises(gb.BridgeError, match=how):
            loss.backward(retain_graph=True)


def one_value(x, count):
    return x.index_put((torch.tensor(301), torch.tensor(5)), x.new_tensor(count / 8)).cos()


def on_an_early_branch(x, count):
    return (x * count).cos() + functools.reduce(lambda h, _: h.sin(), range(8), x)


SUBTLE = {
    "one value": one_value,
    "one value in bfloat16": lambda x, count: one_value(x.bfloat16(), count).float(),
    "an early branch": on_an_early_branch,
    "an order": lambda x, count: x.sin().cos()[torch.arange(len(x)).roll(count)],
    "a matrix": lambda x, count: x.sin().cos() @ torch.eye(x.shape[1]).roll(count, 0),
}


@pytest.mark.parametrize("change", SUBTLE.values(), ids=SUBTLE)
def test_so_does_a_change_that_a_sample_would_miss(change):
    counter = itertools.count(1)

    class Block(Residual):
        def forward(self, x):
            return change(super().forward(x), next(counter))

    gb.memory_budget(model := Stack(block=Block), BUDGET)
    with pytest.raises(gb.BridgeError, match="other values"):
        on_x(model).backward()


def test_a_module_with_ctc_loss_whose_workspace_is_partly_unwritten():
    def with_loss(_, x):
        lengths = torch.arange(57, 65), torch.arange(1, 9)
        targets = torch.arange(1, 65).view(8, 8) % 63 + 1
        return x + nn.functional.ctc_loss(x.view(64, 8, 64).log_softmax(2), targets, *lengths)

    assert_like_plain(Stack(lambda: Apply(with_loss)), on_x)

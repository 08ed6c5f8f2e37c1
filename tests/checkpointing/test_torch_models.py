"""Models under "balanced": the bits of plain torch, in less memory, with nothing costly redone."""

import functools

import finetune_gpt2
import pytest
import torch
import transformers
from replay_checks import (
    Spy,
    assert_like_plain,
    balanced,
    bf16,
    convnet,
    grads,
    held,
    leaf,
    plain,
    score,
    transformer,
)
from torch import nn

import gradbridge as gb


def frozen():
    model, x = transformer()
    model[1:].requires_grad_(False)
    return model, x


def evaluating():
    model, x = convnet()
    model(x)
    return model.eval(), x


def tied():
    embedding, head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
    head.weight = embedding.weight
    shared = transformer()[0][0]
    return nn.Sequential(embedding, shared, shared, head), torch.randint(50, (2, 16))


def channels_last():
    model, x = convnet()
    return model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)


def other_norms():
    rms = nn.RMSNorm(12, elementwise_affine=False)
    norms = nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, track_running_stats=True), rms
    layers = [layer for norm in norms for layer in (nn.Conv2d(4, 4, 1), norm, nn.Mish())]
    return nn.Sequential(*layers), torch.randn(4, 4, 12, 12)


def stock_encoder():
    return nn.TransformerEncoderLayer(32, 2, 64, activation="gelu"), torch.randn(16, 2, 32)


MODELS = {
    "transformer": transformer,
    "dropout": functools.partial(transformer, dropout=0.3),
    "frozen": frozen,
    "tied": tied,
    "batch norm": convnet,
    "batch norm without weights": functools.partial(convnet, affine=False),
    "batch norm in eval": evaluating,
    "channels last": channels_last,
    "other norms": other_norms,
    "stock encoder": stock_encoder,
}
each_model = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
each_precision = pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bf16"])


def forward(model, x, autocast=True):
    with bf16(autocast):
        return score(model(x))


@each_model
@each_precision
def test_training_has_the_same_bits(build, autocast):
    def train(strategy):
        model, x = build()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for backward_inside in False, True:
            optimizer.zero_grad()
            with strategy():
                loss = forward(model, x, autocast) + forward(model, x.flip(0), autocast)
                if backward_inside:
                    loss.backward()
                    optimizer.step()
            if not backward_inside:
                loss.backward()
                optimizer.step()
        gradients = [each.grad for each in model.parameters()]
        return loss, gradients, model.state_dict(), torch.get_rng_state()

    assert_like_plain(train)


@each_model
@each_precision
def test_it_holds_less(build, autocast):
    step = functools.partial(forward, *build(), autocast)
    assert held(balanced, step) < 0.95 * held(plain, step)


@each_model
def test_nothing_costly_or_random_is_redone(build):
    def calls(strategy):
        torch.manual_seed(0)
        model, x = build()
        with Spy() as spy:
            with strategy():
                loss = forward(model, x)
            loss.backward()
        return spy.calls

    redone = calls(balanced) - calls(plain)
    assert redone["_to_copy"] > 0
    costly = ("mm", "conv", "attention", "bernoulli", "dropout")
    assert [name for name in redone if any(word in name for word in costly)] == []


def test_a_transformer_under_autocast_holds_half_and_peaks_lower():
    model, x = transformer()

    def measure(strategy):
        with Spy() as spy:
            with strategy():
                loss = forward(model, x.repeat(4, 1, 1))
            before_backward = spy.alive()
            grads(loss, model[0].norm.parameters())
        assert spy.alive() <= 4  # the loss
        return before_backward, spy.peak

    (ours, our_peak), (theirs, their_peak) = measure(balanced), measure(plain)
    assert ours < 0.6 * theirs
    assert our_peak < 0.85 * their_peak


@pytest.mark.parametrize("one_block", [False, True])
def test_gradient_accumulation(one_block):
    def accumulate(strategy):
        model, x = transformer(dropout=0.1)
        outer, inner = (strategy, plain) if one_block else (plain, strategy)
        with outer(), bf16():  # so autocast hands the same cast of each weight to every batch
            for batch in x.split(1):
                with inner():
                    loss = score(model(batch))
                loss.backward()
        return [each.grad for each in model.parameters()]

    assert_like_plain(accumulate)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_the_casts_of_a_bridge_are_replayed(dtype):
    bridge = gb.AutodiffBridge(
        gb.Backend("torch", dtype="float32"), gb.Backend("torch", dtype=dtype)
    )
    weight, x = nn.Parameter(torch.randn(64, 64)), leaf(2, 64)

    def step():
        return bridge.from_target(bridge.into_target(x) @ bridge.into_target(weight)).sum()

    def gradients(strategy):
        with strategy():
            loss = step()
        return grads(loss, [weight, x])

    assert held(plain, step) > weight.numel() * getattr(torch, dtype).itemsize
    assert held(balanced, step) == 4  # the loss
    assert_like_plain(gradients)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_tensor_that_returns_from_the_tape_is_moved_again(transposed):
    bridge = gb.AutodiffBridge(
        gb.Backend("torch", dtype="float32"), gb.Backend("numpy", dtype="float16")
    )
    values = torch.randn(48, 64).half().numpy()
    x = leaf(2, 64 if transposed else 48)

    def step(weight):
        return (x @ bridge.from_target(weight.T if transposed else weight)).sum()

    def gradients(strategy):
        weight = gb.tensor(values, requires_grad=True)
        with strategy():
            loss = step(weight)
        loss.backward()
        grad, x.grad = x.grad, None
        return grad, torch.from_numpy(weight.grad.copy())

    weight = gb.tensor(values, requires_grad=True)
    assert held(plain, lambda: step(weight)) > 4 * values.size
    assert held(balanced, lambda: step(weight)) == 4
    assert_like_plain(gradients)


def check_example(build, tokens, capsys):
    without, with_it = finetune_gpt2.compare(build, tokens, steps=3)
    assert with_it.losses == without.losses
    assert with_it.losses[-1] < with_it.losses[0]
    assert with_it.held < 0.7 * without.held
    assert "identical" in capsys.readouterr().out


def test_the_example_on_a_tiny_gpt2(capsys):
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 64, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    check_example(lambda: transformers.GPT2LMHeadModel(config), torch.randint(64, (2, 32)), capsys)


@pytest.mark.download
def test_the_example_on_pretrained_distilgpt2(capsys):
    check_example(finetune_gpt2.pretrained, finetune_gpt2.batch(), capsys)

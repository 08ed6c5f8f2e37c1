"""Edits between forward and backward give what plain torch gives: the gradient, or an error."""

import ctypes
import functools

import numpy as np
import pytest
import torch
from replay_checks import (
    assert_like_plain,
    assert_same_bits,
    balanced,
    bf16,
    convnet,
    grads,
    leaf,
    plain,
    score,
)
from torch import nn

import gradbridge as gb


def raises_changed():
    return pytest.raises(gb.BridgeError, match="changed in place")


EDITS = {
    "method": lambda t: t.mul_(2),
    "view": lambda t: t.T[1:3].zero_(),
    "index": lambda t: t.__setitem__(torch.tensor([0, 2]), 7.0),
    "detach": lambda t: t.detach().add_(1),
    "out": lambda t: torch.add(torch.ones(t.shape), 1, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 2),
    "random": lambda t: t.normal_(),
}
each_edit = pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)


def unedited(forward, w):
    return grads(forward(w).sum(), [w])


def shifted(w):
    """Plain torch saves only `w + 1` here, so it would allow any edit to `w`."""
    return (w + 1).sin().exp()


@pytest.mark.parametrize("edit", [*EDITS.values(), lambda t: t.data.mul_(2)], ids=[*EDITS, "data"])
@pytest.mark.parametrize("strategy", ["balanced", "none"])
def test_an_ancestor_edited_in_the_block_is_rescued(edit, strategy):
    w = leaf(4, 4)
    expected = unedited(shifted, w)
    with balanced():
        loss = shifted(w).sum()
        with torch.no_grad(), gb.checkpointing(strategy):
            edit(w)
    assert_same_bits(grads(loss, [w]), expected)


def by_a_kernel(t):
    """A write that no version counter, mode or hook of torch's can see."""
    ctypes.memset(t.data_ptr(), 0, t.nbytes)


UNSEEN_EDITS = {
    "data": lambda t: t.data.mul_(2),
    "numpy": lambda t: t.detach().numpy().fill(5),
    "dlpack": lambda t: np.from_dlpack(t.detach()).fill(5),
    "kernel": by_a_kernel,
}


@pytest.mark.parametrize("edit", (EDITS | UNSEEN_EDITS).values(), ids=EDITS | UNSEEN_EDITS)
def test_an_ancestor_edited_after_the_block_is_replayed_at_its_original_values(edit):
    w = leaf(4, 4)
    before, expected = w.detach().clone(), unedited(shifted, w)
    with gb.trace() as report:
        with balanced():
            loss = shifted(w).sum()
        with torch.no_grad():
            edit(w)
        assert_same_bits(grads(loss, [w]), expected)
    assert report.bytes_replayed
    assert not torch.equal(w, before)


@pytest.mark.parametrize("size", [4, 256], ids=["copied", "stored"])
def test_a_weight_that_numpy_views_keeps_its_memory(size):
    w = leaf(size, size)
    view, expected = w.detach().numpy(), unedited(shifted, w)
    with balanced():
        loss = shifted(w).sum()
    view[:] = 3
    w.data.add_(1)
    assert (view == 4).all()
    assert_same_bits(grads(loss, [w]), expected)


def test_a_weight_in_shared_memory():
    w = leaf(256, 256).share_memory_()
    expected = unedited(shifted, w)
    with balanced():
        loss = shifted(w).sum()
    w.data.zero_()
    assert_same_bits(grads(loss, [w]), expected)


def test_a_step_without_edits_copies_nothing_and_leaves_ordinary_storages():
    w = leaf(4, 4)
    address = w.data_ptr()
    with balanced():
        result = w * 2
        loss = shifted(w).sum()
    loss.backward()
    assert not any(map(torch._C._is_cow_tensor, (w, result)))
    assert w.data_ptr() == address


@each_edit
@pytest.mark.parametrize("where", [balanced, plain], ids=["inside", "after"])
def test_a_stored_tensor_that_is_edited_raises_as_in_plain_torch(edit, where):
    w = leaf(4, 4)
    with balanced():
        product = w @ w
        loss = product.sin().sum()
    with torch.no_grad(), where():
        edit(product)
    with raises_changed():
        loss.backward()


@each_edit
def test_an_edited_result_is_replayed_at_its_original_values(edit):
    w = leaf(4, 4)
    with balanced():
        result = w.exp()
        loss = result.sum()
    with torch.no_grad():
        edit(result)
    assert_same_bits(grads(loss, [w]), unedited(torch.exp, w))


def with_own_alias(t):
    t.add_(1).add_(t.data)


@pytest.mark.parametrize(
    "edit",
    [*EDITS.values(), *UNSEEN_EDITS.values(), with_own_alias],
    ids=[*EDITS, *UNSEEN_EDITS, "own alias"],
)
def test_an_edit_before_a_save_is_part_of_what_is_saved(edit):
    def run(strategy):
        w = leaf(4, 4)
        with strategy():
            h = w * 3
            with torch.no_grad():
                edit(h)
            loss = (h.sin() * (h + 1).cos()).sum()
        return grads(loss, [w])

    assert_like_plain(run)


def test_an_in_place_op_that_reads_its_own_memory_through_data():
    def run(strategy):
        w = leaf(4, 4)
        with strategy():
            h = (w * 3).add_(1)
            h.data.sin().requires_grad_().cos()
            loss = h.add_(h.data).sin().sum()
        return grads(loss, [w])

    assert_like_plain(run)


def test_a_numpy_buffer_that_is_refilled():
    def run(strategy):
        buffer, w = np.ones((4, 4), np.float32), leaf(4, 4)
        with strategy():
            loss = (torch.from_numpy(buffer).double() * w.double()).sum()
        buffer[:] = 2
        return grads(loss, [w])

    assert_like_plain(run)


def test_new_data_for_a_weight_leaves_the_graph_alone():
    w = nn.Parameter(torch.randn(4, 4))
    expected = unedited(shifted, w)
    with balanced():
        loss = shifted(w).sum()
    w.data = torch.zeros(4, 4)
    assert_same_bits(grads(loss, [w]), expected)


def test_a_weight_whose_memory_was_freed():
    w = leaf(4, 4)
    expected = unedited(shifted, w)
    with balanced():
        loss = shifted(w).sum()
    w.untyped_storage().resize_(0)
    assert_same_bits(grads(loss, [w]), expected)


def test_another_default_dtype_raises():
    w = leaf(4)
    counts = nn.Parameter(torch.arange(4), requires_grad=False)
    with balanced():
        loss = (counts.exp() * w).sum()
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(gb.BridgeError, match="default dtype"):
            loss.backward()
    finally:
        torch.set_default_dtype(torch.float32)


def test_running_statistics_that_move_on_before_backward():
    def run(strategy):
        model, x = convnet()
        norm = model[1].eval()
        with strategy():
            loss = score(model(x))
        norm.train()(x + 3)
        return grads(loss, model[3:].parameters())

    assert_like_plain(run)


@pytest.mark.parametrize("statistic", ["running_mean", "running_var"])
def test_running_statistics_that_are_read_and_then_updated_in_the_block(statistic):
    def run(strategy):
        norm, w = nn.BatchNorm1d(8), leaf(16, 8)
        with strategy():
            loss = (w - getattr(norm, statistic)).sin().sum() + score(norm(3 * w + 5))
        return grads(loss, [w])

    assert_like_plain(run)


def test_record_stream_is_no_write():
    """On a GPU, a replay calls it on all that it reads, and backward may run in the block."""
    w, library = leaf(8, 8), torch.library.Library("aten", "IMPL")
    library.impl("record_stream", lambda tensor, stream: None, "CPU")
    with gb.trace() as report, balanced():
        loss = (w * 2).sin().sum()
        w.record_stream(torch.Stream(device="cpu"))
    del library
    assert not report.bytes_replayed
    assert_same_bits(grads(loss, [w])[0], 2 * (w * 2).cos())


class ThroughData(torch.optim.Optimizer):
    """The style of many third-party optimizers."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad)


class Clearing(ThroughData):
    def step(self, closure=None):
        if closure is not None:
            closure()
        super().step()
        self.zero_grad()


def with_a_clearing_hook(parameters):
    optimizer = torch.optim.SGD(parameters, fused=True)
    optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
    return optimizer


def fill(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)


def with_gradients_only_in_the_step(source, parameters):
    optimizer = Clearing(parameters)
    optimizer.zero_grad()
    if source == "hook":
        optimizer.register_step_pre_hook(fill)
    else:
        optimizer.step = functools.partial(optimizer.step, lambda: fill(optimizer))
    return optimizer


OPTIMIZERS = {
    "clearing": Clearing,
    "clearing hook": with_a_clearing_hook,
    "filling hook": functools.partial(with_gradients_only_in_the_step, "hook"),
    "closure": functools.partial(with_gradients_only_in_the_step, "closure"),
    "loop": lambda parameters: torch.optim.Adam(parameters, foreach=False),
    "foreach": lambda parameters: torch.optim.Adam(parameters, foreach=True),
    "fused Adam": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "fused SGD": lambda parameters: torch.optim.SGD(parameters, fused=True),
    "through data": ThroughData,
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def ready_to_step(make):
    layer, x = nn.Linear(8, 8), leaf(2, 8)
    score(layer(x)).backward()
    return layer, x, make(layer.parameters())


@each_optimizer
def test_a_step_of_stored_weights_raises(make):
    layer, x, optimizer = ready_to_step(make)
    with balanced():
        loss = score(layer(x))
    optimizer.step()
    with raises_changed():
        loss.backward()


@each_optimizer
@pytest.mark.parametrize("inside", [True, False])
def test_a_step_before_backward_keeps_the_casts_of_the_old_weights(make, inside):
    def run(strategy):
        layer, x, optimizer = ready_to_step(make)
        with strategy():
            with bf16():
                loss = score(layer(x))
            if inside:
                optimizer.step()
        if not inside:
            optimizer.step()
        return grads(loss, [x, layer.weight])

    assert_like_plain(run)


@each_optimizer
def test_a_step_of_other_weights_is_no_edit(make):
    def run(strategy):
        (layer, x, _), (_, _, other) = ready_to_step(make), ready_to_step(make)
        with strategy(), bf16():
            loss = score(layer(x))
        other.step()
        return grads(loss, [x, layer.weight])

    assert_like_plain(run)


@each_optimizer
def test_a_step_raises_across_a_bridge(make):
    layer, _, optimizer = ready_to_step(make)
    there = gb.AutodiffBridge("torch", "numpy").into_target(layer.weight)
    loss = np.sum(there * there)
    optimizer.step()
    with raises_changed():
        loss.backward()


def test_a_step_leaves_weights_without_a_gradient_alone():
    def run(strategy):
        layer, x = nn.Linear(8, 8), leaf(2, 8)
        optimizer = with_a_clearing_hook(layer.parameters())
        optimizer.register_step_pre_hook(lambda *_: None)
        with strategy(), bf16():
            loss = score(layer(x))
        optimizer.step()
        return grads(loss, [x, layer.weight])

    assert_like_plain(run)


def test_steps_fused_into_backward():
    def run(strategy):
        model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8))
        for parameter in model.parameters():
            optimizer = torch.optim.AdamW([parameter], fused=True)
            parameter.register_post_accumulate_grad_hook(lambda _, step=optimizer.step: step())
        with strategy(), bf16():
            loss = score(model(torch.randn(4, 8)))
        loss.backward()
        return model.state_dict()

    assert_like_plain(run)

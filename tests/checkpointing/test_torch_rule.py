"""What is replayed, how often, and what is left behind."""

import gc
import threading
import weakref

import pytest
import torch
from replay_checks import (
    Spy,
    assert_like_plain,
    assert_same_bits,
    balanced,
    bf16,
    grads,
    held,
    leaf,
    plain,
    score,
    transformer,
)

import gradbridge as gb

N = 32
ONE, LOSS = 4 * N * N, 4  # the bytes of a matrix and of a loss


def backward_calls(loss, **options):
    with Spy() as spy:
        loss.backward(**options)
    return spy.calls


@pytest.mark.parametrize(
    ("forward", "matrices"),
    [
        pytest.param(lambda w: w.exp().tanh().sigmoid(), 0, id="a weight is free"),
        pytest.param(lambda w: (w @ w).sin().exp().tanh(), 1, id="a stored parent is free"),
        pytest.param(lambda w: (w @ w + w.T @ w).tanh(), 1, id="one result beats two parents"),
        pytest.param(lambda w: (w @ w).half().sin().float(), 0.5, id="a narrowing is stored"),
        pytest.param(lambda w: (w.half() @ w.half()).float().sin(), 0.5, id="a widening is not"),
        pytest.param(lambda w: (w @ w).repeat(4, 1)[:N].exp(), 1, id="a slice pins no large base"),
    ],
)
def test_the_cheaper_of_result_and_parents_is_held(forward, matrices):
    w = leaf(N, N)
    assert held(balanced, lambda: forward(w).sum()) == matrices * ONE + LOSS


@pytest.mark.parametrize("retain_graph", [False, True])
def test_chained_diamonds_replay_each_value_once(retain_graph):
    y = x = leaf(N)
    with balanced():
        for _ in range(20):
            y = y.tanh() * y.sigmoid()
    calls = backward_calls(y.sum(), retain_graph=retain_graph)
    assert calls["tanh"] == calls["sigmoid"] == 20
    assert x.grad is not None


def test_a_trace_hears_what_is_stored_and_replayed():
    w = leaf(N, N)
    with gb.trace() as report:
        with balanced():
            loss = (w @ w).sin().exp().sum()
        loss.backward()
    assert (report.bytes_stored, report.bytes_replayed) == (ONE, 2 * ONE)


def test_a_long_chain_needs_no_deep_stack():
    def run(strategy):
        y = x = leaf(4)
        with strategy():
            for _ in range(1500):
                y = y.tanh()
            for _ in range(200):  # none of these is saved
                y = y + 1e-3
            loss = y.sin().sum()
        return grads(loss, [x])

    assert_like_plain(run)


def test_a_retained_graph_stays_small():
    model, x = transformer()
    with Spy() as spy:
        with balanced(), bf16():
            loss = score(model(x))
        before = spy.alive()
        for _ in range(2):
            grads(loss, model.parameters(), retain_graph=True)
            assert spy.alive() == before


def test_a_second_backward_needs_retain_graph():
    with balanced():
        loss = leaf(4).exp().sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_saved_tensors_can_be_looked_at():
    x = leaf(4)
    with balanced():
        y = x.exp()
    assert_same_bits(y.grad_fn._saved_result, x.exp())
    assert_same_bits(grads(y.sum(), [x]), (x.exp(),))


def test_none_stores_and_balanced_resumes():
    w = leaf(N, N)

    def forward():
        with gb.checkpointing("none"):
            stored = w.exp()
            with balanced():
                inner = w.sigmoid()
        with balanced():
            return (stored + inner + w.tanh()).sum()

    assert held(balanced, forward) == ONE + LOSS
    with balanced():
        loss = forward()
    torch.testing.assert_close(
        grads(loss, [w]), grads((w.exp() + w.sigmoid() + w.tanh()).sum(), [w])
    )


def test_another_thread_is_not_affected():
    w, seen = leaf(N, N), []
    thread = threading.Thread(target=lambda: seen.append(held(plain, lambda: w.exp().sum())))
    with balanced():
        thread.start()
        thread.join()
    assert seen == [ONE + LOSS]


def test_threads_share_weights():
    model, x = transformer()
    results = []

    def work(strategy):
        with strategy(), bf16():
            loss = score(model(x))
        results.append(grads(loss, model.parameters()))

    work(plain)
    threads = [threading.Thread(target=work, args=(balanced,)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same_bits(results[1:], results[:1] * 3)


@pytest.fixture
def no_collector():
    """Memory must go by reference count alone."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
class TestNothingIsLeft:
    def test_after_an_exception_in_forward(self):
        model, x = transformer()
        with Spy() as spy:
            try:
                with balanced(), bf16():
                    model(x) @ torch.ones(3, 3)
            except RuntimeError:
                failed = True
        assert failed and spy.alive() == 0
        w = leaf(N, N)
        assert held(plain, lambda: w.exp().sum()) == ONE + LOSS
        assert_same_bits(torch.func.grad(torch.sum)(x), torch.ones_like(x))  # it refuses hooks
        assert torch._C._len_torch_dispatch_stack() == 0

    @pytest.mark.parametrize("retain_graph", [False, True])
    def test_after_an_exception_in_backward(self, retain_graph):
        def fail(grad):
            raise KeyError

        w = leaf(N, N)
        with Spy() as spy:
            with balanced():
                middle = w.exp().tanh()
                loss = middle.sigmoid().sum()
            middle.register_hook(fail)
            try:
                loss.backward(retain_graph=retain_graph)
            except KeyError:
                del loss, middle
            w.sum().backward()  # torch keeps parts of a failed backward until the next one
            w.grad = None
        assert spy.alive() == 0

    def test_of_a_graph_that_is_dropped(self):
        model, x = transformer()
        with Spy() as spy, balanced():
            with bf16():
                model(x)
            assert spy.alive() == 0

    def test_of_losses_that_are_kept(self):
        model, x = transformer()
        with Spy() as spy, balanced():
            losses = [score(model(x)) for _ in range(3)]
            for loss in losses:
                grads(loss, model.parameters())
            assert spy.alive() <= 4 * LOSS * len(losses)

    def test_of_a_loop_without_gradients(self):
        with Spy() as spy, balanced():
            x = torch.ones(N, N)
            for _ in range(200):
                x = x * 0.5 + torch.rand(N, N)
        assert spy.peak <= 6 * ONE

    def test_of_a_model_that_is_dropped(self):
        model, x = transformer()
        storage = weakref.ref(model[0].qkv.weight.untyped_storage())
        with balanced():
            with bf16():
                score(model(x)).backward()
            del model
            assert storage() is None

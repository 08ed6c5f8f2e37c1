"""The tape inside torch's graph, against the same model in torch alone."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from libraries import STRATEGIES, close, leaf, read
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import gradbridge as gb

VALUES = np.random.default_rng(0).normal(size=(3, 3, 3)) / 2


class Model:
    """Leaves on both sides of a bridge or, without a library, their all-torch twins."""

    def __init__(self, library=None):
        self.x, self.v = leaf("torch", VALUES[0]), leaf("torch", VALUES[1])
        self.w = leaf(library or "torch", VALUES[2])
        bridge = gb.AutodiffBridge("torch", library or "torch")
        self.there, self.back = bridge.into_target, bridge.from_target
        self.tanh = gb.xp.tanh if library else torch.tanh
        if library is None:
            self.there = self.back = lambda x: x

    def skips(self):
        h = self.there(self.x.sin())
        first = self.tanh(h @ self.w)
        middle = self.back(first) @ self.v + self.x
        return (self.back(self.tanh(self.there(middle) * first + h) @ self.w) * middle).sum()

    def repeated(self):
        h = self.x
        for _ in range(5):
            h = self.back(self.tanh(self.there(h) @ self.w)) @ self.v + h
        return h.square().sum()

    def ends_on_the_tape(self):
        return (self.there(self.skips().cos() * self.v) * self.w).sum()

    def same_value_leaves_twice(self):
        h = self.tanh(self.there(self.x) * self.w)
        return (self.back(h) * self.back(h) * self.v).sum() + self.back(self.w).sum()

    def agrees_with(self, twin):
        for name in "xvw":
            mine, theirs = getattr(self, name).grad, getattr(twin, name).grad
            assert (mine is None) == (theirs is None)
            if mine is not None:
                close(mine, theirs, 2e-4)


@pytest.fixture(params=["numpy", "jax"])
def models(request):
    return Model(request.param), Model()


@pytest.fixture(params=STRATEGIES, autouse=True)
def strategy(request):
    with gb.checkpointing(request.param):
        yield


SHAPES = ["skips", "repeated", "ends_on_the_tape", "same_value_leaves_twice"]


@pytest.mark.parametrize("shape", SHAPES)
def test_backward_accumulates_and_retains(models, shape):
    for model in models:
        loss = getattr(model, shape)()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="retain_graph"):
            loss.backward()
        model.x.grad = None
        getattr(model, shape)().backward()
    close(models[0].x.grad, models[1].x.grad, 2e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_leaf_gets_its_gradient(models, shape):
    for model in models:
        loss = getattr(model, shape)()
        loss.backward(retain_graph=True)
        loss.backward()
    models[0].agrees_with(models[1])


def test_only_a_full_backward_writes_a_tensors_grad(models):
    found = [torch.autograd.grad(model.skips(), [model.x, model.v]) for model in models]
    for mine, theirs in zip(*found, strict=True):
        close(mine, theirs)
    for model in models:
        model.repeated().backward(inputs=[model.v])
    assert models[0].w.grad is None
    models[0].agrees_with(models[1])


@pytest.mark.parametrize("shape", ["skips", "repeated"])
def test_second_derivatives(models, shape):
    for model in models:
        (grad,) = torch.autograd.grad(getattr(model, shape)(), model.x, create_graph=True)
        grad.square().sum().backward()
    models[0].agrees_with(models[1])


def test_torchs_own_checkers_pass():
    bridge = gb.AutodiffBridge("torch", "numpy")
    for dtype in ("float64", "complex128"):
        x = leaf("torch", VALUES[0, 0], dtype)

        def function(x):
            return bridge.from_target(np.tanh(h := bridge.into_target(x)) * h)

        assert torch.autograd.gradcheck(function, [x])
        assert torch.autograd.gradgradcheck(function, [x])


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_torchs_checkpoint(models, reentrant):
    for m in models:
        y = checkpoint(
            lambda x, m=m: m.back(m.tanh(m.there(x.sin()) @ m.w)).cos(),
            m.x,
            use_reentrant=reentrant,
        )
        (y @ m.v).sum().backward()
    models[0].agrees_with(models[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_mode_that_torchs_checkpoint_would_lose_is_refused(reentrant):
    mode = gb.no_grad()

    model, twin = Model("numpy"), Model("numpy")

    def stage(m, x):
        return (m.back(m.there(x) @ m.w).float() * x).sin().sum()

    with mode:
        with pytest.raises(gb.BridgeError, match="inside the function"):
            checkpoint(stage, model, model.x, use_reentrant=reentrant)
        with torch.no_grad():
            value = checkpoint(stage, model, model.x, use_reentrant=reentrant)
    checkpoint(mode(stage), model, model.x, use_reentrant=reentrant).backward()
    (expected := mode(stage)(twin, twin.x)).backward()
    close(value, expected, 0)
    model.agrees_with(twin)
    loss = checkpoint(stage, model, model.x, use_reentrant=reentrant)
    with mode, pytest.raises(gb.BridgeError, match="inside the function"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_is_restored_for_the_second_run_of_torchs_checkpoint(reentrant):
    model, twin, half = Model("numpy"), Model("numpy"), gb.amp.autocast()

    def stage(m, x):
        return (m.back(m.there(x) @ m.w).float() * x).sin().sum()

    half(checkpoint)(stage, model, model.x, use_reentrant=reentrant).backward()
    half(stage)(twin, twin.x).backward()
    model.agrees_with(twin)
    with half:  # backward may be in the block too, but only if forward was
        checkpoint(stage, model, model.x, use_reentrant=reentrant).backward()
    loss = checkpoint(stage, model, model.x, use_reentrant=reentrant)
    with half, pytest.raises(gb.BridgeError, match="after the block"):
        loss.backward()


def test_grad_through_torchs_checkpoint():
    m = Model("numpy")

    def loss(w, reentrant):
        return checkpoint(
            lambda x: m.back(m.there(x) * w).sin(), m.x, use_reentrant=reentrant
        ).sum()

    with gb.no_grad():
        close(gb.grad(loss)(m.w.data, False), VALUES[0] * np.cos(VALUES[0] * VALUES[2]))
    with pytest.raises(gb.BridgeError, match="use_reentrant=False"):
        gb.grad(loss)(m.w.data, True)


@pytest.mark.filterwarnings("ignore")
def test_no_tracer_takes_the_other_side_for_a_constant():
    m, x = Model("numpy"), torch.ones(2)
    for function in (lambda t: m.back(np.sin(m.there(t))), lambda t: t + gb.convert(t, "numpy")):
        with pytest.raises(gb.BridgeError, match="being traced"):
            make_fx(function)(x)
        if hasattr(torch.jit, "trace"):  # torch 2.16 has none
            with pytest.raises(gb.BridgeError, match="being traced"):
                torch.jit.trace(function, x)


@pytest.mark.filterwarnings("ignore")
def test_inside_torch_compile():
    model, twin = Model("numpy"), Model()
    graphs = []
    compiled = torch.compile(model.skips, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        compiled().backward()
        twin.skips().backward()
    assert graphs and not any("tanh" in graph.code for graph in graphs)  # that is the tape's
    model.agrees_with(twin)


def test_grad_through_a_stretch_of_torch():
    bridge = gb.AutodiffBridge("numpy", "torch")

    def loss(x, scale):
        return np.sum(bridge.from_target(bridge.into_target(x * x).sin() * scale))

    x = np.array([0.5, 1.5])
    first = gb.grad(loss)(x, 2.0)
    assert type(first) is np.ndarray
    close(first, 4 * x * np.cos(x * x))
    for outer in (torch.no_grad, torch.inference_mode, gb.no_grad):
        with outer():
            close(gb.grad(loss)(x, 2.0), first, 0)
    second = gb.grad(lambda x: np.sum(gb.grad(loss)(x, 2.0)))(x)
    close(second, 4 * np.cos(x * x) - 8 * x * x * np.sin(x * x))
    close(gb.grad(lambda x: bridge.into_target(x).square().sum())(x), 2 * x)

    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    tracked = gb.grad(loss)(x, scale)
    assert scale.grad is None
    np.sum(tracked).backward()
    close(scale.grad, float(np.sum(2 * x * np.cos(x * x))))


def test_each_tape_node_runs_once():
    calls = []
    counted = gb.primitive(np.copy, lambda grad, *_: calls.append(1) or grad, reads=())
    model = Model("numpy")
    h = counted(model.there(model.x))
    sum(model.back(h * k).sum() for k in range(4)).backward()
    assert len(calls) == 1
    close(model.x.grad, np.full((3, 3), 6), 0)


INCOMING = {
    "stride 0": lambda y: y.sum(),
    "sliced": lambda y: torch.cat([y, y * 2], 1).square().sum(),
    "conjugated": lambda y: ((y * (1 + 2j)).conj() * 3j).real.sum(),
    "negated": lambda y: torch.complex(y, y).conj().imag.square().sum(),
    "sparse": lambda y: torch.nn.functional.embedding(torch.tensor([0, 0]), y, sparse=True).sum(),
    "null": lambda y: y.sgn().sum(),
}


@pytest.mark.parametrize("kind", INCOMING)
def test_odd_incoming_gradients(models, kind):
    for model in models:
        y = model.back(model.there(model.x) * model.w)
        INCOMING[kind](y).backward()
    for name in "xw":
        close(getattr(models[0], name).grad, getattr(models[1], name).grad.to_dense())


def test_no_buffer_is_returned_as_two_gradients(models):
    model, seed = models[0], torch.ones(3, 3)
    y = model.back(model.there(model.x) + model.there(model.v) + model.w)
    y.backward(seed)
    model.x.grad.mul_(5)
    seed.mul_(7)
    close(model.v.grad, np.ones((3, 3)), 0)
    close(model.w.grad, np.ones((3, 3)), 0)


def test_a_failed_backward_leaves_nothing_pending(models):
    def fail(grad):
        raise KeyError("from a hook")

    for model in models:
        h = model.there(model.x) * 2.0
        good, bad = model.back(h), model.back(h * 3.0)
        hook = good.register_hook(fail)
        with pytest.raises(KeyError):
            (good.sum() + bad.sum()).backward(retain_graph=True)
        hook.remove()
        good.sum().backward()
    models[0].agrees_with(models[1])


def test_threads_share_leaves_across_a_bridge():
    model, twin = Model("numpy"), Model()
    threads = [threading.Thread(target=lambda: model.skips().backward()) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (6 * twin.skips()).backward()
    model.agrees_with(twin)


def test_a_long_stretch_of_tape_runs_and_is_freed():
    model = Model("numpy")
    h = model.there(model.x)
    for _ in range(10_000):
        h = h + 1.0
    model.back(h).sum().backward()
    del h
    close(model.x.grad, np.ones((3, 3)), 0)


@given(
    st.lists(
        st.tuples(st.sampled_from("*+t@x"), st.integers(0, 99), st.integers(0, 99)), max_size=14
    ),
    st.booleans(),
)
def test_random_graphs_that_cross_anywhere(program, ends_on_tape):
    models = Model("numpy"), Model()
    for model in models:
        sides = [[model.x, model.v], [model.w]]
        for op, i, j in program:
            on_tape = i % 2
            side = sides[on_tape]
            a, b = side[i // 2 % len(side)], side[j % len(side)]
            if op == "x":
                sides[1 - on_tape].append(model.back(a) if on_tape else model.there(a))
            else:
                value = {"*": a * b, "+": a + b, "t": a, "@": a @ b}[op]
                side.append(model.tanh(value) if on_tape else value.tanh())
        last, other = sides[0][-1], sides[1][-1]
        loss = (model.there(last) * other if ends_on_tape else last * model.back(other)).sum()
        loss.backward()
    assert np.isfinite(read(models[0].w.grad if models[0].w.grad is not None else loss)).all()
    models[0].agrees_with(models[1])

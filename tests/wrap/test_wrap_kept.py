"""A staged call runs its forward once. What it keeps for backward is safe, bounded and freed."""

import concurrent.futures
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import libraries
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from wrap_routes import SLOPE, Tally, X, smooth, wrapped

import gradbridge as gb
from gradbridge.adapters._calls import saved_graphs

close = functools.partial(libraries.close, tolerance=1e-3)  # products of matrices, in float32
each_guest = pytest.mark.parametrize("guest", ["torch", "numpy"])
x32 = X.astype("float32")


def counted(guest, fn):
    runs = Tally()
    return wrapped(guest, lambda *args: runs.add() or fn(*args)), runs


def cell(xp, w, h):
    return xp.tanh(h @ w) * h


def unrolled(f, w, h):
    return f(w, f(w, h) * 2).sum()


def scanned(f, w, h, length=5):
    return jax.lax.scan(lambda h, _: (f(w, h) + 0.5, None), h, length=length)[0].sum()


def batched(f, w, h):
    return jax.vmap(f, (None, 0))(w, h[:1]).sum()


def weights(size):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(0, size**-0.5, (size, size)), "float32") for _ in "wh"]


ORDERS = {
    "jit of grad": lambda loss: jax.jit(jax.grad(loss, (0, 1))),
    "grad of jit": lambda loss: jax.grad(jax.jit(loss), (0, 1)),
}


@each_guest
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("loss", "calls"), [(unrolled, 2), (scanned, 5), (batched, 1)])
def test_one_forward_from_the_first_run_on(guest, order, loss, calls):
    """The arrays are large enough to be borrowed, and the loop's are overwritten by XLA."""
    (f, runs), (w, h) = counted(guest, cell), weights(80)
    program = jax.jit(ORDERS[order](functools.partial(loss, f))).lower(w, h).compile()
    native = ORDERS[order](functools.partial(loss, functools.partial(cell, jnp)))
    for scale in (1, 0.5, -1):
        runs.clear()
        jax.tree.map(close, program(w * scale, h + scale), native(w * scale, h + scale))
        assert len(runs) == calls


@each_guest
def test_one_forward_for_per_example_gradients(guest):
    f, runs = counted(guest, smooth)
    slopes = jax.jit(jax.vmap(jax.grad(f))).lower(x32).compile()
    runs.clear()
    close(slopes(x32), SLOPE)
    assert len(runs) == {"torch": 1, "numpy": 3}[guest]


@each_guest
def test_checkpoint_keeps_no_graph_and_runs_once_more(guest):
    f, runs = counted(guest, smooth)
    slope = jax.jit(jax.grad(jax.checkpoint(lambda x: f(x).sum()))).lower(x32).compile()
    runs.clear()
    close(slope(x32), SLOPE)
    assert len(runs) == 2


@each_guest
@pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_pullbacks_in_any_order_and_more_than_once(guest, mode):
    f, (w, h) = mode(wrapped(guest, cell)), weights(80)
    for _ in range(2):  # the second round borrows
        pullbacks = [jax.vjp(f, w * k, h)[1] for k in (1, 2, 3)]
        for k in (2, 1, 2, 3):
            expected = jax.vjp(functools.partial(cell, jnp), w * k, h)[1](h)
            jax.tree.map(close, pullbacks[k - 1](h), expected)


def test_residuals_that_have_moved_since_they_were_borrowed_are_not_read():
    (f, runs), (w, h) = counted("torch", cell), weights(80)
    forward = jax.jit(lambda w, h: jax.vjp(f, w * 2, h * 2)[1])
    backward = jax.jit(lambda pullback, cotangent: pullback(cotangent))
    expected = jax.vjp(functools.partial(cell, jnp), w * 2, h * 2)[1](h)
    backward(forward(w, h), h)[0].block_until_ready()
    for calls in (2, 1):  # it runs again, and copies from then on
        runs.clear()
        first = jax.block_until_ready(forward(w, h))
        moved = jax.tree.map(lambda x: x + 0, first)
        jax.block_until_ready(
            jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(first)
        )
        jax.tree.map(close, backward(moved, h), expected)
        assert len(runs) == calls


def test_a_batch_of_pullbacks_may_be_shuffled():
    forward = jax.jit(jax.vmap(lambda x: jax.vjp(wrapped("torch", smooth), x)[1]))
    shuffled = jax.tree.map(lambda each: each[::-1], forward(x32))
    close(jax.vmap(lambda pullback: pullback(jnp.float32(1))[0])(shuffled), SLOPE[::-1])


def test_threads_share_a_program():
    slope = jax.jit(jax.grad(lambda w, h: unrolled(wrapped("torch", cell), w, h)))
    native, (w, h) = (
        jax.grad(functools.partial(unrolled, functools.partial(cell, jnp))),
        weights(80),
    )
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: slope(w * k / 8, h).block_until_ready(), range(24)))
    for k, each in enumerate(found):
        close(each, native(w * k / 8, h))


@pytest.fixture
def graphs():
    """A torch function, and the set of its graphs that are alive."""
    alive = weakref.WeakSet()

    def fn(x):
        if (inner := x.exp()).requires_grad and type(x) is torch.Tensor:
            alive.add(inner.untyped_storage())
        return inner.sum()

    gc.collect()
    gc.disable()
    yield gb.wrap(fn, "torch"), alive
    gc.enable()


def skipping(f):
    def program(x):
        y, pullback = jax.vjp(f, x)
        return jax.lax.cond(y < 0, lambda: pullback(y)[0], lambda: x)

    return jax.jit(program)


@pytest.mark.parametrize(
    ("program", "left"),
    [
        pytest.param(lambda f: jax.jit(jax.grad(f)), 0, id="a step"),
        pytest.param(jax.grad, 0, id="an eager step"),
        pytest.param(lambda f: lambda x: jax.vjp(f, x)[0], 0, id="an eager pullback is dropped"),
        pytest.param(lambda f: jax.jit(lambda x: jax.vjp(f, x)[0]), 0, id="backward is pruned"),
        pytest.param(lambda f: jax.jit(lambda x: jax.jvp(f, (x,), (x,))), 0, id="forward mode"),
        pytest.param(lambda f: jax.jit(jax.jacrev(f)), 0, id="a Jacobian"),
        pytest.param(lambda f: jax.jit(lambda x: jax.vjp(f, x)), 1, id="a pullback is dropped"),
        pytest.param(skipping, 1, id="backward is skipped"),
    ],
)
def test_graphs_do_not_pile_up(graphs, program, left, monkeypatch):
    monkeypatch.setattr(saved_graphs, "_FIRST_BYTES", 0)  # as for a large model
    (f, alive), x = graphs, jnp.asarray(x32)
    run = program(f)
    for _ in range(6):
        jax.block_until_ready(run(x))
        assert len(alive) <= left


def test_the_room_counts_the_constants_that_the_tape_has_copied(monkeypatch):
    monkeypatch.setattr(saved_graphs, "_FIRST_BYTES", 2**20)
    weight = np.ones((3, 100_000), "float32")
    run = skipping(gb.wrap(lambda x: np.sum(x @ weight) ** 2, "numpy"))
    run(x32).block_until_ready()
    with libraries.numpy_memory() as memory:
        for _ in range(6):
            run(x32).block_until_ready()
        assert memory()[0] < 2 * weight.nbytes


def test_graphs_end_with_their_program(graphs):
    f, alive = graphs
    run = skipping(f)
    run(x32).block_until_ready()
    assert len(alive) == 1
    del run
    jax.clear_caches()
    gc.collect()
    assert not alive


def test_a_long_loop_gets_the_room_that_its_backward_asks_for(monkeypatch):
    monkeypatch.setattr(saved_graphs, "_FIRST_COUNT", 2)
    (f, runs), (w, h) = counted("torch", cell), weights(3)
    program = jax.jit(jax.grad(functools.partial(scanned, f))).lower(w, h).compile()
    expected = jax.grad(functools.partial(scanned, functools.partial(cell, jnp)))(w, h)
    for calls in (5 + 3, 5, 5):
        runs.clear()
        close(program(w, h), expected)
        assert len(runs) == calls


@given(st.lists(st.integers(-1, 30), max_size=60))
def test_a_key_finds_its_own_record_or_none(events):
    store, keys, found = saved_graphs.SavedGraphs(needs_outputs=True), [], set()
    store.size(2**24)
    for event in events:
        if event < 0 or not keys:
            store.make_room(0)
            keys.append(store.new_key((), 0))
            store.add(keys[-1], saved_graphs.SavedGraph(len(keys) - 1, "cpu", {}, ()))
        elif (record := store.take(keys[index := event % len(keys)], {})[0]) is not None:
            assert record.forward == index and index not in found
            found.add(index)


@pytest.mark.parametrize("guest", ["jax", "jax.jit", "numpy"])
def test_one_forward_under_torch_compile(guest):
    runs = []

    def fn(xp, x):
        if guest == "jax.jit":
            jax.debug.callback(lambda: runs.append(1))
        else:
            runs.append(1)
        return smooth(xp, x)

    torch.compiler.reset()
    f, x = wrapped(guest, fn), torch.tensor(x32, requires_grad=True)
    loss = torch.compile(lambda x: f(x).sum(), fullgraph=True, backend="aot_eager")
    loss(x)
    jax.effects_barrier()
    runs.clear()
    value = loss(x)
    for again in (True, False):
        close(torch.autograd.grad(value, x, retain_graph=again)[0], SLOPE)
    jax.effects_barrier()
    assert len(runs) == 1


def test_a_compiled_forward_keeps_its_graph_no_longer_than_torch_does():
    def held():
        return sum(each.shape == (7, 7) for each in jax.live_arrays())

    torch.compiler.reset()
    f, x = gb.wrap(lambda x: jnp.exp(x).sum(), "jax"), torch.ones(7, 7, requires_grad=True)
    loss = torch.compile(f, fullgraph=True, backend="aot_eager")
    values = [loss(x) for _ in range(3)]
    assert held() == 3
    values[0].backward()
    assert held() == 2
    del values
    assert held() == 0


def test_an_inline_wrap_compiles_once_and_lets_its_function_go():
    traces = []
    jitted = jax.jit(lambda x: jnp.sin(x))
    listener = lambda name, *_, **__: "backend_compile" in name and traces.append(name)  # noqa: E731
    x = torch.tensor(x32, requires_grad=True)
    gb.wrap(jitted, "jax")(x).sum().backward()
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        gb.wrap(jitted, "jax")(x).sum().backward()
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    close(x.grad, 2 * np.cos(X))
    alive = weakref.ref(jitted)
    del jitted
    gc.collect()
    assert not traces and alive() is None

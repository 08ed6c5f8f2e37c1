"""A guest's own state: every call has the effect of a plain call at its place, or raises."""

import collections
import functools
import itertools
import sys
import types

import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from libraries import ALL_CASES, close
from wrap_routes import Tally, array, grad, raises

import gradbridge as gb
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._torch import tangents

each_guest = pytest.mark.parametrize("guest", ["torch", "numpy"])
LEVEL = 1.0


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


def compiled(fn, **options):
    torch.compiler.reset()
    return torch.compile(fn, backend="aot_eager", **options)


class Warming:
    """Multiplies by the number of its calls."""

    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return x * self.calls


@each_guest
def test_effects_under_jit_come_once_and_in_order(guest):
    f = gb.wrap(warming := Warming(), guest)

    def loss(x):
        looped = jax.lax.scan(lambda total, _: (total + f(x), None), 0.0, length=2)[0]
        return 100 * f(x) + looped + 10_000 * jax.checkpoint(lambda x: f(x))(x)

    step = jax.jit(jax.grad(loss))
    assert [step(1.0), step(1.0)] == [40_303, 80_711] and warming.calls == 8


def test_a_call_that_returns_nothing_still_has_its_effect():
    seen = []
    note = gb.wrap(lambda x: seen.append(x.item()), "torch")
    step = jax.jit(lambda x: (note(x), note(jnp.float32(7)), x)[-1])
    step(1.0), step(2.0), jax.effects_barrier()
    assert seen == [1, 7, 2, 7]


def test_each_step_of_a_differentiated_scan_draws_anew():
    noisy = gb.wrap(lambda mean: mean + torch.randn_like(mean), "torch")

    def energy(mean):
        draws = jax.lax.scan(lambda *_: (None, noisy(mean)), None, length=3)[1]
        return (draws**2).sum(), draws

    slope, draws = jax.grad(energy, has_aux=True)(0.0)
    assert len(set(draws.tolist())) == 3
    close(slope, 2 * draws.sum())


@each_guest
def test_a_trial_leaves_arrays_attributes_and_generators_alone(guest):
    state = types.SimpleNamespace(total=np.zeros(20_000), rng=np.random.default_rng(0))

    def fn(x):
        state.total += x.item()
        state.first = getattr(state, "first", x.item())
        return x * state.first + state.rng.random()

    close(jax.jit(gb.wrap(fn, guest))(3.0), 9 + np.random.default_rng(0).random())
    assert (state.total == 3).all() and state.first == 3


class Layer:
    gain = 1.0

    def scaled(self, x):
        return x * x * self.gain * LEVEL


class Derived(Layer):
    __slots__ = ("offsets",)

    def __call__(self, x):
        return super().scaled(x) * self.offsets[0][0]


@pytest.mark.parametrize("guest", ["jax", "mlx"])
@pytest.mark.parametrize("place", ["class", "global", "slot", "item", "attribute"])
def test_a_second_derivative_sees_the_state_of_the_call(guest, place, monkeypatch):
    """At zero, neither the value nor the slope could show a change."""
    layer, x = Derived(), leaf(0.0)
    layer.offsets = ([2.0],)
    (slope,) = torch.autograd.grad(gb.wrap(layer, guest)(x).sum(), x, create_graph=True)
    {
        "class": lambda: monkeypatch.setattr(Layer, "gain", 5.0),
        "global": lambda: monkeypatch.setitem(globals(), "LEVEL", 5.0),
        "slot": lambda: setattr(layer, "offsets", ([10.0],)),
        "item": lambda: layer.offsets[0].insert(0, 10.0),
        "attribute": lambda: setattr(layer, "gain", 5.0),
    }[place]()
    assert torch.autograd.grad(slope.sum(), x)[0] == 4
    assert layer(1.0) == 10


def test_a_second_derivative_does_not_add_to_a_log_that_was_cleared():
    log, x = [], leaf(3.0)
    y = gb.wrap(lambda x: log.append(1) or x**3, "jax")(x)
    log.clear()
    close(torch.autograd.grad(torch.autograd.grad(y, x, create_graph=True), x)[0], [18])
    assert not log


def test_a_write_past_the_version_counter_between_two_traced_calls():
    weight = torch.nn.Parameter(torch.full((1,), 2.0), requires_grad=False)
    f = gb.wrap(lambda x: x * weight, "torch")
    loss = lambda x: (f(x), weight.data.add_(1), f(x))[::2]  # noqa: E731
    assert [each.item() for each in jax.jit(loss)(jnp.ones(1))] == [2, 3]


def test_what_changes_after_tracing_is_read_at_each_run():
    config = types.SimpleNamespace(early=2.0, late=1.0)
    f = gb.wrap(lambda x: setattr(config, "ran", True) or x * config.early * config.late, "torch")
    step = jax.jit(lambda x: (f(x), setattr(config, "early", 0.0))[0])
    assert step(1.0) == 2 and config.ran
    config.late = 5.0
    assert step(1.0) == 10


def remember(x):
    global REMEMBERED
    REMEMBERED = x * 2


def test_functions_that_share_a_global_still_do_beside_a_pinned_one(monkeypatch):
    monkeypatch.setitem(globals(), "REMEMBERED", None)
    step = jax.jit(gb.wrap(lambda x: remember(x) or REMEMBERED * LEVEL, "torch"))
    assert step(1.0) == 2
    monkeypatch.setitem(globals(), "LEVEL", 5.0)
    assert step(3.0) == 6 and REMEMBERED == 6


def test_a_write_beside_a_pinned_array_is_kept():
    state = {"time": np.zeros(()), "total": np.zeros(())}

    def fn(x):
        state["total"] += 1
        return x * float(10 * state["total"] + state["time"])

    @jax.jit
    def step(x):
        y = gb.wrap(fn, "torch")(x)
        state["time"] += 1
        return y

    assert [step(1.0), step(1.0)] == [10, 20] and state["total"] == 2


def test_a_generator_that_the_traced_caller_also_draws_from_raises():
    rng = np.random.default_rng(0)
    noisy = gb.wrap(lambda x: x + rng.random(), "torch")
    with pytest.raises(Exception, match="order of those changes is lost"):
        jax.jit(lambda x: noisy(x) + rng.random())(1.0).block_until_ready()


@pytest.mark.parametrize("empty", [dict, list, set, collections.deque, types.SimpleNamespace])
def test_declared_shapes_do_not_hide_state_that_is_still_empty(empty):
    state = empty()
    assert Snapshot([lambda: state]).could_change()
    assert not Snapshot([functools.partial(lambda x, y: x * y, 2)]).could_change()


def test_declared_shapes_do_not_freeze_the_draws_for_a_constant():
    drop = gb.wrap(lambda x: torch.dropout(x, 0.5, True), "torch", out_shapes=(64,))
    ones = jnp.ones(64)
    with pytest.raises(Exception, match="random"):
        jax.jit(lambda: drop(ones))().block_until_ready()


def test_state_that_both_the_function_and_its_traced_caller_change_raises():
    f = gb.wrap(warming := Warming(), "numpy")
    with raises("order of those changes"):
        jax.jit(lambda x: (f(x), setattr(warming, "calls", 5))[0])(1.0).block_until_ready()


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("way", ["attribute", "global", "cell", "item", "tensor", "array"])
def test_compiled_code_that_changes_what_a_guest_reads(way, monkeypatch):
    monkeypatch.setitem(globals(), "LEVEL", 1.0)
    layer, items, cell, tensor, values = Layer(), [1.0], 1.0, torch.ones(()), np.ones(1, "f")
    f = gb.wrap(
        lambda x: x * layer.gain * LEVEL * cell * items[0] * tensor.item() * values, "numpy"
    )

    def step(x):
        global LEVEL
        nonlocal cell
        first = f(x)
        if way == "attribute":
            layer.gain = layer.gain * 2
        elif way == "global":
            LEVEL = LEVEL * 2
        elif way == "cell":
            cell = cell * 2
        elif way == "item":
            items[0] = items[0] * 2
        elif way == "tensor":
            tensor.mul_(2)
        else:
            values[:] = values * 2
        return first + f(x)

    step, x = compiled(step), leaf(1.0)
    assert [torch.autograd.grad(step(x).sum(), x)[0].item() for _ in range(2)] == [3, 6]


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_compiled_code_that_reads_what_a_guest_changes():
    f = gb.wrap(warming := Warming(), "numpy")
    step = compiled(lambda x: f(x) * warming.calls)
    assert [step(torch.ones(())).item() for _ in range(3)] == [1, 4, 9]


def test_a_change_out_of_the_guests_reach_or_after_the_call_keeps_one_graph():
    layer, other = Layer(), Layer()
    f = gb.wrap(lambda x: x * layer.gain, "numpy")

    def step(x):
        other.gain = 7.0
        y = f(x)
        layer.gain = 3.0
        return y

    step = compiled(step, fullgraph=True)
    assert [step(torch.ones(())).item() for _ in range(2)] == [1, 3]


def remembering(recurrent):
    memory = {}

    def fn(x):
        if recurrent:
            memory["y"] = memory.get("y", 0) + x * x
        return memory.setdefault("y", x * x)

    return fn


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(
    ("host", "guest"),
    [
        *(("jax", "torch"), ("jax.jit", "numpy"), ("torch", "jax"), ("torch", "mlx")),
        pytest.param("torch", "tensorflow", marks=pytest.mark.tensorflow),
    ],
)
def test_a_tracked_array_that_one_call_leaves_for_the_next_raises(host, guest, recurrent):
    f = gb.wrap(remembering(recurrent), guest)
    with raises("an earlier call left in its state"):
        grad(host, lambda x: (f(x) + f(x)).sum())(array(host, [3.0]))


def carrying():
    """Adds twice the argument of the call before."""
    state = types.SimpleNamespace(carried=0.0)

    def fn(x):
        result, state.carried = x + state.carried, x * 2
        return result

    return fn


@pytest.mark.parametrize("host", ["jax", "torch", "numpy"])
def test_it_also_raises_in_a_call_without_a_tracked_argument(host):
    f = gb.wrap(carrying(), "torch" if host == "jax" else "mlx")
    with raises("an earlier call left in its state"):
        grad(host, lambda x: (f(x) + f(array(host, [1.0]))).sum())(array(host, [3.0]))


def test_it_also_raises_after_a_derivative_that_is_not_the_last():
    f, x = gb.wrap(carrying(), "torch"), jnp.float32(3)
    with raises("an earlier call left in its state"):
        jax.jvp(lambda x: f(x) + f(x), [x], [x])
    f = gb.wrap(carrying(), "torch")
    with raises("an earlier call left in its state"):
        jax.grad(lambda x: jax.grad(f)(x) + f(x))(x)
    f, x = gb.wrap(carrying(), "mlx"), leaf(3.0)
    (first := f(x)).backward(retain_graph=True)
    with raises("an earlier call left in its state"):
        first + f(x)


@pytest.mark.parametrize("host", ["jax", "torch", "numpy", "mlx"])
def test_to_the_next_training_step_it_is_a_constant(host):
    f = gb.wrap(carrying(), "numpy" if host == "torch" else "torch")
    step = grad(host, lambda x: (f(x) ** 2).sum())
    close(step(array(host, [3.0])), [6])
    close(step(array(host, [1.0])), [14])


@pytest.mark.parametrize(("host", "guest"), [("jax", "torch"), ("torch", "mlx")])
def test_one_that_is_only_logged_does_no_harm(host, guest):
    log = []
    f = gb.wrap(lambda x: log.append(x * 2) or x * x, guest)
    close(grad(host, lambda x: (f(x) + f(x)).sum())(array(host, [3.0])), [12])
    assert len(log) == 2


def test_an_mlx_guest_runs_once_for_a_gradient():
    norm, runs, x = mlx.nn.BatchNorm(1, momentum=0.5), Tally(), leaf([3.0], [5.0], [10.0])
    f = gb.wrap(lambda x: runs.add() or norm(x) ** 3, "mlx")
    y, reference = f(x), torch.nn.functional.batch_norm(x, None, None, training=True) ** 3
    for count in (1, 2):  # a second backward runs it again, on a copy of its state
        found, expected = (torch.autograd.grad(z[0], x, retain_graph=True) for z in (y, reference))
        close(found[0], expected[0])
        assert len(runs) == count and norm.running_mean.tolist() == [3]


def test_an_mlx_backward_that_reads_its_cotangent_at_once():
    square = mx.custom_function(lambda x: x * x)
    square.vjp(lambda x, grad, _: mx.array(2 * np.array(x) * np.array(grad)))
    assert gb.grad(gb.wrap(square, "mlx"))(np.float32(3)) == 6


@pytest.mark.parametrize("library", ["mlx", "jax", "torch", "numpy"])
def test_a_guest_that_calls_a_wrapped_function_of_its_own_library(library):
    cube = gb.wrap(lambda x: x**3, library)
    quartic = gb.wrap(lambda x: cube(x) * x, library)
    assert gb.grad(quartic)(np.float32(2)) == 32 and gb.grad(gb.grad(quartic))(np.float32(2)) == 48
    with gb.no_grad():
        assert library == "jax" or jax.grad(quartic)(2.0) == 32


def test_an_output_that_no_input_reaches_is_not_in_the_hosts_graph():
    f = gb.wrap(lambda x: (x * 2, jax.lax.stop_gradient(x) * 3), "jax")
    for each in f, gb.wrap(jax.jit(f.__wrapped__), "jax"):
        for x in leaf(1.0), gb.tensor(np.ones(1, "f"), requires_grad=True):
            assert [y.requires_grad for y in each(x)] == [True, False]


def test_a_side_effect_of_a_scaled_stage_under_torch_func_raises():
    penalties = []
    f = gb.wrap(lambda x: penalties.append(x * x) or x, "torch", scale_gradients=True)
    with raises("by a list, an attribute or a hook"):
        torch.func.grad(lambda x: f(x) + penalties[-1])(torch.tensor(3.0))


def interrupted(fn, point):
    """Run `fn` with a Ctrl-C at one of its calls or returns. False if it has no more of them."""

    count, hook = itertools.count(), sys.unraisablehook

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(count) == point:
            raise KeyboardInterrupt

    sys.unraisablehook = lambda _: None
    try:
        sys.setprofile(profile)
        fn()
    except BaseException:
        pass
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return next(count) > point


def modes():
    stacks = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    levels = (
        torch._C._functorch.get_dynamic_layer_stack_depth(),
        torch.autograd.forward_ad._current_level,
    )
    switches = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), jax.config.jax_enable_x64
    return stacks, levels, switches, jax.config.jax_default_device


def keyed_module():
    apply, *state = gb.wrap_module(torch.nn.Dropout(), "numpy")
    return functools.partial(gb.grad(lambda x: apply(*state, x, key=1)[0].sum()), np.ones(2, "f"))


def torch_in_mlx():
    f, one = gb.wrap(lambda x: torch.dropout(x * x, 0.5, True), "torch"), mx.ones(1)
    return lambda: mx.jvp(mx.grad(lambda x: f(x).sum()), [one], [one])


def jax_in_torch():
    f, x = gb.wrap(jax.jit(jnp.sin), "jax"), torch.ones(1, dtype=torch.float64)
    return lambda: f(x)


@pytest.mark.parametrize(
    ("make", "stride"),
    [(keyed_module, 7), (torch_in_mlx, 7 if ALL_CASES else 23), (jax_in_torch, 7)],
)
def test_an_interrupt_leaves_no_mode_switched(make, stride):
    step, before = make(), modes()
    step()
    for point in itertools.count(0, stride):
        if not interrupted(step, point):
            break
        assert modes() == before
    assert point > 50 and not tangents._level._is_owned()

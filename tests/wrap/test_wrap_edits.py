"""What a wrapped function changes in its arguments' containers and objects reaches the caller."""

import collections
import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from libraries import close
from wrap_routes import TORCH_XP, array, grad, namespace, raises, values, wrapped

import gradbridge as gb

X = np.array([0.5, -1.0])


@dataclasses.dataclass
class State:
    position: object
    steps: int = 0

    def __post_init__(self):
        self.history = []


@jax.tree_util.register_pytree_node_class
class Stack:
    """It keeps its children in a list of its own, which its registration does not show."""

    def __init__(self, *items):
        self._items = list(items)

    def tree_flatten(self):
        return tuple(self._items), None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(*items)


def new_state(x):
    shared = {"w": x * 2}
    return {"body": State(x * 1), "tied": [shared, shared], "stack": Stack(x * 3), "old": x * 4}


def assign_a_field(xp, state, x):
    state["body"].position = state["body"].position * xp.sin(x)
    state["body"].steps += 1


def assign_through_a_tie(xp, state, x):
    state["tied"][0]["w"] = state["tied"][1]["w"] + x * x


def add_and_delete(xp, state, x):
    state[f"new {len(state)}"] = {"inside": [xp.cos(x) * state.pop("old", 1)]}


def push(xp, state, x):
    state["stack"]._items.insert(0, state["stack"]._items[-1] * x)


def append_to_a_shared_list(xp, state, x):
    state["body"].history.append(x * state["body"].position)


def swap(xp, state, x):
    state["stack"]._items[0], state["body"].position = (
        state["body"].position,
        state["stack"]._items[0],
    )


EDITS = [assign_a_field, assign_through_a_tie, add_and_delete, push, append_to_a_shared_list, swap]


def arrays_in(state):
    added = [state[key]["inside"][0] for key in state if key.startswith("new")]
    body = [state["body"].position, *state["body"].history]
    return [*body, state["tied"][1]["w"], *state["stack"]._items, *added, state.get("old", 0)]


def program(levels, wrap):
    """Each level edits the state, calls the next one, and edits the state again."""
    (guest, before, after), *rest = levels
    inner = program(rest, wrap) if rest else lambda state, x: x

    def step(xp, state, x):
        before(xp, state, x)
        y = inner(state, xp.tanh(x))
        after(xp, state, y)
        return y * state["tied"][0]["w"]

    return wrap(guest, step)


def outcome(host, f):
    """The loss's gradient, and the shape of the state that two calls leave."""
    seen = []

    def loss(x):
        state = new_state(x)
        held = [state["body"], state["body"].history, state["tied"][0], state["stack"]._items]
        y = f(state, f(state, x))
        now = [state["body"], state["body"].history, state["tied"][1], state["stack"]._items]
        assert list(map(id, held)) == list(map(id, now))
        seen[:] = list(state), state["body"].steps, len(arrays_in(state))
        return namespace(host).sum(y + sum(x * (i + 1) for i, x in enumerate(arrays_in(state))))

    return values(grad(host, loss)(array(host, X))), seen


def check_against_the_plain_call(host, levels):
    found = outcome(host, program(levels, wrapped))
    expected = outcome("torch", program(levels, lambda _, fn: functools.partial(fn, TORCH_XP)))
    close(found[0], expected[0], 1e-4)
    assert found[1] == expected[1]


@pytest.mark.parametrize("host", ["torch", "torch.func", "jax", "jax.jit", "numpy"])
@settings(max_examples=5, phases=[Phase.generate])
@given(
    st.lists(
        st.tuples(st.sampled_from(["torch", "numpy", "jax"]), *[st.sampled_from(EDITS)] * 2),
        min_size=1,
        max_size=3,
    )
)
def test_random_nestings_of_guests_with_state(host, levels):
    check_against_the_plain_call(host, levels)


@pytest.mark.parametrize("host", ["torch.func", "jax.jit"])
def test_a_numpy_guest_that_only_calls_another_and_a_list_that_changes_after_the_trace(host):
    check_against_the_plain_call(
        host, [("numpy", swap, swap), ("torch", append_to_a_shared_list, push)]
    )


def test_a_shared_attribute_is_changed_once_however_often_the_function_runs():
    def noted(xp, state):
        state.history.append(len(state.history) + 2)
        return xp.sum(state.position ** state.history[-1])

    state = State(x := torch.tensor([3.0], requires_grad=True))
    (slope,) = torch.autograd.grad(wrapped("jax", noted)(state), x, create_graph=True)
    assert torch.autograd.grad(slope, x)[0] == 2 and state.history == [2]


def test_mlx_as_host_and_guest():
    import mlx.core as mx

    def loss(x):
        wrapped("torch", assign_a_field)({"body": (state := State(mx.ones(2)))}, x)
        return state.position.sum()

    close(np.array(mx.grad(loss)(mx.array(X.tolist()))), np.cos(X))
    state, x = State(torch.ones(2)), torch.tensor(X, dtype=torch.float32, requires_grad=True)
    gb.wrap(functools.partial(assign_a_field, mx), "mlx")({"body": state}, x)
    state.position.sum().backward()
    close(x.grad, np.cos(X))


@pytest.mark.tensorflow
def test_tensorflow_as_host_and_guest():
    import tensorflow as tf

    def slopes(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            wrapped("torch", assign_a_field)({"body": (state := State(tf.ones(2)))}, x)
        return tape.gradient(state.position, x)

    for run in slopes, tf.function(slopes):
        close(run(tf.constant(X, tf.float32)).numpy(), np.cos(X))
    state, x = State(torch.ones(2)), torch.tensor(X, dtype=torch.float32, requires_grad=True)
    gb.wrap(functools.partial(assign_a_field, tf), "tensorflow")({"body": state}, x)
    close(torch.autograd.grad(state.position.sum(), x)[0], np.cos(X))


@pytest.mark.parametrize("guest", ["torch", "numpy", "jax"])
def test_what_is_moved_or_returned_is_the_callers_own(guest):
    def rotate(xp, queue, x):
        queue.append(x)
        return queue, queue.popleft() * 2

    first, second, x = (torch.full((1,), n, requires_grad=True) for n in (1.0, 2.0, 3.0))
    queue = collections.deque([first, second])
    returned, doubled = wrapped(guest, rotate)(queue, x)
    assert returned is queue and queue[0] is second and queue[1] is x and doubled == 2


@pytest.mark.parametrize("guest", ["torch", "numpy"])
def test_a_write_into_an_array_stays_in_the_guest_and_in_its_result(guest):
    def write(xp, state):
        state["u"] += 1
        state["copy"] = state["u"]
        return state

    state = {"u": (u := torch.zeros(1))}
    returned = wrapped(guest, write)(state)
    assert state["u"] is u and (u, state["copy"], returned["u"]) == (0, 1, 1)


def test_a_slot_keeps_its_library_and_dtype_unless_it_has_a_gradient():
    def update(xp, state, x):
        state["calls"], state["peak"] = state["calls"] + 1, jax.lax.stop_gradient(x.max())
        state["total"], state["wide"] = state["total"] + x.sum(), x.astype("float32")

    state = {
        "calls": np.zeros((), "int64"),
        "peak": jnp.zeros(()),
        "total": np.zeros((), "float32"),
    }
    state["wide"], x = torch.zeros(2).half(), torch.ones(2, requires_grad=True)
    wrapped("jax", update, dtype="bfloat16")(state, x)
    assert [(type(each), str(each.dtype)) for each in state.values()] == [
        (np.ndarray, "int64"),
        (type(jnp.zeros(())), "float32"),
        *[(torch.Tensor, "torch.float32")] * 2,
    ]
    assert torch.autograd.grad(state["total"], x)[0].tolist() == [1, 1]


def noisy_norm():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.BatchNorm(1, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


@pytest.mark.parametrize("converted", [False, True])
def test_an_nnx_model_trains_from_torch(converted):
    plain, model = noisy_norm(), gb.convert(noisy_norm(), "torch") if converted else noisy_norm()
    mean, run = model.layers[0].mean, gb.wrap(lambda model, x: model(x), "jax")
    kind, weight = type(mean.get_value()), torch.ones(1, requires_grad=True)
    for _ in range(2):  # the second backward must not run into the graph of the first
        out = run(model, torch.arange(8.0)[:, None] * weight.exp().log())
        out.sum().backward()
        close(out, plain(jnp.arange(8.0)[:, None]))
    assert model.layers[0].mean is mean and type(mean.get_value()) is kind
    close(mean.get_value(), plain.layers[0].mean[...])


def test_an_nnx_module_counts_and_adds_a_variable():
    class Counting(nnx.Module):
        calls = 0

        def __call__(self, x):
            self.calls += 1
            self.seen = nnx.Variable((*getattr(self, "seen", ()), x * self.calls))

    model, x = Counting(), torch.ones(1, requires_grad=True)
    for _ in range(2):
        gb.wrap(lambda model, x: model(x), "jax")(model, x)
    sum(model.seen.get_value()).backward()
    assert (model.calls, x.grad) == (2, 3) and len(jax.tree.leaves(model)) == 2


@pytest.mark.parametrize("route", ["jax", "nnx.jit", "torch", "torch model", "torch half", "numpy"])
def test_running_statistics_are_not_rounded_to_the_functions_dtype(route):
    def run(model, x):
        assert model.scale.dtype == x.dtype == jnp.bfloat16
        return model(x)

    model, x = nnx.BatchNorm(1, momentum=0.999, rngs=nnx.Rngs(0)), jnp.ones((2, 1))
    run, host = gb.wrap(run, "jax", dtype="bfloat16"), route.split()[0].replace("nnx.jit", "jax")
    model = gb.convert(model, "torch") if route == "torch model" else model
    x = gb.convert(x, host, dtype="bfloat16" if route == "torch half" else None)
    (nnx.jit(run) if route == "nnx.jit" else run)(model, x)
    close(model.var.get_value(), [0.999], 1e-6)  # which is 1 in bfloat16


def test_no_state_that_a_model_library_declares_is_rounded_to_the_functions_dtype():
    def run(variable, linen, state, cache):
        assert cache[...].dtype == linen["params"].dtype == jnp.bfloat16
        variable[...] += 1
        return linen["batch_stats"] + 1, state.get(index) + 1

    start = jnp.full(1, 1001.0)
    index, state = eqx.nn.make_with_state(eqx.nn.StateIndex)(start + 0)
    variable, linen = nnx.Variable(start + 0), {"params": start, "batch_stats": start + 0}
    found = gb.wrap(run, "jax", dtype="bfloat16")(variable, linen, state, nnx.Cache(start))
    assert variable[...] == found[0] == found[1] == 1002


def test_an_nnx_model_in_half_precision_and_under_jit():
    model, x = noisy_norm(), jnp.arange(8.0)[:, None]
    run = gb.wrap(lambda model, x: model(x), "jax", dtype="bfloat16")
    step = nnx.jit(lambda model: run(model, x))
    assert (step(model) != step(model)).any()
    assert model.layers[0].mean[...] == np.float32(2.625)
    with pytest.raises(Exception, match="trace level"):  # as for the plain call
        jax.jit(lambda x: run(model, x))(x)
    assert model.layers[0].mean[...] == np.float32(2.625)


def test_a_scaled_stage_and_a_second_derivative():
    def loss(x, **options):
        state = {"total": x * 1}
        wrapped("jax", lambda xp, s: s.update(total=s["total"] ** 3), **options)(state)
        return state["total"].sum()

    x = torch.tensor([2.0])
    close(grad("torch", functools.partial(loss, dtype="float16", scale_gradients=True))(x), [12])
    close(grad("torch", lambda x: grad("torch", loss)(x).sum())(x), [12])


def double(xp, state):
    state["x"] = state["x"] * 2
    return state["x"] + 1


def test_a_jitted_guest_changes_nothing_as_in_the_plain_call():
    state = {"x": torch.ones(1)}
    assert wrapped("jax.jit", double)(state) == 3 and state["x"] == 1


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which torch reads at any graph break
@pytest.mark.parametrize("guest", ["torch", "numpy"])
def test_under_torch_compile_an_edit_breaks_the_graph(guest):
    f = wrapped(guest, double)

    def step(x):
        state = {"x": x * 1}
        return f(state) * state["x"]

    x = torch.ones(1, requires_grad=True)
    torch.compile(step, backend="eager")(x).backward()
    assert x.grad == 10
    torch.compiler.reset()


def test_with_out_shapes_an_edit_is_right_or_raises():
    f = wrapped("numpy", double, out_shapes=(1,))

    def step(x):
        f(state := {"x": x})
        return state["x"]

    assert step(jnp.ones(1)) == 2
    with raises(r"changes to args\[0\]\['x'\]"):
        jax.block_until_ready(jax.jit(step)(jnp.ones(1)))

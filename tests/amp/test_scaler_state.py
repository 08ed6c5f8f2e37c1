"""The loss scaler inside one jitted step, against the eager scaler."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from libraries import LIBRARIES, close, make

import gradbridge as gb

OPTIMIZER = optax.adam(0.1, eps=0.0)


def step(carried, slope):
    w, moments, state = carried

    def loss(w):
        return state.scale(w.astype("float16").sum().astype("float32") * slope)

    grad, finite = state.unscale(jax.grad(loss)(w))
    change, new = OPTIMIZER.update(grad, moments)
    w, moments = state.select(finite, (w + change, new), (w, moments))
    return (w, moments, state.update(finite)), grad


def start(**options):
    return jnp.ones(2), OPTIMIZER.init(jnp.ones(2)), gb.amp.LossScaler(**options).state()


def test_an_overflow_skips_the_step_and_halves_the_scale():
    traces = []
    jitted = jax.jit(lambda *args: traces.append(1) or step(*args))
    before = start()
    after, _ = jitted(before, 3.0)
    jax.tree.map(np.testing.assert_array_equal, after[:2], before[:2])
    assert after[2].value == 2**14
    (w, _, state), grad = jitted(after, 3.0)
    close(w, [0.9, 0.9])
    assert (grad.tolist(), state.value, state.finite_steps, traces) == ([3, 3], 2**14, 1, [1])


def test_tiny_gradients_survive_in_a_scan_with_no_callback():
    run = jax.jit(lambda carried: jax.lax.scan(step, carried, jnp.full(4, 1e-8)))
    (_, _, state), grads = run(start(growth_interval=2))
    np.testing.assert_allclose(grads, 1e-8, rtol=1e-3)
    assert state.value == 2**17 and "callback" not in run.lower(start()).as_text()


UPDATE = jax.jit(lambda state, finite: state.update(finite))


@given(st.lists(st.booleans(), max_size=12), st.sampled_from([2.0**-13, 8.0, 2.0**63]))
def test_it_adapts_as_the_eager_scaler_does(outcomes, scale):
    scaler = gb.amp.LossScaler(scale=scale, growth_factor=4, growth_interval=3)
    state = plain = scaler.state()
    for finite in outcomes:
        scaler.update(finite)
        state, plain = UPDATE(state, finite), plain.update(finite)
    assert state.state_dict() == plain.state_dict() == scaler.state_dict()


def test_to_and_from_a_state_dict():
    scaler, fresh = gb.amp.LossScaler(growth_factor=1.1, backoff_factor=0.3), gb.amp.LossScaler()
    scaler.update(True)
    fresh.load_state_dict(
        pickle.loads(pickle.dumps(jax.jit(lambda x: x)(scaler.state()))).state_dict()
    )
    assert fresh.state_dict() == scaler.state_dict()


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_gradients_of_any_library(library):
    state = gb.amp.LossScaler(scale=4).state()
    tree = {"w": make(library, [8, 2], "bfloat16"), "n": make(library, [1], "int32"), "none": None}
    grads, finite = state.unscale(tree)
    close(grads["w"], [2, 0.5], 0)
    assert finite and grads["w"].dtype == tree["w"].dtype and grads["n"] is tree["n"]
    finite = state.unscale([tree, make(library, [np.nan])])[1]
    assert not finite and state.update(finite).value == 2
    close(state.select(finite, grads, tree)["w"], [8, 2], 0)


def test_a_disabled_scaler_does_nothing():
    scaler, w = gb.amp.LossScaler(enabled=False), torch.ones(1, requires_grad=True)
    saved = scaler.state_dict()
    scaler.scale((3 * w).sum()).backward()
    assert scaler.unscale([w]) and scaler.unscale([w]) and w.grad == 3
    scaler.update(False)
    assert scaler.value == 1 and scaler.state_dict() == saved
    (w, _, state), grad = jax.jit(step)(start(enabled=False), 3.0)
    close(w, [0.9, 0.9])
    assert grad.tolist() == [3, 3] and state.state_dict() == saved


def test_mistakes_are_named():
    state, grads = gb.amp.LossScaler().state(), {"w": np.ones(2)}
    with pytest.raises(gb.BridgeError, match="second result of unscale"):
        state.update(state.unscale(grads))
    with pytest.raises(gb.BridgeError, match="two different trees"):
        state.select(True, grads, [grads])
    with pytest.raises(gb.BridgeError, match="no floating array"):
        state.unscale({"w": None})


def test_python_numbers_beside_arrays():
    state = gb.amp.LossScaler(scale=8).state()
    grads, finite = state.unscale({"a": jnp.array([8.0]), "b": 16.0})
    assert finite and (grads["a"], grads["b"]) == (1, 2)
    assert not state.unscale({"a": jnp.array([8.0]), "b": float("inf")})[1]
    chosen, after = jax.jit(lambda s, w: (s.select(False, 2 * w, w), s.update(False)))(state, 3.0)
    assert (chosen, after.value) == (3, 4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_scale_may_be_an_array_of_any_precision(dtype):
    array = jnp.asarray(2**15, dtype)
    host = np.asarray(array)
    for scale in (array, host, host[()], gb.convert(array, "torch"), gb.tensor(host)):
        scaler = gb.amp.LossScaler(scale=scale, growth_interval=1)
        scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
        scaler.update(True)
        assert scaler.value == 2**16
    state = scaler.state()._replace(value=array)
    assert state.update(True).value == 2**16
    assert state.unscale(state.scale(jnp.float16(4)))[0] == 4
    for wrong in (array[None], array * 1j, array * np.inf):
        with pytest.raises(gb.BridgeError, match="scale cannot be"):
            gb.amp.LossScaler(scale=wrong)


def test_the_gradient_of_an_integer_is_passed_through():
    state = gb.amp.LossScaler().state()
    params = {"w": jnp.float32(1), "count": jnp.int32(3)}
    grads = jax.grad(lambda p: state.scale(p["w"] * p["count"]), allow_int=True)(params)
    grads, finite = state.unscale(grads)
    assert finite and grads["w"] == 3 and grads["count"].dtype == jax.float0

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradbridge as gb

LIBRARIES = ["numpy", "torch", "jax"]
# As release 0.1 wrote it. Every later release must open it.
VERSION_1 = """{"version": 1, "scale": 1024.0, "growth_factor": 4.0, "backoff_factor": 0.25,
                "growth_interval": 3, "finite_steps": 2}"""


def leaf(library, values, dtype="float32"):
    return gb.tensor(gb.convert(np.array(values), library, dtype=dtype), requires_grad=True)


def with_grad(kind, values, dtype="float32"):
    """A leaf of the tape over a library, or one of torch's own, with this gradient."""
    grad = gb.convert(np.array(values), "torch" if kind == "parameter" else kind, dtype=dtype)
    made = (
        torch.nn.Parameter(torch.zeros_like(grad))
        if kind == "parameter"
        else leaf(kind, np.zeros_like(values), dtype)
    )
    made.grad = grad
    return made


def grad_of(made):
    return gb.convert(made.grad, "numpy", dtype="float64")


def half_stage(library):
    return gb.AutodiffBridge(
        gb.Backend("torch", dtype="float32"), gb.Backend(library, dtype="float16")
    )


def tiny_loss(library, x, weights):
    """Its gradients are 1e-8 times the other factor, and pass through float16."""
    bridge = half_stage(library)
    narrow = gb.AutodiffBridge(library, gb.Backend(library, dtype="float16"))
    return bridge.from_target(bridge.into_target(x) * narrow.into_target(weights)).sum() * 1e-8


@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_tiny_gradients_survive_a_float16_stage_only_under_the_scaler(library):
    x, weights = torch.tensor([1.0, 2.0], requires_grad=True), leaf(library, [1.0, 0.5])
    tiny_loss(library, x, weights).backward()
    assert not grad_of(x).any() and not grad_of(weights).any()

    x.grad = weights.grad = None
    scaler = gb.amp.LossScaler()
    scaler.scale(tiny_loss(library, x, weights)).backward()
    assert scaler.unscale({"torch": x, "tape": [weights]}) is True
    np.testing.assert_allclose(grad_of(x), [1e-8, 0.5e-8], rtol=1e-3)
    np.testing.assert_allclose(grad_of(weights), [1e-8, 2e-8], rtol=1e-3)


@pytest.mark.parametrize("library", LIBRARIES)
def test_tiny_gradients_survive_autocast_only_under_the_scaler(library):
    x, weights = gb.tensor(gb.convert(np.ones((1, 2), "f"), library)), leaf(library, [[1.0], [2.0]])
    for scaler, wanted in (gb.amp.LossScaler(scale=1), 0), (gb.amp.LossScaler(), 1e-8):
        weights.grad = None
        with gb.amp.autocast("float16"):
            loss = gb.xp.sum(x @ weights) * 1e-8
        scaler.scale(loss).backward()
        assert scaler.unscale(weights)
        np.testing.assert_allclose(grad_of(weights), [[wanted], [wanted]], rtol=1e-3)


def test_an_overflow_in_the_stage_backs_off_until_the_gradient_is_right():
    x, bridge, scaler = torch.ones(2, requires_grad=True), half_stage("numpy"), gb.amp.LossScaler()
    outcomes = []
    for _ in range(4):
        x.grad = None
        scaler.scale(bridge.from_target(bridge.into_target(x) * 10).sum()).backward()
        outcomes.append(scaler.unscale([x]))
        scaler.update(outcomes[-1])
    assert outcomes == [False, False, False, True]
    assert x.grad.tolist() == [10, 10]


def double_across_a_bridge(library):
    bridge = half_stage(library)
    return lambda x: bridge.from_target(bridge.into_target(x) * 2)


def double_in_wrap(library):
    return gb.wrap(lambda x: x * 2, library, dtype="float16")


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("stage", [double_across_a_bridge, double_in_wrap])
def test_torchs_grad_scaler_works_through_a_float16_stage(stage, library):
    x, double = torch.nn.Parameter(torch.zeros(2)), stage(library)
    optimizer, scaler = torch.optim.SGD([x], lr=1.0), torch.amp.GradScaler("cpu")
    for slope, wanted, scale in (1e-8, -2e-8, 2.0**16), (1.0, -2e-8, 2.0**15):
        optimizer.zero_grad()
        scaler.scale(double(x).sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        np.testing.assert_allclose(x.detach(), [wanted, wanted], rtol=1e-3)
        assert scaler.get_scale() == scale


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", [*LIBRARIES, "parameter"])
def test_a_half_precision_loss_does_not_overflow_by_scaling(kind, dtype):
    x, scaler = with_grad(kind, 0.0, dtype), gb.amp.LossScaler()
    x.grad = None
    scaled = scaler.scale(x + 100)
    assert scaled.item() == 100 * 2**15
    scaled.backward()
    assert scaler.unscale(x) and grad_of(x) == 1


def test_a_native_jax_loss_is_scaled_but_never_with_a_compiled_in_scale():
    scaler = gb.amp.LossScaler()

    def loss(x):
        return scaler.scale((x.astype(jnp.float16) * 100).astype(jnp.float32) * 1e-8)

    np.testing.assert_allclose(jax.grad(loss)(1.0) / scaler.value, 1e-6, rtol=1e-3)
    assert scaler.scale(jnp.float16(100)) == 100 * 2**15
    with pytest.raises(gb.BridgeError, match=r"scaler\.value"):
        jax.jit(jax.grad(loss))(1.0)


def test_scale_takes_a_tree_and_works_inside_torch_func():
    scaler = gb.amp.LossScaler(scale=4)
    assert scaler.scale({"a": torch.tensor(2.0), "b": np.float16(3)}) == {"a": 8, "b": 12}
    assert torch.func.grad(scaler.scale)(torch.tensor(1.0).half()) == 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("kind", [*LIBRARIES, "parameter"])
def test_unscale_keeps_the_dtype_and_sees_what_is_not_finite(kind, dtype):
    scaler = gb.amp.LossScaler(scale=2.0**17)  # more than float16 holds
    x = with_grad(kind, [2.0**15, -(2.0**14)], dtype)
    before = x.grad.dtype
    assert scaler.unscale(x)
    assert x.grad.dtype == before
    assert gb.convert(x.grad, "numpy", dtype="complex64").tolist() == [0.25, -0.125]
    for bad in np.inf, -np.inf, np.nan:
        assert scaler.unscale([with_grad(kind, [1.0]), with_grad(kind, [1, bad], dtype)]) is False


@pytest.mark.parametrize("kind", [*LIBRARIES, "parameter"])
def test_finiteness_is_that_of_each_unscaled_value(kind):
    assert gb.amp.LossScaler(scale=1).unscale(with_grad(kind, [3e38, 3e38]))
    assert gb.amp.LossScaler().unscale(with_grad(kind, []))
    assert not gb.amp.LossScaler(scale=0.25).unscale(with_grad(kind, [6e4], "float16"))


def test_tied_leaves_and_shared_gradients_are_divided_once():
    tape, one, other = (with_grad(kind, [8.0]) for kind in ("numpy", "parameter", "parameter"))
    other.grad = memory = one.grad
    held = tape.grad
    assert gb.amp.LossScaler(scale=2).unscale([tape, copy.copy(tape), one, (one, other)])
    assert [grad_of(each).item() for each in (tape, one, other)] == [4, 4, 4]
    assert one.grad is memory and held == 8


def test_leaves_come_in_iterators_views_and_parameter_groups():
    models = [torch.nn.Linear(1, 1) for _ in range(4)]
    for model in models:
        model.weight.grad = torch.full((1, 1), 8.0)  # the biases have none
    leaves = [
        models[0].parameters(),
        models[1].named_parameters(),
        dict(models[2].named_parameters()).values(),
        torch.optim.SGD(models[3].parameters()).param_groups,
        (None, torch.ones(1), gb.tensor(1.0), leaf("numpy", 1.0)),
    ]
    assert gb.amp.LossScaler(scale=2).unscale(leaves)
    assert [model.weight.grad.item() for model in models] == [4] * 4


def test_sparse_gradients_stay_sparse_and_overflow_where_their_repeats_do():
    table, scaler = torch.nn.Embedding(3, 1, sparse=True), gb.amp.LossScaler()
    scaler.scale(table(torch.tensor([0, 2, 2])).sum()).backward()
    assert scaler.unscale(table.parameters())
    assert table.weight.grad.is_sparse and table.weight.grad.to_dense().tolist() == [[1], [0], [2]]

    table.zero_grad()
    (table(torch.tensor([1, 1])).sum() * 3e38).backward()
    assert not gb.amp.LossScaler(scale=1).unscale(table.parameters())


@pytest.mark.parametrize("kind", ["numpy", "parameter"])
def test_a_second_unscale_raises_before_it_divides_anything(kind):
    first, second = with_grad(kind, [8.0]), with_grad(kind, [8.0])
    scaler = gb.amp.LossScaler(scale=2)
    scaler.unscale(first)
    with pytest.raises(RuntimeError, match="divided twice"):
        scaler.unscale([second, first])
    assert scaler.unscale(second)
    assert grad_of(first) == grad_of(second) == 4
    scaler.update(True)
    assert scaler.unscale(first) and grad_of(first) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iter(()), "only once"),
        (lambda: [torch.ones(1)], "not their gradients"),
        (lambda: torch.nn.Linear(1, 1), "a Linear"),
        (lambda: {"w": jnp.ones(1)}, "plain jax array"),
        (lambda: leaf("numpy", 1.0) * 2, "computed from others"),
        (lambda: torch.ones(1, requires_grad=True) * 2, "computed from others"),
    ],
)
def test_unscale_refuses_what_it_would_leave_scaled(make, message):
    with pytest.raises(gb.BridgeError, match=message):
        gb.amp.LossScaler().unscale(make())


@given(st.lists(st.booleans(), max_size=12), st.integers(1, 4), st.integers(0, 12))
def test_the_schedule_is_torchs_and_survives_a_restart(outcomes, interval, restart):
    ours = gb.amp.LossScaler(growth_interval=interval)
    theirs = torch.amp.GradScaler("cpu", init_scale=2.0**15, growth_interval=interval)
    x = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([x])
    for step, finite in enumerate(outcomes):
        if step == restart:
            saved, ours = json.dumps(ours.state_dict()), gb.amp.LossScaler()
            ours.load_state_dict(json.loads(saved))
        x.grad = theirs.scale(torch.tensor(1.0 if finite else np.inf))
        theirs.step(optimizer)
        theirs.update()
        ours.update(finite)
        assert ours.value == theirs.get_scale()


@pytest.mark.parametrize(("finite", "limit"), [(False, 2.0**-14), (True, 2.0**64)])
def test_the_scale_never_reaches_zero_or_infinity(finite, limit):
    scaler = gb.amp.LossScaler(growth_interval=1)
    for _ in range(2000):
        scaler.update(finite)
    assert scaler.value == limit


def test_a_version_1_state_opens():
    scaler = gb.amp.LossScaler()
    scaler.load_state_dict(json.loads(VERSION_1))
    assert scaler.value == 1024
    scaler.update(True)
    assert scaler.value == 4096
    scaler.update(np.False_)
    assert scaler.value == 1024


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"scale": float("nan")}, "scale cannot be nan"),
        ({"scale": 0}, "scale cannot be 0"),
        ({"growth_factor": 0.5}, "at least 1"),
        ({"backoff_factor": 2}, "at most 1"),
        ({"growth_interval": 1.5}, "whole number"),
        ({"finite_steps": None}, "finite_steps"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    scaler = gb.amp.LossScaler()
    with pytest.raises(ValueError, match=message):
        scaler.load_state_dict(json.loads(VERSION_1) | change)
    assert scaler.state_dict() == gb.amp.LossScaler().state_dict()


def test_other_misuse_is_named():
    scaler = gb.amp.LossScaler()
    with pytest.raises(gb.BridgeError, match="GradScaler"):
        scaler.load_state_dict(torch.amp.GradScaler("cpu").state_dict())
    with pytest.raises(gb.BridgeError, match="the loss itself"):
        scaler.scale(1.5)
    with pytest.raises(gb.BridgeError, match="what unscale returned"):
        scaler.update(None)


def test_a_spent_iterator_is_refused_beside_other_leaves():
    scaler, model = gb.amp.LossScaler(), torch.nn.Linear(1, 1)
    leaves = [model.parameters(), gb.tensor(1.0, requires_grad=True)]
    scaler.update(scaler.unscale([leaves, torch.nn.ReLU().parameters()]))
    with pytest.raises(gb.BridgeError, match="serves only once"):
        scaler.unscale(leaves)


def test_no_gradient_is_divided_by_a_newer_scale_than_its_own():
    scaler = gb.amp.LossScaler(growth_interval=1)
    a, b = (gb.tensor(1.0, requires_grad=True) for _ in range(2))
    scaler.scale(a + b).backward()
    scaler.update(scaler.unscale(a))
    with pytest.raises(gb.BridgeError, match="call update once"):
        scaler.unscale(b)
    assert (a.grad, b.grad) == (1, 2**15)


def test_a_gradient_that_two_leaves_share_is_divided_once():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    scaler = gb.amp.LossScaler()
    a.grad = b.grad = torch.full((2,), 4 * scaler.value)
    assert scaler.unscale([a]) and scaler.unscale([b])
    assert b.grad.tolist() == [4, 4]

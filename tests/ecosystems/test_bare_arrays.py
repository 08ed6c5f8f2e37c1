"""The core touches an array only through its adapter, and refuses a recording one that has none."""

import dataclasses

import autograd
import bare_library
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from bare_library import VALUES, Bare, BareAdapter, add, bare, multiply

import gradbridge as gb
from gradbridge.adapters._contract import registry
from gradbridge.testing import check_adapter

X = np.array([[1.0, 2.0], [3.0, -1.0]], "float32")


@pytest.fixture(scope="module", autouse=True)
def registered():
    registry.register(BareAdapter())
    yield
    del registry._adapters["bare"]
    registry._by_type.clear()


def square(**options):
    return gb.wrap(lambda x: multiply(x, x), "bare", **options)


def test_an_array_without_attributes_conforms():
    assert set(vars(Bare)) <= {"__doc__", "__module__", "__slots__", "__weakref__"} | {
        "__firstlineno__",
        "__static_attributes__",
    }
    assert check_adapter("bare", add=add, multiply=multiply) is None


@pytest.mark.parametrize(
    ("method", "broken", "complaint"),
    [
        ("shape_of", lambda self, array: VALUES[array].shape or (1,), "shape_of gives"),
        ("unstack", lambda self, array: list(map(bare, VALUES[array])), "gradient of a batch"),
    ],
)
def test_a_faulty_member_fails_the_check(monkeypatch, method, broken, complaint):
    monkeypatch.setattr(BareAdapter, method, broken)
    with pytest.raises(AssertionError, match=complaint):
        check_adapter("bare", add=add, multiply=multiply)


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}, {"scale_gradients": True}])
def test_as_a_guest_under_transformations(options):
    fn = square(**options)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(lambda x: fn(x).sum())))(X), 2 * X)
    np.testing.assert_allclose(torch.func.jacrev(fn)(torch.tensor(X[0])), np.diag(2 * X[0]))
    assert jax.vmap(fn)(jnp.zeros((0, 2))).shape == (0, 2)


def test_in_trees_closures_and_traces():
    weights = bare(X)
    fn = gb.wrap(lambda x, w: {"y": multiply(multiply(x, w), weights)}, "bare")
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: fn(x, weights)["y"].sum()))(X), X * X)
    with gb.trace() as report:
        moved = gb.convert({"a": weights, "b": [weights]}, "torch", dtype="float64")
    assert moved["b"][0].tolist() == X.tolist()
    assert report.crossings[0].shape == X.shape


def test_as_a_host_of_a_scaled_stage():
    bare_library.WATCHED.add(x := bare(X))
    stage = gb.wrap(lambda x: x * x, "torch", dtype="float16", scale_gradients=True)
    bare_library.backward(stage(x), np.full_like(X, 1e-9), totals := {x: 0})
    np.testing.assert_allclose(totals[x], 2e-9 * X, rtol=1e-2)


@pytest.mark.parametrize("strategy", ["none", "balanced"])
def test_on_the_tape(strategy):
    x = gb.tensor(bare(X), requires_grad=True)
    assert (x.shape, x.ndim, x.size, x.dtype, len(x), x.nbytes) == ((2, 2), 2, 4, "float32", 2, 16)
    for _ in range(2):
        with gb.checkpointing(strategy):
            (square()(x) + x * x + x[0]).sum().backward()
    np.testing.assert_allclose(VALUES[x.grad], 2 * (4 * X + [[2], [0]]))
    np.testing.assert_array_equal(np.from_dlpack(x.detach()), X)
    hessian = gb.hessian(lambda x: (x * x * x).sum())(bare(X[0]))
    np.testing.assert_allclose(VALUES[hessian], np.diag(6 * X[0]))


def test_a_write_to_a_tensor_is_refused():
    x = gb.tensor(bare(X), requires_grad=True) * 1
    with pytest.raises(gb.BridgeError):
        x[0] = 1.0
    x += x
    np.testing.assert_allclose(VALUES[x.data], 2 * X)


def test_a_derivative_for_the_cotangent_alone_is_refused():
    x, v = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    _, pullback = torch.func.vjp(square(), x.detach())
    with pytest.raises(gb.BridgeError, match="first derivatives"):
        torch.func.grad(lambda v: pullback(v)[0].sum())(v)


class Unknown:
    """An array of a library that has no adapter."""

    def __init__(self, **flags):
        vars(self).update(flags, shape=X.shape)

    def __array__(self, dtype=None, copy=None):
        return X


class Exportable(Unknown):
    __dlpack__, __dlpack_device__ = staticmethod(X.__dlpack__), staticmethod(X.__dlpack_device__)


@dataclasses.dataclass
class Record:
    field: object


WAYS = {
    "convert": lambda x: gb.convert(x, "torch"),
    "convert a record": lambda x: gb.convert([Record(x)], "numpy"),
    "wrap": gb.wrap(lambda x: 0, "numpy"),
    "wrap beside an array": lambda x: gb.wrap(lambda a, b: a, "torch")(jnp.ones(1), b=[x]),
    "a result": lambda x: gb.wrap(lambda a: (a, x), "jax")(torch.ones(1)),
    "a direct result": lambda x: gb.wrap(lambda a: (a, x), "numpy")(torch.ones(1)),
    "a bridge": gb.AutodiffBridge("numpy", "torch").into_target,
    "tensor": gb.tensor,
    "an op": lambda x: gb.xp.add(gb.tensor(X), x),
    "asarray": gb.xp.asarray,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_recording_array_without_an_adapter_is_refused(way):
    flags = [{"requires_grad": True}, {"needs_grad": True}, {"stop_gradient": False}]
    for array in (kind(**each) for kind in (Unknown, Exportable) for each in flags):
        with pytest.raises(gb.BridgeError, match=r"adapter|bridge"):
            WAYS[way](array)
    with pytest.raises(gb.BridgeError, match="adapter"):
        autograd.grad(WAYS[way])(X)


def test_one_that_is_not_recording_goes_on():
    assert gb.convert(Exportable(requires_grad=False), "torch").tolist() == X.tolist()
    assert gb.convert(idle := Unknown(stop_gradient=True), "torch") is idle

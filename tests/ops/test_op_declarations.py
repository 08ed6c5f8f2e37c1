"""What the ops declare: what they keep, what is replayed, and their precision under autocast."""

import pathlib
import runpy
import weakref

import numpy as np
import pytest
from libraries import dtype_of
from op_cases import CASES, SMOOTH
from op_inputs import VALUES, leaves, tracked
from op_runs import calls_in

import gradbridge as gb
from gradbridge.autodiff._engine.declare import OPS

xp = gb.xp


def test_every_op_has_a_case():
    assert OPS.keys() - {name for name, _, _ in calls_in(CASES)} == set()


def test_every_differentiable_op_has_a_case_that_is_checked_to_second_order():
    differentiable = {name for name, op in OPS.items() if op.differentiable}
    assert differentiable - {name for name, _, _ in calls_in(SMOOTH)} == set()


def test_every_op_that_returns_a_view_is_memory_bound():
    viewing = {
        name
        for name, operands, out in calls_in(CASES)
        if any(np.shares_memory(x, y) for x in leaves(out) for y in operands if y is not None)
    }
    assert viewing > {"reshape", "select", "real"}
    assert [name for name in viewing if not OPS[name].memory_bound] == []


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        *[(f, "out") for f in (xp.relu, xp.sigmoid, xp.softmax, xp.log_softmax, xp.exp, xp.tanh)],
        *[(f, "x") for f in (xp.gelu, xp.abs, xp.sin, xp.var, xp.logsumexp)],
        (lambda x: xp.clip(x, 0, 1), "x"),
        (lambda x: x * 2, ""),
        (lambda x: x / 2, ""),
        (lambda x: x @ np.ones((3, 3)), ""),
        (lambda x: x[np.array([0, 0])], ""),
        (lambda x: xp.where(x > 0, x, 0), ""),
        (lambda x: xp.concat([x, x]), ""),
        (lambda x: xp.mean(x, axis=0), ""),
        (xp.fft.fft, ""),
    ],
)
def test_only_what_backward_reads_is_kept(function, kept):
    x = tracked("numpy", VALUES["a"]) + 1
    out = function(x)
    held = {"x": weakref.ref(x._data), "out": weakref.ref(np.asarray(out._data))}
    node = out._node
    del x, out
    assert node.saved is not None
    assert "".join(name for name, array in held.items() if array() is not None) == kept


@pytest.mark.parametrize(
    "product",
    [np.matmul, np.dot, np.inner, np.vecdot, np.tensordot, lambda x, y: np.einsum("ij,jk", x, y)],
)
def test_autocast_lowers_every_product(product):
    x = tracked("numpy", VALUES["m"])
    with gb.amp.autocast("bfloat16"):
        out = product(x, x)
    out.sum().backward()
    assert (dtype_of(out), dtype_of(x.grad)) == ("bfloat16", "float32")


@pytest.mark.parametrize(
    "function",
    [
        *(np.sum, np.mean, np.var, np.prod, np.cumsum, np.exp, lambda x: np.log(x * x)),
        *(xp.softmax, xp.log_softmax, xp.logsumexp, np.linalg.norm, np.linalg.inv, np.linalg.det),
        lambda x: np.fft.irfft(x),
    ],
)
def test_autocast_widens_what_is_sensitive(function):
    with gb.amp.autocast("float16"):
        assert dtype_of(function(tracked("numpy", VALUES["m"], "float16"))) == "float32"


def test_the_page_of_ops_is_current():
    stale = "docs/ops.md is stale. Run: python docs/make_ops_page.py"
    script = runpy.run_path(pathlib.Path(__file__).parents[2] / "docs" / "make_ops_page.py")
    assert script["PAGE"].read_text() == script["updated"](), stale

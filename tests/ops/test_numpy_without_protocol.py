"""Calls that no protocol of NumPy's hands to a Tensor, as `gb.differentiable` hands them over."""

import ast
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy_cases import CALLS
from op_inputs import VALUES, assert_close, inputs, leaves
from test_numpy_routes import NAMES

import gradbridge as gb
from gradbridge.autodiff._numpy import dispatch, index_tricks, pointwise
from gradbridge.autodiff._numpy.table import FUNCTIONS


def agrees(ours, numpys, *args):
    """The same values and dtypes, and the right derivatives."""
    found = leaves(ours(*(gb.tensor(x, requires_grad=True) for x in args)))
    for each, expected in zip(found, leaves(numpys(*args)), strict=True):
        assert_close(each, expected, "float64")
        assert each.dtype == expected.dtype
    gb.check_grads(lambda *xs: ours(*map(gb.xp.asarray, xs)), args, order=2)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("r_", "0, row, s, [1, s]"),
        ("r_", "row"),
        ("r_", "a, a"),
        ("r_", "1:4, row, 0:1:3j, s:2:4j"),
        ("r_", "'-1', a, a"),
        ("r_", "'0,2', row, 1:4, a"),
        ("r_", "'1,2,0', row, a.T"),
        ("r_", "'0,3,1', a, a"),
        ("r_", "'0,3,-2', row, row"),
        ("c_", "row, np.ones(3), a.T, 0:3"),
        ("c_", "s, 1, a[:1]"),
    ],
)
def test_r_and_c(name, key):
    def keyed(row, a, s):
        return eval(f"np.s_[{key}]", {"np": np, "row": row, "a": a, "s": s})

    ours, numpys = getattr(index_tricks, name), getattr(np, name)
    args = (VALUES[x] for x in ("row", "a", "s"))
    agrees(lambda *xs: ours(keyed(*xs)), lambda *xs: numpys[keyed(*xs)], *args)


def test_r_refuses_a_range_whose_length_is_tracked():
    with pytest.raises(gb.BridgeError, match=r"np\.r_"):
        index_tricks.r_(slice(gb.tensor(2.5, requires_grad=True)))


@pytest.mark.parametrize(
    ("function", "options", "keywords"),
    [
        (lambda x, y: x * y if x > 0 else np.sin(y), {}, {}),
        (lambda x, y: (x + y, 0.0 if y < 0 else x * x), {}, {}),
        (lambda x, y: 0 if x < 9 * y else x * y, {"otypes": [float]}, {}),
        (lambda x, y, n: x * y**n, {}, {"n": np.arange(3)}),
        (lambda x, y, terms: x * y * sum(terms), {"excluded": {"terms"}}, {"terms": [1, 2]}),
        (lambda x, y: x * np.sum(y), {"excluded": {1}}, {}),
        (lambda x, y: (np.outer(x, y), x @ y), {"signature": "(n),(n)->(n,n),()"}, {}),
        (lambda x, y: x[0] * y, {"signature": "(m,n),()->(n)"}, {}),
    ],
)
def test_vectorize(function, options, keywords):
    numpys = np.vectorize(function, **options)
    agrees(
        lambda *xs: pointwise.vectorized(numpys, function, *xs, **keywords),
        lambda *xs: numpys(*xs, **keywords),
        *(VALUES["a"], VALUES["row"]),
    )


def test_vectorize_truncates_after_a_first_integer_as_numpy_does():
    numpys, x = np.vectorize(lambda x: x if x > 0 else 0), np.array([-1, 2.5])
    found = pointwise.vectorized(numpys, numpys.pyfunc, gb.tensor(x, requires_grad=True))
    np.testing.assert_array_equal(found.data, numpys(x), strict=True)


class Handing:
    """A module of NumPy's, whose functions hand every call over."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if isinstance(found := getattr(self._module, name), types.ModuleType):
            return Handing(found)
        if isinstance(found, type(np.sum)):
            return lambda *args, **kwargs: dispatch.call(found, args, kwargs)
        return found


def takes_lists(call):
    """Whether it is one of our functions, which NumPy lets have a list for each array."""
    _, *arguments = (x for x in ast.walk(call) if isinstance(x, ast.Call | ast.BinOp))
    text = ast.unparse(call)
    if arguments or text.partition("(")[0].removeprefix("np.") not in FUNCTIONS or "empty" in text:
        return False
    try:
        eval(text, NAMES | {k: x.tolist() for k, x in inputs(text, "numpy", "float64").items()})
    except (AttributeError, TypeError, ValueError):
        return False
    return "block" not in text  # where lists have a meaning of their own


def test_a_list_of_tensors_serves_as_an_array():
    def listed(x):
        return [listed(each) for each in x] if x.ndim else x

    lines = (ast.parse(line + ",", mode="eval").body.elts for line in CALLS)
    calls = [x for line in lines for x in line if isinstance(x, ast.Call) and takes_lists(x)]
    assert len(calls) > 200
    for call in map(ast.unparse, calls):
        plain = inputs(call, "numpy", "float64")
        lists = {name: listed(gb.tensor(x, requires_grad=True)) for name, x in plain.items()}
        found, expected = eval(call, NAMES | lists | {"np": Handing(np)}), eval(call, NAMES | plain)
        for ours, numpys in zip(leaves(found), leaves(expected), strict=True):
            assert_close(ours, np.asarray(numpys), "float64", call)


SAMPLES = arrays.arrays(
    float, st.integers(1, 40), elements=st.integers(-8, 8).map(lambda n: n / 10)
)


@given(SAMPLES, st.integers(1, 9), st.sampled_from([None, (-0.3, 0.6)]))
def test_each_weight_gets_the_gradient_of_its_own_bin(x, bins, limits):
    scores = np.arange(1.0, bins + 1)

    def total(weights):
        return np.histogram(x, bins, limits, weights=weights)[0] @ scores

    np.testing.assert_array_equal(gb.grad(total)(x), [total(one) for one in np.eye(len(x))])


@given(SAMPLES, st.data())
def test_partition_has_numpys_order_and_each_element_once(x, data):
    kth = data.draw(st.integers(0, len(x) - 1))
    found, pullback = gb.vjp(lambda x: np.partition(x, kth), x)
    np.testing.assert_array_equal(found, np.partition(x, kth))
    np.testing.assert_array_equal(pullback(found)[0], x)

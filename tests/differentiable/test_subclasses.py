"""Subclasses of `np.ndarray` that hold tracked values, and NumPy's protocols on other classes."""

import math
import warnings

import numpy as np
import pytest
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.testing import assert_allclose
from plain_call import X, assert_right, functions_of
from scipy import sparse

import gradbridge as gb


class Measured(np.ndarray):
    def __new__(cls, values, unit):
        self = np.asarray(values).view(cls)
        self.unit = unit
        return self

    def __array_finalize__(self, parent):
        self.unit = getattr(parent, "unit", None)

    def total(self):
        return float(self.sum()) * self.unit


class Doubling(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        args = [2 * x.view(np.ndarray) if isinstance(x, Doubling) else x for x in args]
        return super().__array_ufunc__(ufunc, method, *args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function is np.median:
            return math.exp(self[0])
        return super().__array_function__(function, types, args, kwargs)


class Wrapper(NDArrayOperatorsMixin):
    def __init__(self, values):
        self.values = np.array(values, float)

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return Wrapper(getattr(ufunc, method)(*(getattr(x, "values", x) for x in args), **kwargs))


def attributes_pass_to_results(x):
    lengths = Measured(np.outer(x, X), x[0])
    parts = [2 * lengths, np.sin(lengths.T)[1:], lengths.copy(), lengths.reshape(-1).cumsum()]
    assert {type(each) for each in parts} == {Measured} and type(lengths[0, 0]) is np.float64
    return sum(each.total() for each in parts) + lengths.std() + np.linalg.norm(lengths)


def a_view_shares_writes_both_ways(x):
    u = x * x
    lengths = Measured(u, 2.0)
    u[0] = x[1]
    lengths[1:] *= x[2]
    return u.prod() + lengths.total()


def a_plain_instance_becomes_a_buffer(x):
    lengths = Measured(np.ones(3), 2.0)
    lengths[:2] = x[1:]
    lengths += x
    np.multiply(lengths, x, out=lengths)
    return lengths.total() + sum(each**2 for each in lengths) + np.asanyarray(lengths).total()


def made_over_a_buffer(x):
    class Quaternion(np.ndarray):
        def __new__(cls, values):
            return super().__new__(cls, values.shape, float, values)

    return Quaternion(x * x).prod()


def overrides(x):
    doubled = x.view(Doubling)
    return (x * doubled).sum() + doubled.sum() + np.median(doubled) + np.flip(doubled)[0]


def operators_by_ufuncs(x):
    return (x * np.exp(-Wrapper([x[0], 1, x[2]])) + 1).values.sum()


def masked_arrays(x):
    seen = np.ma.masked_invalid([1.0, np.nan, 2.5])
    small = np.ma.masked_greater(x * x, 3)
    assert small.count() == 2
    total = np.ma.array(X, mask=[0, 1, 0]).dot(x) + small.mean() + small.filled(x[0]).sum()
    return (
        total + np.sum(seen - x) + np.ma.log(np.ma.array([1.0, 2, 1.5]) - x).sum() + np.std(small)
    )


def matrices(x):
    with warnings.catch_warnings(action="ignore"):
        m = np.matrix(np.outer(x, X) + np.diag(x))
        return (m * m.T + m.I)[0, 1] + m.sum(axis=0)[0, 2]


def nditer_reads(x):
    table = np.empty((1, 1), object)
    table[0, 0] = x
    longest = max(each.item().size for each in np.nditer(table, flags=["refs_ok"]))
    return longest * sum(a * b for a, b in np.nditer([x * x, X])) + sum(np.nditer(x))


@pytest.mark.parametrize("program", functions_of(globals()))
def test_gradient(program):
    assert_right(program)


def test_an_instance_that_is_left_behind_has_the_plain_values():
    kept = []
    gb.grad(gb.differentiable(lambda x: kept.append(Measured(x * x, 1.0)) or x.sum()))(X)
    assert type(kept[0]) is Measured
    assert_allclose(kept[0], X * X)


SQUARE = np.arange(1.0, 10).reshape(3, 3)
AS_MATRIX = {
    "todense": lambda a: a.todense(),
    "sum": lambda a: a.sum(1) * a.mean(0),
    "np.sum": lambda a: np.sum(a, axis=1) * np.ones((1, 3)),
    "indexed": lambda a: a[[0, 1, 2], [0, 1, 2]].T * np.ones((1, 3)),
    "plus dense": lambda a: SQUARE - a,
    "plus matrix": lambda a: a + a.todense() - a,
    "product": lambda a: a * a.todense(),
    "reflected": lambda a: a.todense() * a,
    "dot": lambda a: a.dot(a.todense()),
    "plain sparse": lambda a: sparse.csr_matrix(SQUARE) @ a.todense(),
    "plain dot": lambda a: sparse.csr_matrix(SQUARE).dot(a.todense()),
    "plain dense": lambda a: a @ SQUARE.view(np.matrix),
    "multiply": lambda a: a.multiply(1 / a.sum(1)).todense(),
    "solved": lambda a: sparse.csr_matrix(a.todense()).todense().I,
}


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("dense", AS_MATRIX.values(), ids=AS_MATRIX)
def test_a_sparse_matrix_gives_real_matrices(dense):
    assert_right(lambda x: (dense(sparse.csr_matrix(np.diag(x) + SQUARE)) * SQUARE)[0, 1])

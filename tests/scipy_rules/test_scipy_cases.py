"""Each case has SciPy's value, and derivatives that agree with central differences."""

import os

import numpy as np
import optree
import pytest
from scipy_cases import CASES

import gradbridge as gb

ALL = bool(os.environ.get("GRADBRIDGE_ALL_CASES"))
# By default, second derivatives are checked for one case of each op.
SECOND_ORDER = {
    *("bessel[f=jv]", "stats shapes", "solve_banded", "lu_factor", "cho_solve of cholesky"),
    *("cho_factor[lower=True]", "expm stack", "sylvester complex", "factorized", "sparse legacy"),
    *("lfilter complex", "gaussian_filter1d", "fftconvolve axes[mode=same]", "cdist options"),
    *("Rotation of zero", "Rotation of matrices[noise=0]", "riccati[f=solve_discrete_are]"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("one_direction")
def test_value_and_derivatives(name):
    function, args, order = CASES[name]
    differentiable, before = gb.differentiable(function), [each.copy() for each in args]
    expected = optree.tree_leaves(function(*(each.copy() for each in args)))
    found = optree.tree_leaves(gb.vjp(differentiable, *args)[0])
    for ours, theirs in zip(found, expected, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        assert np.asarray(ours).dtype.kind == np.asarray(theirs).dtype.kind
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12)
    gb.check_grads(differentiable, args, order=order if ALL or name in SECOND_ORDER else 1)
    assert all(map(np.array_equal, args, before))

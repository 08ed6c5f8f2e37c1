"""`gb.xp.special`, called directly and by SciPy's array API mode."""

import numpy as np
import pytest
import torch
from libraries import run_python
from scipy import special

import gradbridge as gb
from gradbridge.autodiff._scipy.elementwise import ELEMENTWISE

X = np.array([0.2, 0.7])


@pytest.mark.parametrize("name", gb.xp.special.__all__)
def test_it_has_scipys_values_and_their_slopes(name):
    theirs = getattr(special, name)
    leading = [np.full(2, 2.0)] * (getattr(theirs, "nin", 1 + (name == "polygamma")) - 1)
    leading = [2] if name in ("yn", "kn") else leading

    def ours(x):
        return getattr(gb.xp.special, name)(*leading, x)

    np.testing.assert_allclose(ours(X), theirs(*leading, X), 1e-12)
    gb.check_grads(ours, (X,))


def test_every_elementwise_rule_is_there():
    gb.xp.special.j0(X)  # which loads them
    assert set(ELEMENTWISE) <= set(gb.xp.special.__all__)


def test_a_result_stays_in_its_operands_library():
    x = gb.tensor(torch.tensor(X), requires_grad=True)
    y = gb.xp.special.j0(x)
    y.sum().backward()
    assert isinstance(y.data, torch.Tensor)
    np.testing.assert_allclose(x.grad.numpy(), -special.j1(X))


def test_scipys_array_api_mode_finds_it():
    printed = run_python("""
        import os
        os.environ["SCIPY_ARRAY_API"] = "1"
        import numpy as np, gradbridge as gb
        from gradbridge.autodiff._scipy import replacement
        from scipy import special
        for call in special.expit, special.i0, lambda x: special.gammainc(2.0, x):
            gb.check_grads(call, (np.array([0.2, 0.7]),), order=2)
        for call in special.expit, special.i0, special.logsumexp:
            gb.check_grads(replacement(call), (np.array([0.2, 0.7]),))
        print("right")
    """)
    assert printed == "right\n"

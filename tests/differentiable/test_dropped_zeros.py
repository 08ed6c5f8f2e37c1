"""Functions that drop a value because it is zero, as a coefficient often is when a fit starts."""

import numpy as np
import pytest
from numpy.polynomial import Polynomial, chebyshev
from plain_call import assert_right
from scipy import signal

import gradbridge as gb

DROPS = {
    "trim_zeros": lambda c, x: np.polyval(np.trim_zeros(np.array([c, x, 1])), 2),
    "poly1d": lambda c, x: np.poly1d([c, x, 1])(2),
    "polymul": lambda c, x: np.polyval(np.polymul(np.array([c, x]), [1, 2]), 2),
    "Polynomial": lambda c, x: (Polynomial([1, x, c]) * Polynomial([1, 2]))(2),
    "chebmul": lambda c, x: chebyshev.chebval(0.3, chebyshev.chebmul([1, x, c], [1, 2])),
    "real_if_close": lambda c, x: abs(np.real_if_close(x + 1j * c) + 1j),
    "normalize": lambda c, x: np.polyval(signal.normalize([c, x], [2, 1, 1])[0], 2),
}


@pytest.mark.filterwarnings("ignore:Badly conditioned")
@pytest.mark.parametrize("name", DROPS)
def test_a_zero_with_a_gradient_is_refused_and_any_other_is_dropped(name):
    with pytest.raises(gb.BridgeError, match="because it is zero"):
        gb.grad(gb.differentiable(DROPS[name]))(0.0, 1.5)
    assert_right(lambda x: DROPS[name](0 * x[0], x[1]))

"""Values against NumPy's and SciPy's own, and slopes against closed forms, at every magnitude."""

import math
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from libraries import dtype_of
from op_inputs import GPUS, make, read
from scipy import special

import gradbridge as gb
from gradbridge.autodiff._numpy.ufuncs import UFUNCS

INF, NAN = math.inf, math.nan
# JAX compiles for each op and shape.
LIBRARIES = ["numpy", "torch", *["jax"] * bool(os.environ.get("GRADBRIDGE_ALL_CASES")), *GPUS]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def grid(dtype):
    limits, step = np.finfo(dtype), 2**-20
    sizes = [0, limits.tiny, 1e-30, 1e-10, 1e-4, 0.1, 0.3, 0.5, 0.5 + step, 1 - step, 1, 1 + step]
    sizes += [1.5, 2, 3, 7.25, 30, 100, 171, 1e3, 1e6, 1e10, 1e30, limits.max / 2, INF]
    return np.array([*sizes, *np.negative(sizes), NAN], dtype)


def calls(ufunc, dtype):
    """The operands of each call: every pair of values, and then Python's numbers on each side."""
    values = grid(dtype)
    if ufunc.nin == 1:
        return [[values]]
    if ufunc is np.ldexp:
        return [np.meshgrid(values, [-2000, -1100, -200, -1, 0, 3, 140, 1030, 2000])]
    numbers = (0, 0.0, -1.0, 2, 0.25, INF, NAN)
    return [np.meshgrid(values, values), *([values, x][::at] for x in numbers for at in (1, -1))]


OF_FLOATS = [
    ufunc
    for name in UFUNCS
    if not (ufunc := getattr(np, name, None) or getattr(special, name)).signature
    if any(types.startswith("d") for types in ufunc.types)
]
# torch's own kernels overflow in the quotient, and differ from SciPy's at -inf.
TORCHS_OWN = (np.remainder, np.fmod, np.divmod, special.gammaln)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("library", "ufunc"),
    [("numpy", x) for x in OF_FLOATS] + [("torch", x) for x in OF_FLOATS if x not in TORCHS_OWN],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_a_ufunc_has_its_own_values(library, ufunc, dtype):
    def tracked(x):
        floats = isinstance(x, np.ndarray) and x.dtype.kind == "f"
        return gb.tensor(make(library, x), requires_grad=True) if floats else x

    limits = np.finfo(dtype)
    floor = limits.eps if ufunc is np.logaddexp2 else limits.tiny  # which cancels near 0
    for operands in calls(ufunc, dtype):
        results = (ufunc(*map(tracked, operands)), ufunc(*operands))
        for found, expected in zip(*(x if ufunc.nout > 1 else [x] for x in results), strict=True):
            expected = expected.astype(dtype if dtype_of(found) == dtype else float)
            np.testing.assert_allclose(read(found), expected, 1000 * limits.eps, floor)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("function", "at", "slopes"),
    [
        (special.entr, [0, 1, 1e-30], [INF, -1, 30 * math.log(10) - 1]),
        (lambda x: special.rel_entr(x, 0.5), [0, 0.5], [-INF, 1]),
        (lambda y: special.rel_entr(0, y), [0, 0.5], [0, 0]),
        (lambda y: special.rel_entr(1e30, y), [1e-8], [-1e38]),
        (lambda x: special.xlogy(x, x), [0, 1], [-INF, 1]),
        (lambda x: special.xlogy(x, 0.0), [0, 1], [-INF, -INF]),
        (lambda y: special.xlogy(0, y), [0, 2, INF], [0, 0, 0]),
        (lambda y: special.xlog1py(0, y), [-1, 2], [0, 0]),
        (special.logit, [0, 0.5, 1], [INF, 4, INF]),
        (np.cbrt, [0, -8, 1e30], [INF, 1 / 12, 1e-20 / 3]),
        (lambda x: special.betaln(x, 2), [1e-6, 1e6, 1e30], [-1000001, -2e-6 + 1e-12, -2e-30]),
        (lambda x: special.betaln(1, x), [-0.5, 1e-10, 1e10], [2, -1e10, -1e-10]),
        (lambda x: special.betaln(x, 1e-10), [1], [-1e-10 * math.pi**2 / 6]),
        (lambda x: special.beta(x, 1), [1e-3, 1e6], [-1e6, -1e-12]),
        (special.gamma, [1, 31], [-np.euler_gamma, math.factorial(30) * special.digamma(31)]),
    ],
)
def test_a_slope_at_an_edge(library, function, at, slopes):
    found = gb.grad(lambda x: function(x).sum())(make(library, at, "float32"))
    np.testing.assert_allclose(read(found), slopes, 3e-5)


@given(st.floats(-12, 12), st.integers(1, 5))
def test_betaln_keeps_its_digits_for_any_ratio(exponent, count):
    x, steps = 10.0**exponent, np.arange(count)
    slope = gb.grad(special.betaln)
    np.testing.assert_allclose(slope(x, count), -np.sum(1 / (x + steps)), 1e-13)
    np.testing.assert_allclose(gb.grad(slope)(x, count), np.sum((x + steps) ** -2), 1e-12)


@pytest.mark.parametrize("library", LIBRARIES)
def test_unreachable_states_leave_the_others_their_gradient(library):
    allowed = np.array([[0, -INF, -INF], [0, -INF, 0]], "float32")

    def total(x):  # log(2 exp(x0) + exp(x2))
        return gb.xp.logsumexp(np.logaddexp.reduce(x + allowed, 0))

    x = make(library, [0, 0, 0], "float32")
    np.testing.assert_allclose(read(gb.grad(total)(x)), [2 / 3, 0, 1 / 3], 1e-6)
    row = gb.grad(lambda x: gb.grad(total)(x)[0])(x)
    np.testing.assert_allclose(read(row), [2 / 9, 0, -2 / 9], 1e-6)


@pytest.mark.parametrize(
    "x", [[0, -40], [-INF, -INF], [INF, 1, INF], [1e300, 1e300], [NAN, 1], [-800, -801], []]
)
def test_logsumexp_has_scipys_values(x):
    found = gb.xp.logsumexp(gb.tensor(np.array(x, float), requires_grad=True))
    np.testing.assert_allclose(found.item(), special.logsumexp(x), 1e-14)


@pytest.mark.parametrize("hole", [INF, -INF, NAN, 1e308])
@pytest.mark.parametrize("place", [0, 1, slice(0, 3), slice(None)])
@pytest.mark.parametrize(
    "call",
    [
        "np.median(x), np.median(x[1:]), np.nanmedian(x), np.nanmedian(x[:0])",
        "np.quantile(x, [0, 0.5, 1], method='lower'), np.partition(x, 1), np.nanmax(x)",
        "np.gradient(x), np.gradient(x, np.arange(4.0)), np.nansum(x), np.nanstd(x)",
        "np.maximum.accumulate(x), np.sum(x, where=np.isfinite(x)), np.nan_to_num(x)",
    ],
)
def test_a_hole_in_the_data_spreads_no_further_than_in_numpy(hole, place, call):
    x = np.array([3.0, -1, 2, 5])
    x[place] = hole
    results = (eval(call, {"np": np, "x": each}) for each in (gb.tensor(x, requires_grad=True), x))
    for found, expected in zip(*results, strict=True):
        if hole != 1e308 or np.isfinite(expected).all():
            np.testing.assert_allclose(read(found), expected)


def test_an_infinite_slope_is_never_hidden_by_a_kink_before_it():
    assert gb.grad(np.sqrt)(0.0) == INF
    for function in (lambda x: np.sqrt(x) ** 2, lambda x: np.sign(x) * np.sqrt(np.abs(x))):
        assert np.isnan(gb.grad(function)(0.0))


def test_a_root_of_what_is_masked_is_flat_to_second_order():
    assert gb.grad(gb.grad(lambda x: np.sqrt(np.where(x > 0, x, 0))))(-1.0) == 0

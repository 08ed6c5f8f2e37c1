"""Slopes and curvatures of every special function and distribution, against mpmath.

The points run from the smallest floats to the largest, and the parameters to the ends of their
ranges. A point counts if SciPy's own value there is right.
"""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial import distance

import gradbridge as gb
from gradbridge.autodiff._scipy.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL, MIDDLE = [1e-120, 1e-20, 1e-6], [0.3, 2.2, 11.7, 12.3, 37.0]
LARGE = [45.0, 600.0, 1e4 + 0.5, 1e8, 1e12, 1e120]
POSITIVE, WAVES = SMALL + MIDDLE + LARGE, SMALL + MIDDLE + LARGE[:3]
UNIT = [*SMALL, 0.3, 0.7, 1 - 1e-6, 1 - 1e-13]


def both_signs(points):
    return [*points, *(-each for each in points)]


REAL, BETWEEN_POLES = both_signs(POSITIVE), [-1e-6, -2.2, -1000.3]


def derivatives(function, x):
    """The value, slope and curvature by differences, with more digits for a more extreme `x`."""
    digits = 75 + 2 * int(abs(np.log10(abs(x))))
    with mp.workdps(digits):
        x = mp.mpmathify(x)
        step = min(abs(x), abs(1 - abs(x))) / 10**12
        low, middle, high = (function(x + each) for each in (-step, 0, step))
        bend = mp.chop(high - 2 * middle + low, abs(middle) * mp.mpf(10) ** (5 - digits))
        return middle, (high - low) / (2 * step), bend / step**2


def faults(function, reference, points):
    return list(differences(function, functools.partial(derivatives, reference), points))


def differences(function, reference, points):
    """Where the tape is off. `reference` gives the value, or None, and its two derivatives."""
    values = function(np.array(points))
    points = [x for x, value in zip(points, values, strict=True) if np.isfinite(value)]
    total = gb.differentiable(lambda x: function(x).real.sum())
    slope = gb.grad(total)
    found = slope(np.array(points)), gb.grad(lambda x: slope(x).real.sum())(np.array(points))
    for x, value, *ours in zip(points, values[np.isfinite(values)], *found, strict=True):
        exact, *expected = reference(x)
        if exact is not None and abs(exact - value) > 1e-7 * abs(exact):
            continue
        for order, (got, want) in enumerate(zip(ours, expected, strict=True), 1):
            error = abs(np.conj(got) - want if np.iscomplexobj(x) else got - mp.re(want))
            # One that is 0, or odd and beside 0, is right to the rounding of the one before.
            before = abs([value, *expected][order - 1])
            is_zero = abs(want) < 1e-13 * before and x in MIDDLE
            floor = 1e-290 + 1e-13 * before * (abs(x) < 1 or is_zero)
            if abs(want) < 1e250 and not error <= 1e-6 * abs(want) + floor:
                yield f"order {order} at {x}: {got} for {mp.nstr(want, 8)}"


def ndtr(x):
    """mpmath's own overflows for a huge argument."""
    if abs(x) < 1e30:
        return mp.ncdf(x)
    return 1 - ndtr(-x) if x > 0 else mp.npdf(x) / -x * (1 - x**-2 + 3 * x**-4)


def erfcx(z):
    if abs(z) < 1e6 or mp.re(z) < 0:
        return mp.exp(z * z) * mp.erfc(z)
    return (1 - z**-2 / 2) / z / mp.sqrt(mp.pi)


def wofz(z):
    return erfcx(-1j * z)


def dawsn(z):
    return (wofz(z) - mp.exp(-z * z)) * mp.sqrt(mp.pi) / 2j


def spherical(function):
    return lambda n, x: mp.sqrt(mp.pi / 2 / x) * function(n + 0.5, x)


def off_integers(function):
    """mpmath takes a slow limit at an integer order."""
    return lambda v, x: function(v + mp.mpf(1e-18), x)


OF_ORDER = {
    "jv": (mp.besselj, WAVES),
    "yv": (off_integers(mp.bessely), WAVES),
    "iv": (mp.besseli, WAVES),
    "kv": (off_integers(mp.besselk), WAVES),
    "ive": (lambda v, x: mp.besseli(v, x) * mp.exp(-abs(x)), POSITIVE),
    "kve": (lambda v, x: off_integers(mp.besselk)(v, x) * mp.exp(x), POSITIVE),
    "hankel1": (mp.hankel1, WAVES),
    "hankel2": (mp.hankel2, WAVES),
}
OF_INTEGER = {
    "yn": OF_ORDER["yv"],
    "kn": OF_ORDER["kv"],
    "polygamma": (mp.psi, POSITIVE),
    **{f"spherical_{x}n": (spherical(OF_ORDER[f"{x}v"][0]), WAVES) for x in "jyik"},
}
PLANE = [3 + 1j, 11 + 1e-3j, 13 - 0.5j, 20 - 19j, -14 + 14j, -1e4 + 2j, 1e7 + 1j, 1 + 1e9j]
OF_ONE = {
    "cbrt": (mp.cbrt, POSITIVE),
    "dawsn": (dawsn, REAL),
    "digamma": (mp.digamma, POSITIVE + BETWEEN_POLES),
    "entr": (lambda x: -x * mp.log(x), POSITIVE),
    "erfcx": (erfcx, REAL),
    "erfi": (mp.erfi, both_signs(SMALL + MIDDLE)),
    "erfinv": (mp.erfinv, both_signs(UNIT)),
    "erfcinv": (lambda p: mp.erfinv(1 - p), [*UNIT[1:], 1.999999]),
    "ndtri": (lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1), UNIT[1:]),
    "exp1": (mp.e1, WAVES),
    "exp2": (lambda x: 2**x, both_signs(WAVES)),
    "expi": (mp.ei, both_signs(WAVES)),
    "gamma": (mp.gamma, both_signs([*SMALL, *MIDDLE[:4], 170.3])),
    "rgamma": (mp.rgamma, both_signs([*SMALL, *MIDDLE, 160.3])),
    "gammaln": (lambda x: mp.re(mp.loggamma(x)), POSITIVE + BETWEEN_POLES),
    "loggamma": (mp.loggamma, POSITIVE),
    "log1p": (mp.log1p, [*POSITIVE, -1e-20, -0.999999]),
    "log_expit": (lambda x: -mp.log1p(mp.exp(-x)), both_signs(WAVES[:8])),
    "softplus": (lambda x: mp.log1p(mp.exp(x)), both_signs(WAVES[:8])),
    "logit": (lambda p: mp.log(p / (1 - p)), UNIT),
    "log_ndtr": (lambda x: mp.log(ndtr(x)) if x < 0 else mp.log1p(-ndtr(-x)), REAL),
    "wofz": (wofz, REAL),
    **{
        f"{kind}{v}{scaled}": (functools.partial(function, v), points)
        for kind, scaled, v in itertools.product("jyik", ("", "e"), (0, 1))
        if f"{kind}v{scaled}" in OF_ORDER
        for function, points in [OF_ORDER[f"{kind}v{scaled}"]]
    },
}
# These level off, so each is given less its limit, which would drown the differences.
UP_TO_A_CONSTANT = {
    "erf": lambda x: -mp.sign(x) * 2 * ndtr(-abs(x) * mp.sqrt(2)),
    "erfc": lambda x: mp.sign(x) * 2 * ndtr(-abs(x) * mp.sqrt(2)),
    "ndtr": lambda x: -mp.sign(x) * ndtr(-abs(x)),
    "expit": lambda x: -mp.sign(x) / (1 + mp.exp(abs(x))),
    "expm1": mp.exp,
}
OF_TWO = {
    "beta": mp.beta,
    "betaln": lambda a, b: mp.log(mp.beta(a, b)),
    "rel_entr": lambda x, y: x * mp.log(x / y),
    "xlogy": lambda x, y: x * mp.log(y),
    "xlog1py": lambda x, y: x * mp.log1p(y),
}


@pytest.mark.parametrize("name", OF_ONE)
def test_functions_of_one_argument(name):
    assert not faults(lambda x: getattr(special, name)(x), *OF_ONE[name])


@pytest.mark.parametrize("name", UP_TO_A_CONSTANT)
def test_functions_that_level_off(name):
    function, points = lambda x: getattr(special, name)(x), both_signs(WAVES)
    reference = lambda x: (None, *derivatives(UP_TO_A_CONSTANT[name], x)[1:])  # noqa: E731
    assert not list(differences(function, reference, points))


@pytest.mark.parametrize("name", ["wofz", "dawsn", "erfcx"])
def test_in_the_complex_plane(name):
    assert not faults(lambda z: getattr(special, name)(z), OF_ONE[name][0], PLANE)


@pytest.mark.parametrize(
    ("name", "order"),
    [*itertools.product(OF_ORDER, [0.4, 20.5]), *itertools.product(OF_INTEGER, [0, 3])],
)
def test_functions_of_an_order(name, order):
    reference, points = (OF_ORDER | OF_INTEGER)[name]
    function = lambda x: getattr(special, name)(order, x)  # noqa: E731
    assert not faults(function, functools.partial(reference, order), points)


@pytest.mark.parametrize("other", [1e-9, 2.5, 1e9])
@pytest.mark.parametrize("name", OF_TWO)
def test_functions_of_two_arguments(name, other):
    function, reference, points = getattr(special, name), OF_TWO[name], POSITIVE[1:-1]
    assert not faults(lambda x: function(x, other), lambda x: reference(x, other), points)
    assert not faults(lambda y: function(other, y), lambda y: reference(other, y), points)


HYPERGEOMETRIC = {"hyp1f1": (0.7, 2.5), "hyp2f1": (1 / 3, 0.5, 4 / 3)}


@pytest.mark.parametrize(("name", "fixed"), HYPERGEOMETRIC.items(), ids=str)
def test_hypergeometric_functions(name, fixed):
    function, points = getattr(special, name), [-1e8, -600.0, -2.2, -1e-20, 0.3, 0.999]
    assert not faults(lambda x: function(*fixed, x), lambda x: getattr(mp, name)(*fixed, x), points)


def gamma_log_density(x, a):
    return (a - 1) * mp.log(x) - x - mp.loggamma(a)


def beta_log_density(x, a, b):
    normaliser = mp.loggamma(a + b) - mp.loggamma(a) - mp.loggamma(b)
    return (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) + normaliser


def student_log_density(t, df):
    normaliser = mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(df * mp.pi) / 2
    return normaliser - (df + 1) / 2 * mp.log1p(t * t / df)


def normal_log_density(z):
    return -z * z / 2 - mp.log(2 * mp.pi) / 2


def binomial_log_mass(k, n, p):
    return beta_log_density(p, k + 1, n - k + 1) - mp.log(n + 1)


HUGE = 1e10
AROUND_HUGE = [HUGE - 3e5, HUGE + 1e5]
# The log density, and sets of shapes, each with its points.
DISTRIBUTIONS = {
    "norm": (normal_log_density, {(): REAL}),
    "t": (student_log_density, {(0.01,): REAL, (4.0,): REAL, (1e12,): both_signs(MIDDLE)}),
    "gamma": (
        gamma_log_density,
        {(1e-9,): POSITIVE, (1.0,): POSITIVE, (2.0,): POSITIVE, (HUGE,): AROUND_HUGE},
    ),
    "beta": (
        beta_log_density,
        {(0.1, 0.3): UNIT, (2.0, 1.0): UNIT, (3.5, HUGE): [1e-10], (HUGE, HUGE): [0.5 + 4e-6]},
    ),
    "chi2": (lambda z, df: gamma_log_density(z / 2, df / 2) - mp.log(2), {(3.0,): POSITIVE}),
    "expon": (lambda z: -z, {(): POSITIVE}),
    "lognorm": (
        lambda z, s: normal_log_density(mp.log(z) / s) - mp.log(s * z),
        {(1e-3,): POSITIVE, (0.7,): POSITIVE, (30.0,): POSITIVE},
    ),
    "uniform": (lambda z: 0 * z, {(): UNIT}),
    "laplace": (lambda z: -abs(z) - mp.log(2), {(): REAL}),
    "logistic": (lambda z: -abs(z) - 2 * mp.log1p(mp.exp(-abs(z))), {(): both_signs(WAVES[:8])}),
    "cauchy": (lambda z: -mp.log1p(z * z) - mp.log(mp.pi), {(): REAL}),
    "halfnorm": (lambda z: normal_log_density(z) + mp.log(2), {(): POSITIVE}),
    "invgamma": (lambda z, a: gamma_log_density(1 / z, a) - 2 * mp.log(z), {(2.5,): POSITIVE}),
    "weibull_min": (
        lambda z, c: mp.log(c) + (c - 1) * mp.log(z) - z**c,
        {(0.05,): POSITIVE, (2.0,): POSITIVE, (9.0,): POSITIVE[:-1]},
    ),
}
# The log mass, the slope of the distribution function in the last shape, and the sets of the count
# and the other shapes, each with values of the last.
DISCRETE = {
    "poisson": (
        lambda k, mu: gamma_log_density(mu, k + 1),
        lambda k, mu: -mp.exp(gamma_log_density(mu, k + 1)),
        {(0,): POSITIVE, (1,): POSITIVE, (40,): POSITIVE, (HUGE,): AROUND_HUGE},
    ),
    "binom": (
        binomial_log_mass,
        lambda k, n, p: -n * mp.exp(binomial_log_mass(k, n - 1, p)),
        {(0, 5): UNIT, (1, 5): UNIT, (4, 5): UNIT, (3, HUGE): [1e-10], (HUGE / 2, HUGE): [0.50001]},
    ),
    "bernoulli": (lambda k, p: mp.log1p(-p), lambda k, p: -1 + 0 * p, {(0,): UNIT}),
    "nbinom": (
        lambda k, n, p: beta_log_density(p, n, k + 1) + mp.log(p / (n + k)),
        lambda k, n, p: mp.exp(beta_log_density(p, n, k + 1)),
        {(0, 0.5): UNIT, (1, 1): UNIT, (7, 3.5): UNIT, (2, HUGE): [1 - 1e-10]},
    ),
}
INCOMPLETE = {
    **dict.fromkeys(["gammainc", "gammaincc", "gammaincinv", "gammainccinv"], "gamma"),
    **dict.fromkeys(["betainc", "betaincc", "betaincinv", "betainccinv"], "beta"),
    "stdtr": "t",
}


def test_the_sweep_is_complete():
    swept = {*OF_ONE, *OF_ORDER, *OF_INTEGER, *UP_TO_A_CONSTANT, *OF_TWO, *INCOMPLETE}
    swept |= set(HYPERGEOMETRIC)
    others = {"psi", "gammasgn", "logsumexp", "softmax", "log_softmax"}  # an alias, a step, sums
    assert set(gb.xp.special.__all__) - swept == others
    assert set(FAMILIES) == {*DISTRIBUTIONS, *DISCRETE}


def normal_log_cdf(z):
    return OF_ONE["log_ndtr"][0](z)


def laplace_log_cdf(z):
    return z - mp.log(2) if z < 0 else mp.log1p(-mp.exp(-z) / 2)


# Logarithms of tails that fall exponentially. Their curvature needs more digits than SciPy has.
LOG_TAILS = {
    ("norm", "logcdf"): normal_log_cdf,
    ("norm", "logsf"): lambda z: normal_log_cdf(-z),
    ("halfnorm", "logsf"): lambda z: normal_log_cdf(-z) + mp.log(2),
    ("lognorm", "logcdf"): lambda z, s: normal_log_cdf(mp.log(z) / s),
    ("lognorm", "logsf"): lambda z, s: normal_log_cdf(-mp.log(z) / s),
    ("expon", "logsf"): lambda z: -z,
    ("laplace", "logcdf"): laplace_log_cdf,
    ("laplace", "logsf"): lambda z: laplace_log_cdf(-z),
    ("logistic", "logcdf"): OF_ONE["log_expit"][0],
    ("logistic", "logsf"): lambda z: OF_ONE["log_expit"][0](-z),
    ("weibull_min", "logsf"): lambda z, c: -(z**c),
    ("weibull_min", "logcdf"): lambda z, c: (
        mp.log(-mp.expm1(-(z**c))) if z < 1 else mp.log1p(-mp.exp(-min(z**c, 1e4)))
    ),
}


def tail_faults(kind, function, density, points):
    """`density(x)` is the slope of the distribution function, and that slope's own."""

    def reference(x):
        slope, curvature = (-each if "sf" in kind else each for each in density(x))
        if not kind.startswith("log"):
            return None, slope, curvature
        probability = mp.exp(function(x))
        return None, slope / probability, curvature / probability - (slope / probability) ** 2

    return list(differences(function, reference, points))


def quantile_faults(kind, function, density, levels):
    def reference(level):
        slope, curvature = density(function(level))
        return None, (1 if kind == "ppf" else -1) / slope, -curvature / slope**3

    return list(differences(function, reference, levels))


def method(name, kind, shapes):
    return lambda x: getattr(getattr(stats, name), kind)(x, *shapes)


def exactly(function, *shapes):
    return lambda x: function(x, *map(mp.mpf, shapes))


@functools.cache
def density_of(name, shapes, x):
    log, slope, _ = derivatives(exactly(DISTRIBUTIONS[name][0], *shapes), x)
    return mp.exp(log), mp.exp(log) * slope


@pytest.mark.parametrize(
    ("name", "shapes"),
    [(name, x) for name, (_, sets) in DISTRIBUTIONS.items() for x in sets],
    ids=str,
)
def test_distributions(name, shapes):
    log_density, points = exactly(DISTRIBUTIONS[name][0], *shapes), DISTRIBUTIONS[name][1][shapes]
    density, found = functools.partial(density_of, name, shapes), {}
    found["logpdf"] = faults(method(name, "logpdf", shapes), log_density, points)
    found["pdf"] = faults(method(name, "pdf", shapes), lambda z: mp.exp(log_density(z)), points)
    for kind in "cdf", "sf", "logcdf", "logsf":
        function = method(name, kind, shapes)
        if (name, kind) in LOG_TAILS:
            found[kind] = faults(function, exactly(LOG_TAILS[name, kind], *shapes), points)
        else:
            found[kind] = tail_faults(kind, function, density, points)
    for kind in "ppf", "isf":
        function, (low, high) = method(name, kind, shapes), getattr(stats, name).support(*shapes)
        back = method(name, "cdf" if kind == "ppf" else "sf", shapes)
        levels = [q for q in UNIT if low + 1e-100 < function(q) < min(high - 1e-6, 1e100)]
        levels = [q for q in levels if np.isclose(back(function(q)), q, 1e-6, 0)]
        found[kind] = quantile_faults(kind, function, density, levels)
    for special_name in (key for key, family in INCOMPLETE.items() if family == name):
        kind = "sf" if "cc" in special_name else "cdf"
        function = functools.partial(lambda f, x: f(*shapes, x), getattr(special, special_name))
        if special_name.endswith("inv"):
            levels = [q for q in UNIT if 1e-100 < function(q) < high - 1e-6]
            kind = "isf" if kind == "sf" else "ppf"
            found[special_name] = quantile_faults(kind, function, density, levels)
        else:
            found[special_name] = tail_faults(kind, function, density, points)
    assert not {kind: each for kind, each in found.items() if each}


@pytest.mark.parametrize(
    ("name", "kind", "x"),
    [
        *itertools.product(["t", "gamma", "chi2", "invgamma"], ["logpdf"], [1e-9, 1.7, 1e4]),
        *itertools.product(["lognorm", "weibull_min"], ["logpdf", "logcdf", "logsf"], [1e-9, 1.7]),
    ],
)
def test_distributions_in_their_shape(name, kind, x):
    log = LOG_TAILS.get((name, kind), DISTRIBUTIONS[name][0])
    function = lambda shape: getattr(getattr(stats, name), kind)(x, shape)  # noqa: E731
    shapes = [1e-12, 1e-3, 0.6, 3.0] + [30.0, 999.0, 1001.0, 1.1e4, 1e12] * (name != "weibull_min")
    assert not faults(function, lambda shape: log(mp.mpf(x), shape), shapes)


@pytest.mark.parametrize(
    ("name", "fixed"), [(name, x) for name, (*_, sets) in DISCRETE.items() for x in sets], ids=str
)
def test_discrete_distributions(name, fixed):
    log_mass, slope = (functools.partial(each, *map(mp.mpf, fixed)) for each in DISCRETE[name][:2])
    points, found = DISCRETE[name][2][fixed], {}

    def of_last(kind):
        return lambda p: getattr(getattr(stats, name), kind)(*fixed, p)

    found["logpmf"] = faults(of_last("logpmf"), log_mass, points)
    found["pmf"] = faults(of_last("pmf"), lambda p: mp.exp(log_mass(p)), points)
    for kind in "cdf", "sf", "logcdf", "logsf":
        found[kind] = tail_faults(kind, of_last(kind), lambda p: derivatives(slope, p)[:2], points)
    assert not {kind: each for kind, each in found.items() if each}


COUNTS = np.arange(6)


@pytest.mark.parametrize(
    ("function", "x", "slope", "curvature"),
    [
        (lambda mu: COUNTS**2 @ stats.poisson.pmf(COUNTS, mu), 0.0, 1, 2),
        (lambda p: COUNTS**2 @ stats.binom.pmf(COUNTS, 5, p), 0.0, 5, 40),
        (lambda p: COUNTS**2 @ stats.binom.pmf(COUNTS, 5, p), 1.0, 45, 40),
        (lambda p: stats.binom.sf(COUNTS, 5, p).sum(), 0.0, 5, 0),
        (lambda p: stats.binom.sf(COUNTS, 5, p).sum(), 1.0, 5, 0),
        (lambda p: stats.binom.logpmf(0, 5, p), 0.0, -5, -5),
        (lambda p: stats.bernoulli.pmf([0, 1], p) @ [3, 1], 0.0, -2, 0),
        (lambda p: stats.bernoulli.cdf(0, p), 1.0, -1, 0),
        (lambda p: COUNTS @ stats.nbinom.pmf(COUNTS, 3, p), 1.0, -3, 6),
        (lambda c: stats.weibull_min.logsf([0, np.e], c).sum(), 1.0, -np.e, -np.e),
        (lambda c: stats.weibull_min.pdf(0, c) + stats.weibull_min.cdf(0, c), 2.0, 0, 0),
        (lambda s: stats.lognorm.pdf(0, s) + stats.lognorm.logsf(0, s), 2.0, 0, 0),
        (lambda s: stats.gamma.cdf([0, np.inf], 0.5, scale=s).sum(), 2.0, 0, 0),
        (lambda x: stats.gamma.pdf(x, 2), 0.0, 1, -2),
        (lambda x: stats.beta.pdf(x, 2, 2), 1.0, -6, -12),
        (lambda x: special.gammainc(2, x), 0.0, 0, 1),
        (lambda x: stats.dirichlet.pdf([x, 0.5], [2, 1, 1]), 0.0, 6, 0),
        (lambda q: stats.expon.ppf(q), 0.0, 1, 1),
        (lambda q: stats.beta.isf(q, 1, 2), 1e-40, -0.5e20, 0.25e60),
        (lambda x: stats.t.cdf(x, np.inf), 1.0, stats.norm.pdf(1), -stats.norm.pdf(1)),
        (lambda x: stats.t.logpdf(x, np.inf), 3.0, -3, -1),
        (lambda df: stats.t.logpdf(3.0, df), np.inf, 0, 0),
        (lambda x: special.stdtr(3, x) + special.gammainc(3, x), np.inf, 0, 0),
    ],
)
def test_at_the_very_end_of_a_range(function, x, slope, curvature):
    first = gb.grad(gb.differentiable(function))
    np.testing.assert_allclose([first(x), gb.grad(first)(x)], [slope, curvature], 1e-9, 1e-12)


@pytest.mark.parametrize("kind", ["pdf", "logpdf", "cdf", "logsf", "ppf"])
@pytest.mark.parametrize("arguments", [(np.nan, 2, 0, 1), (0.5, 2, np.nan, 1), (0.5, 2, 0, -1)])
def test_a_nan_has_a_nan_gradient(kind, arguments):
    function = lambda x: getattr(stats.lognorm, kind)(*x)  # noqa: E731
    assert np.isnan(gb.grad(gb.differentiable(function))(np.array(arguments, float))).all()


def test_a_nan_that_is_left_out_sends_no_gradient():
    function = lambda p: np.nansum(stats.norm.logpdf([1, np.nan], *p))  # noqa: E731
    np.testing.assert_allclose(gb.grad(gb.differentiable(function))(np.array([0, 0.5])), [4, 6])


def test_two_points_that_are_close_beside_a_third():
    function = lambda x: distance.cdist(x, [[0, 0], [1e8, 1e8]])[0, 0]  # noqa: E731
    found = gb.grad(gb.differentiable(function))(np.array([[6e-10, 8e-10]]))
    np.testing.assert_allclose(found, [[0.6, 0.8]])

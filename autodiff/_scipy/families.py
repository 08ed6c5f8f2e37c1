"""The distributions of one variable in `scipy.stats`, each with location 0 and scale 1."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import raw
from gradbridge.autodiff._ops.entropy import log_expit
from gradbridge.autodiff._ops.special import log_ndtr
from gradbridge.autodiff._scipy.densities import (
    Density,
    Power,
    beta,
    gamma,
    log1p_square,
    normal,
    student,
)
from gradbridge.autodiff._scipy.special import betainccinv, betaincinv
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._types import Operand

_LOG_2 = math.log(2)


class Family(NamedTuple):
    """One distribution's formulas.

    Each takes a point of the support, and then the shape parameters.

    Attributes:
        density: Gives a `Density`. For a discrete distribution, that is the probability mass.
        by_shape: The derivative of the distribution function with respect to the last shape
            parameter, divided by the density. None if it is unknown, and a tracked shape is then
            refused.
        cdf_density: For a discrete distribution, what `by_shape` was divided by, if that is not
            `density`.
        closed_forms: Formulas for methods such as "logsf", by name. Only their derivatives are
            used, so they may be off by a constant. They serve where the general rule, the density
            over the probability, would cancel.
    """

    density: Function
    by_shape: Function | None = None
    cdf_density: Function | None = None
    closed_forms: Mapping[str, Function] = {}


def _symmetric(log_cdf: Function) -> dict[str, Function]:
    """The closed forms of a distribution that is symmetric about 0."""
    return {"logcdf": log_cdf, "logsf": lambda z: log_cdf(-z)}


def _above_zero(function: Function, at_zero: float) -> Function:
    """Extend a function of positive points to 0, where it is `at_zero` and all its slopes are 0."""

    def guarded(z: Operand, *shapes: Operand) -> Dense:
        zero = raw(z) == 0
        return xp.where(zero, at_zero, function(xp.where(zero, 1.0, z), *shapes))

    return guarded


def _vanishing(log_density: Function) -> Function:
    """A `Family.density` from its logarithm, for a density that is flat and 0 at the point 0."""
    return lambda *operands: Density(_above_zero(log_density, -np.inf)(*operands))


def _laplace_log_cdf(z: Operand) -> Dense:
    low = raw(z) < 0
    return xp.where(low, z, xp.log1p(xp.exp(-xp.where(low, 0.0, z)) / -2))


def _weibull_log_cdf(z: Dense, c: Dense) -> Dense:
    """`log(1 - exp(-z ** c))`. For a small `z ** c`, it is `c * log(z)` plus a series."""
    hazard = z**c
    small = raw(hazard) < 1e-2
    near, far = xp.where(small, hazard, 0.0), xp.where(small, 1.0, hazard)
    series = c * xp.log(z) - near / 2 + near**2 / 24 - near**4 / 2880
    return xp.where(small, series, xp.log1p(-xp.exp(-far)))


def _binomial(k: Dense, n: Dense, p: Operand) -> Density:
    return beta(p, k + 1, n - k + 1).times_exp(-xp.log1p(n))


def _negative_binomial(k: Dense, n: Dense, p: Operand) -> Density:
    return beta(p, n + 1, k + 1).times_exp(-xp.log1p(k / n) - xp.log1p(n + k))


FAMILIES: dict[str, Family] = {
    "norm": Family(normal, closed_forms=_symmetric(log_ndtr)),
    "t": Family(student),
    "gamma": Family(gamma),
    "beta": Family(
        beta,
        closed_forms={
            "ppf": lambda q, a, b: betaincinv(a, b, q),
            "isf": lambda q, a, b: betainccinv(a, b, q),
        },
    ),
    "chi2": Family(lambda z, df: gamma(z / 2, df / 2).times_exp(-_LOG_2)),
    "expon": Family(lambda z: Density(-z), closed_forms={"logsf": lambda z: -z}),
    "lognorm": Family(
        _vanishing(lambda z, s: normal(xp.log(z) / s).log() - xp.log(s) - xp.log(z)),
        by_shape=_above_zero(lambda z, s: -z * xp.log(z) / s, 0.0),
        closed_forms={
            "logcdf": lambda z, s: log_ndtr(xp.log(z) / s),
            "logsf": _above_zero(lambda z, s: log_ndtr(-xp.log(z) / s), 0.0),
        },
    ),
    "uniform": Family(lambda z: Density(0 * z)),
    "laplace": Family(
        lambda z: Density(-abs(z) - _LOG_2), closed_forms=_symmetric(_laplace_log_cdf)
    ),
    "logistic": Family(
        lambda z: Density(log_expit(z) + log_expit(-z)), closed_forms=_symmetric(log_expit)
    ),
    "cauchy": Family(lambda z: Density(-log1p_square(z) - math.log(math.pi))),
    "halfnorm": Family(
        lambda z: normal(z).times_exp(_LOG_2), closed_forms={"logsf": lambda z: log_ndtr(-z)}
    ),
    "invgamma": Family(_vanishing(lambda z, a: gamma(1 / z, a).log() - 2 * xp.log(z))),
    "weibull_min": Family(
        lambda z, c: Density(xp.log(c) - z**c, (Power(z, c - 1),)),
        by_shape=lambda z, c: z * xp.log(z) / c,
        closed_forms={
            "cdf": lambda z, c: -xp.exp(-(z**c)),
            "sf": lambda z, c: xp.exp(-(z**c)),
            "logcdf": _weibull_log_cdf,
            "logsf": lambda z, c: -(z**c),
        },
    ),
    "poisson": Family(lambda k, mu: gamma(mu, k + 1), by_shape=lambda k, mu: -1.0),
    "binom": Family(
        _binomial, by_shape=lambda k, n, p: -1.0, cdf_density=lambda k, n, p: beta(p, k + 1, n - k)
    ),
    "bernoulli": Family(
        lambda k, p: Density(0 * p, (Power(p, k), Power(p, 1 - k, mirrored=True))),
        by_shape=lambda k, p: -1.0,
        cdf_density=lambda k, p: Density(0 * p),
    ),
    "nbinom": Family(
        _negative_binomial,
        by_shape=lambda k, n, p: 1.0,
        cdf_density=lambda k, n, p: beta(p, n, k + 1),
    ),
}

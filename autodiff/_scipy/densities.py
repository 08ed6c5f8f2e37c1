"""The densities behind SciPy's distributions and its incomplete gamma and beta functions.

Each is written so that its first two derivatives are accurate in the far tails, at the edges of its
support, and for huge parameters.
"""

import math
from typing import NamedTuple

import numpy as np

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating, raw
from gradbridge.autodiff._ops.gamma import betaln
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._types import Operand

LOG_ROOT_2PI = math.log(2 * math.pi) / 2
# Above this value of a parameter, the terms of a log density cancel, and Stirling's series is
# exact.
_HUGE = 1e3


class Power(NamedTuple):
    """A factor `x ** exponent` or, if it is `mirrored`, `(1 - x) ** exponent`."""

    x: Dense
    exponent: Dense
    mirrored: bool = False

    @property
    def base(self) -> Dense:
        return 1 - self.x if self.mirrored else self.x

    def log(self, unless: np.ndarray | bool = False) -> Dense:
        """The factor's logarithm, but 0 in the elements of `unless`.

        0 ** 0 counts as a constant 1.
        """
        unless = unless | ((raw(self.exponent) == 0) & (raw(self.base) == 0))
        x = xp.where(unless, float(not self.mirrored), self.x) if np.any(unless) else self.x
        return self.exponent * (xp.log1p(-x) if self.mirrored else xp.log(x))


class Density(NamedTuple):
    """A density as `exp(rest)` times some `powers`, which are kept apart as they may be 0."""

    rest: Dense
    powers: tuple[Power, ...] = ()

    def log(self) -> Dense:
        return sum((each.log() for each in self.powers), self.rest)

    def value(self) -> Dense:
        """The density.

        A low power of a base near 0 is a plain factor, as `log` has no slope at 0.
        """
        log, factors = self.rest, []
        for power in self.powers:
            base, exponent = raw(power.base), raw(power.exponent)
            direct = (base == 0) | ((base < 1e-3) & (exponent <= 2))
            log = log + power.log(unless=direct)
            if np.any(direct):
                factors.append(xp.where(direct, power.base, 1.0) ** power.exponent)
        return math.prod(factors, start=xp.exp(log))

    def times_exp(self, log: Operand) -> "Density":
        return self._replace(rest=self.rest + log)


def normal(z: Dense) -> Density:
    return Density(z * (z / -2) - LOG_ROOT_2PI)


def _stirling_error(a: Dense) -> Dense:
    """`gammaln(a)` less `(a - 1 / 2) log(a) - a + log(2 pi) / 2`, for a huge `a`."""
    return (1 / 12 - (1 / a) ** 2 / 360) / a


def _deviance(count: Dense, expected: Dense) -> Dense:
    """`count * log(count / expected) + expected - count`, where the two are near each other."""
    excess = (expected - count) / count
    return count * (excess - xp.log1p(excess))


def _near(x: Operand, y: Operand) -> np.ndarray:
    """Where `x` is within half of `y`."""
    return abs(raw(x) - raw(y)) < raw(y) / 2


def _with_log_where(chosen: np.ndarray, log: Operand, density: Density) -> Density:
    """The density, with its logarithm replaced by `log` in the `chosen` elements."""
    powers = (x._replace(exponent=xp.where(chosen, 0.0, x.exponent)) for x in density.powers)
    return Density(xp.where(chosen, log, density.rest), tuple(powers))


def gamma(x: Operand, a: Operand) -> Density:
    """The density of the gamma distribution with shape `a`."""
    x, a = floating(x), floating(a)
    density = Density(-x - xp.gammaln(a), (Power(x, a - 1),))
    if not np.any(huge := (raw(a) > _HUGE) & _near(x, a)):
        return density
    x, a = (xp.where(huge, each, _HUGE) for each in (x, a))
    log = xp.log(a) / 2 - xp.log(x) - _deviance(a, x) - _stirling_error(a) - LOG_ROOT_2PI
    return _with_log_where(huge, log, density)


def beta(x: Operand, a: Operand, b: Operand) -> Density:
    """The density of the beta distribution."""
    x, a, b = map(floating, (x, a, b))
    density = Density(-betaln(a, b), (Power(x, a - 1), Power(x, b - 1, mirrored=True)))
    huge = (raw(a) > _HUGE) & (raw(b) > _HUGE)
    if not np.any(huge := huge & _near((a + b) * x, a) & _near((a + b) * (1 - x), b)):
        return density
    x, a, b = xp.where(huge, x, 0.5), xp.where(huge, a, _HUGE), xp.where(huge, b, _HUGE)
    spread = (xp.log(a) + xp.log(b) - xp.log(a + b)) / 2 - xp.log(x) - xp.log1p(-x)
    errors = _stirling_error(a) + _stirling_error(b) - _stirling_error(a + b)
    deviance = _deviance(a, (a + b) * x) + _deviance(b, (a + b) * (1 - x))
    return _with_log_where(huge, spread - deviance - errors - LOG_ROOT_2PI, density)


def log1p_square(z: Dense) -> Dense:
    """`log(1 + z * z)`, without overflow."""
    if not np.any(far := abs(raw(z)) > 1e50):
        return xp.log1p(z * z)
    near = xp.where(far, 0.0, z)
    return xp.log1p(near * near) + 2 * xp.log(abs(xp.where(far, z, 1.0)))


def student(t: Operand, df: Operand) -> Density:
    """The density of Student's t. For a huge `df` it is a series in `1 / df`, valid at infinity."""
    t, df = floating(t), floating(df)
    many = raw(df) > _HUGE
    few, step = xp.where(many, 1.0, df), 1 / xp.where(many, df, _HUGE)
    constant = -betaln(few / 2, 0.5) - xp.log(few) / 2
    if np.any(many):
        constant = xp.where(many, step**3 / 24 - step / 4 - LOG_ROOT_2PI, constant)
    central = many & (abs(raw(t)) < 0.1 * np.sqrt(raw(df)))
    outer_df = xp.where(central, 1.0, df) if np.any(central) else df
    kernel = (outer_df + 1) * log1p_square(t / xp.sqrt(outer_df))
    if np.any(central):
        square = xp.where(central, t, 0.0) ** 2
        series = sum((-step * square) ** power / (power + 1) for power in range(1, 9))
        kernel = xp.where(central, (1 + step) * square * (1 + series), kernel)
    return Density(constant - kernel / 2)

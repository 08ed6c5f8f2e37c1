"""`multivariate_normal` and `dirichlet` of `scipy.stats`, frozen or not."""

import functools
import math

import numpy as np
from scipy import stats

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._scipy.densities import Density, Power
from gradbridge.autodiff._scipy.mechanisms import with_checked_value
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import PATHS, SciPyCall, register
from gradbridge.autodiff._scipy.systems import hermitian
from gradbridge.autodiff._scipy.values import (
    Dense,
    SciPyObject,
    SciPyValue,
    copied,
    is_tracked,
    plain,
)
from gradbridge.autodiff._types import Operand


def _covariance(cov: SciPyValue, size: int | None) -> Dense:
    """The covariance matrix for SciPy's `cov`, which may also be None, a number or a diagonal."""
    cov = floating(
        cov.covariance if isinstance(cov, stats.Covariance) else 1 if cov is None else cov
    )
    size = size or (len(cov) if cov.ndim else 1)
    return cov if cov.ndim == 2 else cov * np.eye(size)


def _normal(
    call: SciPyCall, x: Operand | None, mean: Operand, cov: object, /, **_: object
) -> Dense:
    mean = None if mean is None else xp.reshape(floating(mean), -1)
    matrix = hermitian(_covariance(cov, None if mean is None else len(mean)), lower=True)
    size = len(matrix)
    mean = np.zeros(size) if mean is None else mean
    if np.linalg.matrix_rank(plain(matrix), hermitian=True) < size:
        raise call.refusal("with a singular covariance", "Add a little to its diagonal")
    constant = size * math.log(2 * math.pi) + xp.linalg.slogdet(matrix).logabsdet
    if x is None:  # `entropy`, the one method that takes no point
        return (constant + size) / 2
    offsets = xp.reshape(floating(x), (-1, 1)) if size == 1 else floating(x)
    offsets = xp.reshape(offsets - mean, (-1, size))
    distances = xp.sum(offsets * xp.linalg.solve(matrix, offsets.T).T, -1)
    return _density_or_log(call, -(constant + distances) / 2)


def _dirichlet(call: SciPyCall, x: Operand, alpha: Operand, /, **_: object) -> Dense:
    x, alpha = floating(x), floating(alpha)
    if len(x) < len(alpha):  # the last share is left out
        x = xp.concat([x, 1 - xp.sum(x, 0, keepdims=True)])
    normaliser = xp.gammaln(xp.sum(alpha)) - xp.sum(xp.gammaln(alpha))
    power = Power(x.T, alpha - 1)
    if call.function.__name__ == "pdf" and not plain(x).all():  # a share of 0 has no logarithm
        factors = Density(xp.zeros_like(x.T), (power,)).value()
        return xp.exp(normaliser) * xp.prod(factors, -1)
    return _density_or_log(call, normaliser + xp.sum(power.log(), -1))


def _density_or_log(call: SciPyCall, log_density: Dense) -> Dense:
    """The density if the call is to `pdf`, and otherwise its logarithm."""
    return xp.exp(log_density) if call.function.__name__ == "pdf" else log_density


def _freeze_normal(call: SciPyCall, mean: Operand, cov: object, /, **_: object) -> TrackedObject:
    cov = copied(cov)
    frozen = call(mean=copied(mean) if is_tracked(mean) else mean, cov=cov)
    mean = xp.reshape(floating(mean), -1) if is_tracked(mean) else frozen.mean
    cov = _covariance(cov, frozen.dim) if is_tracked(cov) else frozen.cov
    return TrackedObject(frozen, "dim allow_singular", mean=mean, cov=cov)._built_on(mean)


def _freeze_dirichlet(call: SciPyCall, alpha: Operand, /, **_: object) -> TrackedObject:
    alpha = floating(alpha)
    return TrackedObject(call(alpha=copied(alpha)), alpha=alpha)._built_on(alpha)


def _declare(name: str, methods: str, body: Function, freeze: Function, **example: object) -> None:
    """Register the rules of one distribution, for its methods both unfrozen and frozen.

    Args:
        body: The formula for all of `methods`. It takes the point, and then the parameters.
        freeze: The rule that makes a frozen distribution.
        example: Valid parameters, by the names under which a frozen distribution has them. SciPy's
            frozen class is private, so it is found by making an instance.
    """

    def unfrozen(call: SciPyCall, *operands: object, **options: object) -> Dense:
        return with_checked_value(call, call(), body(call, *operands))

    def frozen(call: SciPyCall, self: SciPyObject, x: Operand | None, /) -> Dense:
        return unfrozen(call, x, *(getattr(self, key) for key in example))

    family, path = getattr(stats, name), f"scipy.stats.{name}"
    PATHS.append(("stats", name))
    register(path, type(family).__call__, freeze)
    for method in methods.split():
        register(f"{path}.{method}", getattr(type(family), method), functools.wraps(body)(unfrozen))
        register(f"{path}.{method}", getattr(type(family(**example)), method), frozen)


_declare("multivariate_normal", "pdf logpdf entropy", _normal, _freeze_normal, mean=0, cov=1)
_declare("dirichlet", "pdf logpdf", _dirichlet, _freeze_dirichlet, alpha=[1, 1])

"""Repeated eigenvalues and singular values, whose vectors are any basis of their space.

The rules of `eigh`, `eig` and `svd` divide by the gaps between values, and leave out the terms of a
repeated one. Backward cannot see what those would be: for the matrix logarithm at the identity, the
vectors' gradient is exactly 0, just as if they went unused. But whatever basis is chosen, the
values' gradient is the diagonal of the true gradient in that basis. So the forward turns each such
basis a little, in no special direction. If the equal values still get equal gradients, then the
true one is a multiple of the identity on their space, and the missing terms are indeed 0.

Throughout, `slopes` is the gradient of the values, and `pulls` the size of each vector's gradient.
"""

import math
from typing import NoReturn

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._ops.arrays import constant, is_complex, library, on_host, raw
from gradbridge.autodiff._ops.dtypes import finfo
from gradbridge.autodiff._ops.logic import where
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped

_ORDERS = 4  # of derivatives, whose rounding is estimated


def refuse() -> NoReturn:
    raise BridgeRuntimeError(
        "The result depends on the vectors of an eigenvalue or singular value that is repeated, or "
        "too nearly so, and those have no derivative. A second derivative of the values uses them "
        "too. Slice off the vectors and values that you need, take a sum over all values from "
        "eigvalsh or svdvals, use float64, or give the whole matrix function its derivative with "
        "gb.primitive."
    )


def _unknown(x: Tensor, order: int = 1) -> Tensor:
    """Zeros that stand for the terms left out. Their derivative of this order by `x` raises."""

    def backward(grads: tuple[Operand, ...], ghosts: object) -> list[Result]:
        if order == 1:
            refuse()
        return [grads[0] * _unknown(x, order - 1) if type(grads[0]) is Tensor else None]

    zeros = library(x).zeros(x.shape, raw(x))
    return attach("a repeated value", [x], [zeros], library(x), backward)[0]


def _up_to(order: int | None, gradient: Shaped, values: Operand) -> Shaped:
    """The gradient, changed so that its derivative of this order raises.

    The marker is a factor, since forward mode would drop a summand that is constant in the
    gradient.
    """
    if order == 0:
        refuse()
    if order is None or type(values) is not Tensor:
        return gradient
    return gradient * (1 + _unknown(values, order)[..., :1, None])


class Spectrum:
    """The values of a decomposition, on the host, and which of them rounding cannot tell apart."""

    def __init__(self, values: Operand) -> None:
        self.values, self.eps = on_host(values), float(finfo(values).eps)
        self.scale = np.abs(self.values).max(-1, keepdims=True, initial=0)
        self.rounding = self.scale * max(4 * self.eps, 1e-13)
        self.tolerance = self.eps**0.25  # the share of a gradient that may be noise
        with np.errstate(invalid="ignore"):
            self.gaps = np.abs(self.values[..., None, :] - self.values[..., None])
        np.einsum("...ii->...i", self.gaps)[...] = np.nan  # no value is close to itself
        self.repeated = self.gaps <= self.rounding[..., None]

    def free(self, u: Shaped, v: Shaped) -> np.ndarray:
        """Which singular values are zeros whose left and right vectors can turn separately."""
        null = self.values <= self.rounding
        if u.shape[-2] == v.shape[-2] and not is_complex(u):
            return null & self.repeated.any(-1)
        return null

    def turned(self, vectors: Array) -> Array:
        """The vectors, in a slightly different basis for each repeated value."""
        if not self.repeated.any():
            return vectors
        turn = self._turn(vectors, self.repeated, 0)
        extra = (0, vectors.shape[-1] - turn.shape[-1])  # the vectors that only complete a basis
        turn = np.pad(turn, [*[(0, 0)] * (turn.ndim - 2), extra, extra])
        return vectors + vectors @ _beside(turn, vectors)

    def freed(self, vectors: Array, free: np.ndarray, seed: int) -> Array:
        """The singular vectors of one side, with those of `free` turned within the null space."""
        if not free.any():
            return vectors
        extra = np.repeat(free.any(-1, keepdims=True), vectors.shape[-1] - free.shape[-1], -1)
        free = np.concatenate([free, extra], -1)
        turn = _beside(self._turn(vectors, free[..., None] & free[..., None, :], seed), vectors)
        push = _beside(self._noise(vectors, vectors.shape[-2:], seed) * free[..., None, :], vectors)
        return vectors + push + vectors @ (turn - adjoint(vectors) @ push)

    def _noise(self, like: Array, shape: tuple[int, ...], seed: int) -> np.ndarray:
        """So small that its square, by which it spoils orthogonality, is lost in rounding."""
        rng = np.random.default_rng(seed)
        real, imag = rng.uniform(0.5, 1, (2, *shape)) * rng.choice((-1, 1), (2, *shape))
        return (real + 1j * imag if is_complex(like) else real) * math.sqrt(self.eps / max(shape))

    def _turn(self, like: Array, pairs: np.ndarray, seed: int) -> np.ndarray:
        upper = np.triu(self._noise(like, pairs.shape[-2:], seed))
        return (upper - upper.conj().T) * pairs

    def over_gaps(
        self, x: Shaped, values: Shaped, grad_values: Shaped | None, *grad_vectors: Shaped
    ) -> Result:
        """`x[i, j] / (values[j] - values[i])`, and 0 where those values are the same."""
        same = constant(self.repeated | np.eye(x.shape[-1], dtype=bool), x)
        out = where(same, 0, x / where(same, 1, values[..., None, :] - values[..., None]))
        if not self._any_small(self.gaps, out):
            return out
        slopes, pulls = self._on_host(grad_values), _pulls(grad_vectors)
        self._check_repeated(slopes, pulls)
        errors = _paired(self._errors(slopes, pulls))
        order = self._noisy_order(np.abs(on_host(out)), errors, self.gaps, slopes, pulls)
        out = _up_to(order, out, values)
        return out + _unknown(x) if type(x) is Tensor and self.repeated.any() else out

    def near_zeros(
        self, total: Shaped, values: Operand, grad_values: Shaped | None, *grad_vectors: Shaped
    ) -> Result:
        """The gradient of `svd`, where its rule has divided by the singular values themselves."""
        if not self._any_small(self.values[..., None, :], total):
            return total
        slopes, pulls = self._on_host(grad_values), _pulls(grad_vectors)
        errors, divisors = self._errors(slopes, pulls)[..., None, :], self.values[..., None, :]
        order = self._noisy_order(np.abs(on_host(total)), errors, divisors, slopes, pulls)
        return _up_to(order, total, values)

    def _any_small(self, divisors: np.ndarray, gradient: Operand) -> bool:
        """Whether rounding could matter to the gradient, or to its derivatives if it has any."""
        power = 1 / _ORDERS if type(gradient) is Tensor else 1
        limit = self.scale[..., None] * (8 * self.eps / self.tolerance) ** power
        return bool((divisors <= limit).any())

    def _on_host(self, grad_values: Shaped | None) -> np.ndarray:
        return np.zeros_like(self.values) if grad_values is None else on_host(grad_values)

    def _check_repeated(self, slopes: np.ndarray, pulls: np.ndarray) -> None:
        if (self.repeated & (pulls[..., None] > 0)).any():
            refuse()
        # Values that differ by rounding may get gradients that differ by a multiple of that.
        sizes = np.abs(self.values)
        split = np.nan_to_num(self.gaps / np.maximum(sizes[..., None], sizes[..., None, :]))
        allowed = np.minimum(8 * self.eps + 100 * split, 1e-2) * _largest(slopes)[..., None]
        if (self.repeated & (np.abs(slopes[..., None] - slopes[..., None, :]) > allowed)).any():
            refuse()

    def _errors(self, slopes: np.ndarray, pulls: np.ndarray) -> np.ndarray:
        """The rounding that each vector brings to a numerator, where two equal terms may cancel."""
        return self.eps * np.where(pulls > 0, pulls + np.abs(self.values * slopes), 0)

    @np.errstate(all="ignore")
    def _noisy_order(
        self,
        quotients: np.ndarray,
        errors: np.ndarray,
        divisors: np.ndarray,
        slopes: np.ndarray,
        pulls: np.ndarray,
    ) -> int | None:
        """After how many further derivatives rounding would swamp the gradient, if it does.

        Each divides the errors again. The true terms grow that fast only if they are large already.
        """
        divisors = np.where(divisors > self.rounding[..., None], divisors, np.inf).astype(float)
        noise, smooth = errors / divisors, (np.abs(slopes) + pulls / self.scale).astype(float)
        growth = quotients / (self.scale * _largest(smooth))[..., None]
        for order in range(_ORDERS):
            size = _length(quotients, (-2, -1)) + _length(smooth, -1)
            if (_length(noise, (-2, -1)) > self.tolerance * size).any():
                return order
            noise, quotients, smooth = noise / divisors, quotients * growth, smooth / self.scale
        return None

    def at_zeros(
        self, total: Operand, free: np.ndarray, grad_values: Shaped | None, *grad_vectors: Shaped
    ) -> Result:
        """The gradient of `svd`, if the vectors of the `free` values have no part in it.

        Their gradient must vanish with the value. If it has vanished, so must the value's own.
        """
        if not free.any():
            return total
        slopes, pulls = np.abs(self._on_host(grad_values)), _pulls(grad_vectors)
        small = np.where(self.values == 0, 8 * self.eps, 100 * self.rounding / self.scale)
        hidden = (pulls == 0) & (slopes > small * _largest(slopes))
        if (free & (hidden | (pulls > math.sqrt(self.eps) * _largest(pulls)))).any():
            refuse()
        return total + _unknown(total) if type(total) is Tensor else total


def _beside(host: np.ndarray, like: Array) -> Array:
    return constant(host, like, dtype_of(like))


def _pulls(grad_vectors: tuple[Shaped, ...]) -> np.ndarray:
    """The size of each vector's gradient, summed over the sides."""
    return np.sum([np.abs(on_host(each)).max(-2) for each in grad_vectors], 0)


def _paired(x: np.ndarray) -> np.ndarray:
    return x[..., None] + x[..., None, :]


def _largest(x: np.ndarray) -> np.ndarray:
    return np.abs(x).max(-1, keepdims=True)


def _length(x: np.ndarray, axis: int | tuple[int, int]) -> np.ndarray:
    return np.linalg.vector_norm(x.astype(float), axis=axis)

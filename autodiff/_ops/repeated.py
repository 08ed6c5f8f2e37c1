"""Repeated eigenvalues and singular values, whose vectors are any basis of their space.

The rules of `eigh`, `eig` and `svd` divide by the gaps between values, and must leave out the terms
whose gap is 0. That is right for some losses, such as a sum over all values, and wrong for others.
This file tells the two apart, and refuses the second kind.

Backward alone cannot tell: for the matrix logarithm at the identity, the vectors' gradient is
exactly 0, just as if they went unused. But in any basis, the values' gradient is the diagonal of
the true gradient. So the forward *perturbs* each such basis a little, in a pseudo-random direction.
If the equal values still get equal gradients, then the true gradient is a multiple of the identity
on their space, and the missing terms are indeed 0.

Throughout, `value_grads` is the gradient of the values, on the host, and `vector_grads` has the
size of each vector's gradient.
"""

import math
from typing import NoReturn

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._ops.arrays import (
    constant,
    constant_like,
    is_complex,
    library,
    on_host,
    raw,
)
from gradbridge.autodiff._ops.dtypes import finfo
from gradbridge.autodiff._ops.logic import where
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped

_ORDERS = 4  # rounding errors are estimated for so many orders of derivative


def refuse() -> NoReturn:
    raise BridgeRuntimeError(
        "The result depends on the vectors of an eigenvalue or singular value that is repeated, or "
        "too nearly so, and those have no derivative. A second derivative of the values uses them "
        "too. Slice off the vectors and values that you need, take a sum over all values from "
        "eigvalsh or svdvals, use float64, or give the whole matrix function its derivative with "
        "gb.primitive."
    )


def _refusing_zeros(x: Tensor, order: int = 1) -> Tensor:
    """Zeros in place of the terms left out. Their derivative of this order by `x` raises."""

    def backward(grads: tuple[Operand, ...], ghosts: object) -> list[Result]:
        if order == 1:
            refuse()
        return [grads[0] * _refusing_zeros(x, order - 1) if type(grads[0]) is Tensor else None]

    zeros = library(x).zeros(x.shape, raw(x))
    return attach("a repeated value", [x], [zeros], library(x), backward)[0]


def _refusing_order(order: int | None, gradient: Shaped, values: Operand) -> Shaped:
    """The gradient with the same values, but whose derivative of this order raises.

    Order 0 raises now, and None never does. The refusal enters as a factor of 1, since forward mode
    would drop an added term that does not depend on the incoming gradient.
    """
    if order == 0:
        refuse()
    if order is None or type(values) is not Tensor:
        return gradient
    return gradient * (1 + _refusing_zeros(values, order)[..., :1, None])


class Spectrum:
    """The values of a decomposition, on the host, and which of them rounding cannot tell apart.

    Attributes:
        scale: The largest magnitude among each matrix's values.
        rounding: Two values that differ by no more than this count as one repeated value.
        tolerance: The share of a gradient that may be rounding error before it is refused.
        gaps: The distance between each pair of values, with NaN on the diagonal.
        repeated: For each pair of values, whether it counts as repeated.
    """

    def __init__(self, values: Operand) -> None:
        self.values, self.eps = on_host(values), float(finfo(values).eps)
        self.scale = np.abs(self.values).max(-1, keepdims=True, initial=0)
        self.rounding = self.scale * max(4 * self.eps, 1e-13)
        self.tolerance = self.eps**0.25
        with np.errstate(invalid="ignore"):
            self.gaps = np.abs(self.values[..., None, :] - self.values[..., None])
        np.einsum("...ii->...i", self.gaps)[...] = np.nan  # no value is close to itself
        self.repeated = self.gaps <= self.rounding[..., None]

    def null_values(self, u: Shaped, v: Shaped) -> np.ndarray:
        """Which singular values are zeros whose left and right vectors are independently arbitrary.

        A single zero of a real square matrix is not: its vectors are fixed up to their signs.
        """
        null = self.values <= self.rounding
        if u.shape[-2] == v.shape[-2] and not is_complex(u):
            return null & self.repeated.any(-1)
        return null

    def perturb_repeated(self, vectors: Array) -> Array:
        """The vectors, in a slightly different basis for each repeated value."""
        if not self.repeated.any():
            return vectors
        rotation = self._small_rotation(vectors, self.repeated, 0)
        extra = (
            0,
            vectors.shape[-1] - rotation.shape[-1],
        )  # the vectors that only complete a basis
        rotation = np.pad(rotation, [*[(0, 0)] * (rotation.ndim - 2), extra, extra])
        return vectors + vectors @ constant_like(rotation, vectors)

    def perturb_null_space(self, vectors: Array, null: np.ndarray, seed: int) -> Array:
        """One side's singular vectors, with the `null` values' perturbed in the null space."""
        if not null.any():
            return vectors
        extra = np.repeat(null.any(-1, keepdims=True), vectors.shape[-1] - null.shape[-1], -1)
        null = np.concatenate([null, extra], -1)
        rotation = constant_like(
            self._small_rotation(vectors, null[..., None] & null[..., None, :], seed), vectors
        )
        shift = constant_like(
            self._noise(vectors, vectors.shape[-2:], seed) * null[..., None, :], vectors
        )
        return vectors + shift + vectors @ (rotation - adjoint(vectors) @ shift)

    def _noise(self, like: Array, shape: tuple[int, ...], seed: int) -> np.ndarray:
        """Random entries whose square, which spoils orthogonality, is lost in rounding."""
        rng = np.random.default_rng(seed)
        real, imag = rng.uniform(0.5, 1, (2, *shape)) * rng.choice((-1, 1), (2, *shape))
        return (real + 1j * imag if is_complex(like) else real) * math.sqrt(self.eps / max(shape))

    def _small_rotation(self, like: Array, pairs: np.ndarray, seed: int) -> np.ndarray:
        """A skew-Hermitian matrix S, so that `1 + S` rotates these pairs of vectors a little."""
        upper = np.triu(self._noise(like, pairs.shape[-2:], seed))
        return (upper - upper.conj().T) * pairs

    def divide_by_gaps(
        self, x: Shaped, values: Shaped, grad_values: Shaped | None, *grad_vectors: Shaped
    ) -> Result:
        """`x[i, j] / (values[j] - values[i])`, and 0 where those values are the same.

        It raises if that 0 would be wrong, or if a small gap would magnify rounding too much.
        """
        same = constant(self.repeated | np.eye(x.shape[-1], dtype=bool), x)
        out = where(same, 0, x / where(same, 1, values[..., None, :] - values[..., None]))
        if not self._any_small(self.gaps, out):
            return out
        value_grads, vector_grads = self._on_host(grad_values), _sizes_of_grads(grad_vectors)
        self._check_repeated(value_grads, vector_grads)
        errors = _pairwise_sums(self._numerator_errors(value_grads, vector_grads))
        order = self._first_noisy_order(
            np.abs(on_host(out)), errors, self.gaps, value_grads, vector_grads
        )
        out = _refusing_order(order, out, values)
        return out + _refusing_zeros(x) if type(x) is Tensor and self.repeated.any() else out

    def check_small_values(
        self, total: Shaped, values: Operand, grad_values: Shaped | None, *grad_vectors: Shaped
    ) -> Result:
        """Return the gradient of `svd`, unless dividing by tiny values has spoilt it."""
        if not self._any_small(self.values[..., None, :], total):
            return total
        value_grads, vector_grads = self._on_host(grad_values), _sizes_of_grads(grad_vectors)
        errors, divisors = (
            self._numerator_errors(value_grads, vector_grads)[..., None, :],
            self.values[..., None, :],
        )
        order = self._first_noisy_order(
            np.abs(on_host(total)), errors, divisors, value_grads, vector_grads
        )
        return _refusing_order(order, total, values)

    def _any_small(self, divisors: np.ndarray, gradient: Operand) -> bool:
        """Whether a divisor is small enough for rounding to matter, at any order of derivative."""
        power = 1 / _ORDERS if type(gradient) is Tensor else 1
        limit = self.scale[..., None] * (8 * self.eps / self.tolerance) ** power
        return bool((divisors <= limit).any())

    def _on_host(self, grad_values: Shaped | None) -> np.ndarray:
        return np.zeros_like(self.values) if grad_values is None else on_host(grad_values)

    def _check_repeated(self, value_grads: np.ndarray, vector_grads: np.ndarray) -> None:
        """Raise if the loss uses a repeated value's vectors, or treats its copies differently."""
        if (self.repeated & (vector_grads[..., None] > 0)).any():
            refuse()
        # Values that differ by rounding may get gradients that differ by a multiple of that.
        sizes = np.abs(self.values)
        split = np.nan_to_num(self.gaps / np.maximum(sizes[..., None], sizes[..., None, :]))
        allowed = np.minimum(8 * self.eps + 100 * split, 1e-2) * _largest(value_grads)[..., None]
        if (
            self.repeated & (np.abs(value_grads[..., None] - value_grads[..., None, :]) > allowed)
        ).any():
            refuse()

    def _numerator_errors(self, value_grads: np.ndarray, vector_grads: np.ndarray) -> np.ndarray:
        """For each vector, the rounding error that it adds to a numerator of `divide_by_gaps`."""
        return self.eps * np.where(
            vector_grads > 0, vector_grads + np.abs(self.values * value_grads), 0
        )

    @np.errstate(all="ignore")
    def _first_noisy_order(
        self,
        quotients: np.ndarray,
        errors: np.ndarray,
        divisors: np.ndarray,
        value_grads: np.ndarray,
        vector_grads: np.ndarray,
    ) -> int | None:
        """After how many further derivatives rounding would swamp the gradient, or None if never.

        Each derivative divides the errors by the divisors again. The true terms grow that fast only
        if they are large already.
        """
        divisors = np.where(divisors > self.rounding[..., None], divisors, np.inf).astype(float)
        noise, smooth = (
            errors / divisors,
            (np.abs(value_grads) + vector_grads / self.scale).astype(float),
        )
        growth = quotients / (self.scale * _largest(smooth))[..., None]
        for order in range(_ORDERS):
            size = _norm(quotients, (-2, -1)) + _norm(smooth, -1)
            if (_norm(noise, (-2, -1)) > self.tolerance * size).any():
                return order
            noise, quotients, smooth = noise / divisors, quotients * growth, smooth / self.scale
        return None

    def check_null_values(
        self, total: Operand, null: np.ndarray, grad_values: Shaped | None, *grad_vectors: Shaped
    ) -> Result:
        """Return the gradient of `svd`, unless the loss uses the vectors of the `null` values.

        Those vectors must have a gradient near 0. If it is exactly 0, the value's own gradient must
        be too, as the value has a kink there.
        """
        if not null.any():
            return total
        value_grads, vector_grads = (
            np.abs(self._on_host(grad_values)),
            _sizes_of_grads(grad_vectors),
        )
        small = np.where(self.values == 0, 8 * self.eps, 100 * self.rounding / self.scale)
        hidden = (vector_grads == 0) & (value_grads > small * _largest(value_grads))
        if (null & (hidden | (vector_grads > math.sqrt(self.eps) * _largest(vector_grads)))).any():
            refuse()
        return total + _refusing_zeros(total) if type(total) is Tensor else total


def _sizes_of_grads(grad_vectors: tuple[Shaped, ...]) -> np.ndarray:
    """The largest entry of each vector's gradient. For `svd`, the two sides' are added."""
    return np.sum([np.abs(on_host(each)).max(-2) for each in grad_vectors], 0)


def _pairwise_sums(x: np.ndarray) -> np.ndarray:
    return x[..., None] + x[..., None, :]


def _largest(x: np.ndarray) -> np.ndarray:
    return np.abs(x).max(-1, keepdims=True)


def _norm(x: np.ndarray, axis: int | tuple[int, int]) -> np.ndarray:
    return np.linalg.vector_norm(x.astype(float), axis=axis)

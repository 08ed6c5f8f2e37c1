"""Pseudo-inverses, determinants and powers, over the last two axes."""

from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array, DTypeLike, Namespace
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.operands import array_of, unwrap
from gradbridge.autodiff._ops.arithmetic import conj, imag
from gradbridge.autodiff._ops.arrays import (
    constant,
    floating,
    identity,
    is_array,
    is_complex,
    on_host,
    raw,
)
from gradbridge.autodiff._ops.creation import zeros_like
from gradbridge.autodiff._ops.decompositions import svd, svdvals
from gradbridge.autodiff._ops.dtypes import finfo
from gradbridge.autodiff._ops.indexing import diagonal_matrix
from gradbridge.autodiff._ops.joining import roll
from gradbridge.autodiff._ops.logic import isfinite, where
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._ops.reductions import all, any, products_of_others, sum
from gradbridge.autodiff._ops.shapes import broadcast_to, moveaxis
from gradbridge.autodiff._ops.solves import diagonal, inv, linalg_op
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped


def _pinv_vjp(grad: Shaped, x: Operand, out: Shaped) -> Shaped:
    """Valid while the rank stays the same, and only singular values of 0 were dropped."""
    back, flipped = adjoint(out), adjoint(grad)
    left, right = flipped @ (out @ back), (back @ out) @ flipped
    return left - x @ (out @ left) + right - (right @ out) @ x - back @ grad @ back


@linalg_op(x=_pinv_vjp, fresh=True)
def _pinv(xp: Namespace, x: Array, /, rtol: Array) -> Result:
    return xp.linalg.pinv(x, rtol=rtol)


def _tolerances(rtol: Tensor | Array, x: Operand) -> Array:
    """The argument `rtol` as None, a number, or a raw array on the device of `x`."""
    if rtol is None or not np.ndim(rtol := unwrap(rtol, "a matrix's rank")):
        return rtol if rtol is None else float(rtol)
    return constant(on_host(rtol), x, str(finfo(x).dtype))


def pinv(x: Operand, /, *, rtol: Operand | None = None) -> Result:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero.

    `rtol` is one number, or an array with one for each matrix.
    """
    x = floating(x)
    rtol, rounding = _tolerances(rtol, x), 10 * max(x.shape[-2:]) * float(finfo(x).eps)
    if rtol is not None and (on_host(rtol) > rounding).any():
        u, values, vh = svd(x, False)
        cut = values <= values[..., :1] * (rtol[..., None] if is_array(rtol) else rtol)
        # `_pinv_vjp` would miss how a dropped value that is not 0 moves the vectors that are kept.
        if any(cut & (values > rounding * values[..., :1])):
            inverses = where(cut, 0, 1 / where(cut, 1, values))
            return (adjoint(vh) * inverses[..., None, :]) @ adjoint(u)
    return _pinv(x, rtol)


@linalg_op()
def matrix_rank(xp: Namespace, x: Array, /, *, rtol: Operand | None = None) -> Result:
    """How many singular values exceed `rtol` times the largest. It has no gradient."""
    return xp.linalg.matrix_rank(x := floating(x), rtol=_tolerances(rtol, x))


def _cofactors_vjp(grad: Shaped, x: Shaped) -> Shaped:
    """The determinant's second derivative, which in the basis of the singular vectors is simple.

    Its entry (i, j) there is the product of all singular values but those two.
    """
    u, values, vh = svd(x)
    ones = identity(x)
    pairs = where(ones, 0, products_of_others(where(ones, 1, values[..., None, :])))
    change = u.mT @ grad @ vh.mT
    inner = diagonal_matrix(sum(pairs * diagonal(change)[..., None, :], -1)) - pairs * change.mT
    return conj(det(u) * det(vh))[..., None, None] * (u @ inner @ vh)


@linalg_op(x=_cofactors_vjp, fresh=True)
def cofactors(xp: Namespace, x: Array, /) -> Result:
    """`det(x) * inv(x).mT`, also where there is no inverse."""
    u, values, vh = svd(x)
    products = (u * products_of_others(values)[..., None, :]) @ vh
    return (det(u) * det(vh))[..., None, None] * conj(products)


def _is_ill_conditioned(x: Operand, out: Shaped) -> bool:
    """Whether `x`, whose determinant is `out`, is too near to singular for derivatives of `inv`."""
    if not all(isfinite(raw(out))):
        return False
    values = svdvals(raw(x))
    return bool(any(values[..., -1:] < values[..., :1] * float(finfo(x).eps) ** (1 / 3)))


def _det_vjp(grad: Shaped, x: Operand, out: Shaped) -> Shaped:
    # A singular matrix has no inverse, and near one the inverse's own derivatives cancel.
    if any(out == 0) or (type(x) is Tensor and _is_ill_conditioned(x, out)):
        return grad[..., None, None] * conj(cofactors(x))
    return (grad * conj(out))[..., None, None] * adjoint(inv(x))


@linalg_op(x=_det_vjp, fresh=True)
def det(xp: Namespace, x: Array, /) -> Result:
    """The determinant. It has derivatives also where the matrix is singular."""
    return xp.linalg.det(floating(x))


class SlogdetResult(NamedTuple):
    sign: Result
    logabsdet: Result


def _slogdet_vjp(
    grad: tuple[Shaped | None, Shaped | None], x: Operand, out: tuple[Shaped, Shaped]
) -> Shaped | None:
    grad_sign, total = grad
    if grad_sign is not None and is_complex(x):
        by_phase = imag(grad_sign * conj(out[0])) * 1j
        total = by_phase if total is None else total + by_phase
    return None if total is None else total[..., None, None] * adjoint(inv(x))


@linalg_op(x=_slogdet_vjp, fresh=True)
def _slogdet(xp: Namespace, x: Array, /) -> tuple[Array, ...]:
    return tuple(xp.linalg.slogdet(floating(x)))


def slogdet(x: Operand, /) -> SlogdetResult:
    """The determinant's sign and the logarithm of its magnitude, without overflow."""
    return SlogdetResult(*_slogdet(x))


def matrix_power(x: Operand, n: int, /) -> Result:
    """A square matrix to a whole power, which may be negative."""
    x = array_of(x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise BridgeValueError(f"Shape {tuple(x.shape)} has no powers. Pass square matrices.")
    if n < 0:
        return matrix_power(inv(x), -n)
    if n == 0:
        return zeros_like(x) + broadcast_to(cast(identity(x), dtype_of(x)), x.shape)
    if n == 1:
        return x
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


def trace(x: Operand, /, *, offset: int = 0, dtype: DTypeLike = None) -> Result:
    """The sum of a diagonal of the last two axes."""
    return sum(diagonal(x, offset=offset), -1, dtype)


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Result:
    """The cross product of vectors of length 3 that lie along `axis`."""
    x, y = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if (x.shape[-1], y.shape[-1]) != (3, 3):
        raise BridgeValueError(
            f"cross was given vectors of lengths {x.shape[-1]} and {y.shape[-1]}. Pass length 3."
        )
    return moveaxis(roll(x * roll(y, -1, -1) - roll(x, -1, -1) * y, -1, -1), -1, axis)

"""`matmul`, and the products that come down to it, so that all of them reach BLAS."""

import math

import numpy as np

from gradbridge.adapters._arrays.dtypes import NARROW
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array, Axes, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arithmetic import conj, multiply
from gradbridge.autodiff._ops.arrays import axes_of, is_array, is_complex, positions
from gradbridge.autodiff._ops.joining import pad
from gradbridge.autodiff._ops.shapes import (
    clone,
    expand_dims,
    flip,
    matrix_transpose,
    merge_last,
    moveaxis,
    ravel,
    reshape,
)
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped


def conjugate(x: Operand, /) -> Result:
    """The complex conjugate, which for a real `x` is a copy."""
    return clone(x) if is_array(x) and not is_complex(x) else conj(x)


def _conj_of_array(x: Shaped) -> Shaped:
    """`conj` without its handling of numbers and lists, for the rules of `matmul`."""
    return conj(x) if is_complex(x) else x


def adjoint(x: Shaped) -> Result:
    """The conjugate transpose of the last two axes."""
    return _conj_of_array(x).mT


def _product(x: Shaped, y: Shaped) -> Shaped:
    """`matmul`, by the quicker operator where neither promotion nor half precision needs the op."""
    return x @ y if x.dtype is y.dtype and dtype_of(x) not in NARROW else matmul(x, y)


def _as_matrix(x: Shaped) -> Shaped:
    """`x` with all axes but the last merged into one."""
    return x if x.ndim == 2 else reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _are_plain_matrices(grad: Shaped, other: Operand, ghost: Ghost) -> bool:
    """Whether a rule of `matmul` can use NumPy's `@` directly. Small matrices need that speed."""
    if type(grad) is not np.ndarray or type(other) is not np.ndarray or other.ndim != 2:
        return False
    return grad.dtype is other.dtype and grad.dtype.char in "fd" and len(ghost.shape) <= 2


def _matmul_left_grad(grad: Shaped, y: Shaped, ghost: Ghost) -> Shaped:
    if _are_plain_matrices(grad, y, ghost):
        return grad @ y.T
    if y.ndim == 1:
        return grad[..., None] * _conj_of_array(y)
    if ghost.ndim == 1:
        return _product(conj(y), grad[..., None])[..., 0]
    return _product(grad, adjoint(y))


def _matmul_right_grad(grad: Shaped, x: Shaped, ghost: Ghost) -> Shaped:
    if _are_plain_matrices(grad, x, ghost):
        return x.T @ grad
    if ghost.ndim == x.ndim == 1:
        return grad * _conj_of_array(x)
    if ghost.ndim == 1:
        return _product(ravel(grad), conj(_as_matrix(x)))
    if x.ndim == 1:
        return _conj_of_array(x)[:, None] * grad[..., None, :]
    if ghost.ndim == 2:  # one product over the whole batch, not one for each and then a sum
        return _product(adjoint(_as_matrix(x)), _as_matrix(grad))
    return _product(adjoint(x), grad)


@op(x=_matmul_left_grad, y=_matmul_right_grad, fresh=True, sparsity="bilinear")
def matmul(xp: Namespace, x: Array, y: Array, /) -> Result:
    """The matrix product `x @ y`, broadcast over the leading axes."""
    return xp.matmul(x, y)


def tensordot(
    x1: Operand, x2: Operand, /, axes: int | tuple[Axes, Axes] | list[Axes] = 2
) -> Result:
    """Products summed over the last `axes` of `x1` and the first of `x2`, or over listed pairs."""
    x, y = array_of(x1), array_of(x2)
    left, right = axes if isinstance(axes, tuple | list) else (range(-axes, 0), range(axes))
    left, right = axes_of(left, x.ndim), axes_of(right, y.ndim)
    if [x.shape[axis] for axis in left] != [y.shape[axis] for axis in right]:
        raise BridgeValueError(
            f"Axes {left} of shape {tuple(x.shape)} do not match axes {right} of shape "
            f"{tuple(y.shape)}. Contract axes of equal lengths."
        )
    x, y = merge_last(x, left), merge_last(y, right)
    return reshape(
        matmul(_as_matrix(x), matrix_transpose(_as_matrix(y))), (*x.shape[:-1], *y.shape[:-1])
    )


def dot(a: Operand, b: Operand) -> Result:
    """As `np.dot`."""
    x, y = array_of(a), array_of(b)
    if not x.ndim or not y.ndim:
        return multiply(a, b)
    return matmul(x, y) if y.ndim <= 2 else tensordot(x, y, (-1, -2))


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Result:
    """`sum(conj(x1) * x2, axis)`, broadcast over the other axes."""
    rows, columns = moveaxis(conj(x1), axis, -1), moveaxis(x2, axis, -1)
    return matmul(expand_dims(rows, -2), expand_dims(columns, -1))[..., 0, 0]


def outer(a: Operand, b: Operand) -> Result:
    """The matrix of each element of `a` times each element of `b`."""
    return expand_dims(ravel(a), 1) * ravel(b)


@op(
    x=lambda grad, y: convolve_valid(pad(grad, y.shape[0] - 1), flip(conj(y))),
    y=lambda grad, x: flip(convolve_valid(conj(x), flip(grad))),
    sparsity="bilinear",
)
def convolve_valid(xp: Namespace, x: Array, y: Array, /) -> Result:
    """`np.convolve(x, y, "valid")`, where `x` is the longer."""
    if native := owner_of(x).kernel("convolve"):
        return native(x, y, "valid")
    count = y.shape[0]
    windows = positions(x.shape[0] - count + 1, x)[:, None] + positions(count, x)
    return xp.matmul(x[windows], xp.flip(y))

"""NumPy's products and linear algebra, where they are not simply those of `gb.xp`."""

import math
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import DTypeLike
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._numpy.table import FUNCTIONS, numpy
from gradbridge.autodiff._ops import indexing
from gradbridge.autodiff._ops.arithmetic import squared_magnitude
from gradbridge.autodiff._ops.arrays import floating, is_complex, library
from gradbridge.autodiff._ops.decompositions import EigResult, SVDResult, hermitian_of
from gradbridge.autodiff._ops.shapes import ravel
from gradbridge.autodiff._types import Operand, Shaped


@numpy
def inner(a: Operand, b: Operand) -> Shaped:
    return (
        xp.tensordot(a, b, (-1, -1)) if array_of(a).ndim and array_of(b).ndim else xp.multiply(a, b)
    )


@numpy
def kron(a: Operand, b: Operand) -> Shaped:
    a, b = array_of(a), array_of(b)
    left, right = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + tuple(x.shape) for x in (a, b))
    a = xp.reshape(a, [each for size in left for each in (size, 1)])
    b = xp.reshape(b, [each for size in right for each in (1, size)])
    return xp.reshape(a * b, [m * n for m, n in zip(left, right, strict=True)])


@numpy
def trace(
    a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None
) -> Shaped:
    return xp.sum(indexing.diagonal(a, offset, axis1, axis2), -1, dtype)


def _svd(a: Operand, full_matrices: bool = True, compute_uv: bool = True) -> Shaped | SVDResult:
    return xp.linalg.svd(a, full_matrices) if compute_uv else xp.linalg.svdvals(a)


def _pinv(
    a: Operand, rcond: Operand | None = None, hermitian: bool = False, rtol: Operand = 1e-15
) -> Shaped:
    a = hermitian_of(a, upper=False) if hermitian else a
    return xp.linalg.pinv(a, rtol=rtol if rcond is None else rcond)


def _lstsq(
    a: Operand, b: Operand, rcond: float | None = None
) -> tuple[Shaped, Shaped, int, Shaped]:
    a, b = floating(a), floating(b)
    if rcond is not None and rcond < 0:
        rcond = float(xp.finfo(a).eps)
    solution = xp.linalg.pinv(a, rtol=rcond) @ b
    rank = int(xp.linalg.matrix_rank(a, rtol=rcond))
    residuals = ravel(xp.sum(squared_magnitude(a @ solution - b), 0))
    determined = a.shape[0] > a.shape[1] == rank
    return solution, residuals if determined else residuals[:0], rank, xp.linalg.svdvals(a)


def _cond(x: Operand, p: float | str | None = None) -> Shaped:
    if p is not None and p not in (2, -2):
        return xp.linalg.matrix_norm(x, ord=p) * xp.linalg.matrix_norm(xp.linalg.inv(x), ord=p)
    values = xp.linalg.svdvals(x)
    largest, smallest = values[..., 0], values[..., -1]
    with np.errstate(all="ignore"):
        ratio = smallest / largest if p == -2 else largest / smallest
    return xp.where(largest == 0, math.inf, ratio)


def _multi_dot(arrays: Sequence[Operand]) -> Shaped:
    """As an einsum, which chooses a cheap order for the products."""
    terms = [(array_of(x), [at, at + 1]) for at, x in enumerate(arrays)]
    (first, left), (last, right) = terms[0], terms[-1]
    terms[0], terms[-1] = (first, left[2 - first.ndim :]), (last, right[: last.ndim])
    return xp.einsum(*(part for term in terms for part in term))


def _tensorsolve(a: Operand, b: Operand) -> Shaped:
    a, b = array_of(a), array_of(b)
    solution = xp.linalg.solve(xp.reshape(a, (math.prod(b.shape), -1)), ravel(b))
    return xp.reshape(solution, a.shape[b.ndim :])


def _tensorinv(a: Operand, ind: int = 2) -> Shaped:
    rows, columns = (a := array_of(a)).shape[:ind], a.shape[ind:]
    return xp.reshape(xp.linalg.inv(xp.reshape(a, (math.prod(rows), -1))), (*columns, *rows))


def _real_if_numpy_would_be(a: Operand, *results: Shaped) -> list[Shaped]:
    """Some releases of NumPy give real results for a real matrix that has real eigenvalues."""
    if is_complex(a := array_of(a)) or library(a) is not NUMPY or xp.any(xp.imag(results[0])):
        return list(results)
    return list(results if np.iscomplexobj(np.linalg.eigvals([[1]])) else map(xp.real, results))


@numpy
def cross(
    a: Operand,
    b: Operand,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Shaped:
    """A vector of length 2 counts as lying in the xy plane. Two such give only the z component."""
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = xp.moveaxis(a, axisa, -1), xp.moveaxis(b, axisb, -1)
    if x.shape[-1] == y.shape[-1] == 2:
        return x[..., 0] * y[..., 1] - x[..., 1] * y[..., 0]
    x, y = (
        xp.concat([z, xp.zeros_like(z[..., :1])], -1) if z.shape[-1] == 2 else z for z in (x, y)
    )
    return xp.moveaxis(xp.linalg.cross(x, y), -1, axisc)


FUNCTIONS.update(
    {
        "vdot": lambda a, b: xp.vecdot(ravel(a), ravel(b)),
        "linalg.cond": _cond,
        "linalg.eig": lambda a: EigResult(*_real_if_numpy_would_be(a, *xp.linalg.eig(a))),
        "linalg.eigvals": lambda a: _real_if_numpy_would_be(a, xp.linalg.eigvals(a))[0],
        "linalg.lstsq": _lstsq,
        "linalg.multi_dot": _multi_dot,
        "linalg.pinv": _pinv,
        "linalg.svd": _svd,
        "linalg.tensorinv": _tensorinv,
        "linalg.tensorsolve": _tensorsolve,
    }
)

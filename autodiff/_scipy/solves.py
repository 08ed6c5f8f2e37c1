"""The dense solves of `scipy.linalg`, and the factorisations that they reuse."""

import functools
import weakref

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.graph import Node
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._scipy.mechanisms import formula, host_op, resized, with_checked_value
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.systems import (
    System,
    hermitian,
    hermitian_outer,
    outer,
    solution,
    triangle,
)
from gradbridge.autodiff._scipy.values import Dense, SciPyValue, is_tracked, plain
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand

_UNCHECKED = {"check_finite": False}  # a gradient may be infinite, as under a loss scaler

# For each Cholesky or LU factor on the tape, by its node: the `lower` or the pivots that it has.
_FACTORS: "weakref.WeakKeyDictionary[Node, SciPyValue]" = weakref.WeakKeyDictionary()


def structured(call: SciPyCall, a: Operand, assume_a: str | None, lower: bool) -> Dense:
    """The matrix that `solve` and `inv` take `a` for, as they read only what `assume_a` says."""
    a = floating(a)
    a = a if a.ndim > 1 else xp.reshape(a, (1, 1))
    if assume_a in (None, "gen", "general"):
        return a
    if assume_a in ("sym", "symmetric", "her", "hermitian", "pos", "positive definite"):
        return hermitian(a, lower=lower, conjugate=not assume_a.startswith("sym"))
    bands = {"diagonal": (0, 0), "tridiagonal": (-1, 1)}
    bands |= {"lower triangular": (-a.shape[-1], 0), "upper triangular": (0, a.shape[-1])}
    low, high = bands.get(assume_a, (-a.shape[-1], a.shape[-1]))
    return xp.triu(xp.tril(a, high), low)


@rule("linalg")
def solve(
    call: SciPyCall, a: Operand, b: Operand, /, lower: bool, assume_a: str | None, transposed: bool
) -> Dense:
    value, a, b = call(), structured(call, a, assume_a, lower), floating(b)
    if a.shape == (1, 1):  # SciPy divides by it, whatever the shape of b
        return with_checked_value(call, value, b / a[0, 0])
    if not b.ndim or value.shape[-b.ndim :] != b.shape[-b.ndim :] or a.ndim > 2:
        return with_checked_value(
            call, value, xp.linalg.solve(a.mT if transposed else a, b if b.ndim else b[None])
        )
    return solution(_GENERAL, a, b, int(transposed), value)


_GENERAL = System(
    "scipy.linalg.solve",
    lambda a, b, is_adjoint: np.linalg.solve(adjoint(a) if is_adjoint else a, b),
    outer,
)


@formula("linalg")
def inv(call: SciPyCall, a: Operand, /, assume_a: str | None, lower: bool) -> Dense:
    return xp.linalg.inv(structured(call, a, assume_a, lower))


def _solve_triangular(
    a: Operand,
    b: Operand,
    trans: int | str,
    *,
    lower: bool,
    unit: bool = False,
    value: Dense | None = None,
) -> Dense:
    def solve(a: np.ndarray, b: np.ndarray, is_adjoint: bool) -> np.ndarray:
        return linalg.solve_triangular(a, b, 2 * is_adjoint, lower, unit, **_UNCHECKED)

    def pull(left: Operand, right: Dense) -> Dense:
        return triangle(outer(left, right), lower=lower, strict=unit)

    return solution(System("scipy.linalg.solve_triangular", solve, pull), a, b, trans, value)


@rule("linalg")
def solve_triangular(
    call: SciPyCall, a: Operand, b: Operand, /, trans: int | str, lower: bool, unit_diagonal: bool
) -> Dense:
    return _solve_triangular(floating(a), b, trans, lower=lower, unit=unit_diagonal, value=call())


def _cholesky_vjp(grad: Dense, out: Dense, lower: bool, clean: bool) -> Dense:
    factor, grad_factor = (xp.tril(x if lower else adjoint(x)) for x in (out, grad))
    inner = hermitian(adjoint(factor) @ grad_factor, lower=True)
    for _ in range(2):
        inner = adjoint(_solve_triangular(factor, inner, "C", lower=True))
    total = triangle(inner, lower=lower) * (1 - np.eye(out.shape[-1], dtype=out.dtype) / 2)
    return total if clean else total + triangle(grad, lower=not lower, strict=True)


@host_op(a=_cholesky_vjp, sparsity="matrices")
def _cholesky(a: np.ndarray, /, lower: bool, clean: bool) -> np.ndarray:
    """The Cholesky factor.

    Its other triangle is zeros if it is `clean`, and otherwise that of `a`.
    """
    return linalg.cholesky(a, lower) if clean else linalg.cho_factor(a, lower)[0]


@rule("linalg")
def cholesky(call: SciPyCall, a: Operand, /, lower: bool) -> Dense:
    return _note_factor(_cholesky(floating(a), lower=lower, clean=True, value=call()), bool(lower))


@rule("linalg")
def cho_factor(call: SciPyCall, a: Operand, /, lower: bool) -> tuple[Dense, SciPyValue]:
    value, flag = call()
    factor = _cholesky(floating(a), lower=lower, clean=_cho_factor_cleans(), value=value)
    return _note_factor(factor, bool(lower)), flag


@functools.cache
def _cho_factor_cleans() -> bool:
    """SciPy promises nothing of the unused triangle: 1.17 leaves the input's, and 1.18 zeros."""
    return not linalg.cho_factor(np.array([[2.0, 1.0], [1.0, 2.0]]))[0][1, 0]


def _note_factor(factor: Tensor, how: bool | np.ndarray) -> Tensor:
    """Note that this Tensor is a factor, so that `_matrix_behind` can find its matrix."""
    _FACTORS[factor._node] = how  # type: ignore[index]
    return factor


def _matrix_behind(factor: Tensor, how: bool | np.ndarray) -> Tensor | None:
    """A Tensor with the factor's values and the node of its matrix, or None if that is unknown.

    A solve then sends its gradient straight to the matrix. By way of the factor, it would cost
    several times the factorisation.
    """
    node: SciPyValue = factor._node
    if not np.array_equal(_FACTORS.get(node, -1), how):
        return None
    matrix = node.parents[0]
    if (matrix.dtype, matrix.shape) != (factor.dtype, factor.shape):
        return None
    return Tensor(factor._stable(), NUMPY, matrix)


@rule("linalg")
def cho_solve(call: SciPyCall, c_and_lower: tuple[Operand, ArrayLike], b: Operand, /) -> Dense:
    value, c, flags = call(), floating(c_and_lower[0]), np.unique(c_and_lower[1])
    if len(flags) > 1:
        raise call.refusal("with both upper and lower factors", "Solve with each kind apart")
    lower = bool(flags[0])
    matrix = _matrix_behind(c, lower) if is_tracked(c) else c
    if matrix is None:
        half = _solve_triangular(c, b, "N" if lower else "C", lower=lower)
        half = half[..., None] if floating(b).ndim == 1 else half
        return with_checked_value(
            call, value, _solve_triangular(c, half, "C" if lower else "N", lower=lower)
        )
    system = System(
        call.name,
        lambda c, b, is_adjoint: linalg.cho_solve((c, lower), b, **_UNCHECKED),
        functools.partial(hermitian_outer, lower=lower),
    )
    return solution(system, matrix, b, value=value)


def _row_order(pivots: np.ndarray) -> np.ndarray:
    """The rows of the matrix, in the order that LAPACK's swaps leave them in."""
    order = np.arange(len(pivots))
    for row, other in enumerate(pivots):
        order[[row, other]] = order[[other, row]]
    return order


def _lu_vjp(grad: Dense, out: Dense, pivots: np.ndarray) -> Dense:
    low, up = xp.tril(out, -1) + np.eye(len(out), dtype=out.dtype), xp.triu(out)
    inner = xp.tril(adjoint(low) @ xp.tril(grad, -1), -1) + xp.triu(xp.triu(grad) @ adjoint(up))
    inner = _solve_triangular(out, inner, "C", lower=True, unit=True)
    return adjoint(_solve_triangular(out, adjoint(inner), "N", lower=False))[
        _row_order(pivots).argsort()
    ]


@host_op(a=_lu_vjp)
def _lu(a: np.ndarray, /, pivots: np.ndarray) -> np.ndarray:
    return linalg.lu_factor(a)[0]


def _square(call: SciPyCall, a: Operand) -> Dense:
    a = floating(a)
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise call.refusal(f"for shape {a.shape}", "Pass one square matrix")
    return a


@rule("linalg")
def lu_factor(call: SciPyCall, a: Operand, /) -> tuple[Dense, np.ndarray]:
    value, pivots = call()
    return _note_factor(_lu(_square(call, a), pivots=pivots, value=value), pivots.copy()), pivots


@formula("linalg")
def lu(
    call: SciPyCall, a: Operand, /, permute_l: bool, p_indices: bool
) -> tuple[Dense | None, ...]:
    value, pivots = linalg.lu_factor(plain(a := _square(call, a)))
    packed = _lu(a, pivots=pivots, value=value)
    low, up = xp.tril(packed, -1) + np.eye(len(a), dtype=a.dtype), xp.triu(packed)
    return (low[_row_order(pivots).argsort()], up) if permute_l else (None, low, up)


@rule("linalg")
def lu_solve(
    call: SciPyCall, lu_and_piv: tuple[Operand, Operand], b: Operand, /, trans: int
) -> Dense:
    value, packed, pivots = call(), floating(lu_and_piv[0]), np.array(plain(lu_and_piv[1]))
    matrix = _matrix_behind(packed, pivots) if is_tracked(packed) else packed
    if matrix is not None:
        system = System(
            call.name,
            lambda lu, b, is_adjoint: linalg.lu_solve(
                (lu, pivots), b, 2 * is_adjoint, **_UNCHECKED
            ),
            outer,
        )
        return solution(system, matrix, b, trans, value)
    packed, order = _square(call, packed), _row_order(pivots)
    x = floating(b) if trans else floating(b)[order]
    for lower in (False, True) if trans else (True, False):
        x = _solve_triangular(packed, x, trans, lower=lower, unit=lower)
    return with_checked_value(call, value, x[order.argsort()] if trans else x)


def _shifted(x: Dense, by: int, axis: int) -> Dense:
    """The array of `x[i + by]` along an axis, with zeros past its ends."""
    return resized(x, [by * (at == axis % x.ndim) for at in range(x.ndim)], x.shape)


def _adjoint_bands(bands: Operand, upper: int) -> Dense:
    """The adjoint of a banded matrix, which stores entry (i, j) at (upper + i - j, j)."""
    rows = [_shifted(row, upper - at, -1) for at, row in enumerate(xp.unstack(bands, axis=-2))]
    return xp.conj(xp.stack(rows[::-1], -2))


def _banded_system(name: str, below: int, above: int) -> System:
    """The equations of a matrix with so many bands below and above its diagonal."""

    def solve(bands: np.ndarray, b: np.ndarray, is_adjoint: bool) -> np.ndarray:
        if is_adjoint:
            return linalg.solve_banded(
                (above, below), _adjoint_bands(bands, above), b, **_UNCHECKED
            )
        return linalg.solve_banded((below, above), bands, b, **_UNCHECKED)

    def pull(left: Dense, right: Operand) -> Dense:
        offsets = range(-above, below + 1)
        return xp.stack([xp.sum(_shifted(left, k, -2) * xp.conj(right), -1) for k in offsets], -2)

    return System(name, solve, pull)


@rule("linalg")
def solve_banded(call: SciPyCall, ab: Operand, b: Operand, /, l_and_u: tuple[int, int]) -> Dense:
    return solution(_banded_system(call.name, *l_and_u), floating(ab), b, value=call())


@rule("linalg")
def solveh_banded(call: SciPyCall, ab: Operand, b: Operand, /, lower: bool) -> Dense:
    value, ab = call(), floating(ab)
    width = ab.shape[-2] - 1
    other = _adjoint_bands(ab, 0 if lower else width)
    above, below = (other, ab) if lower else (ab, other)
    bands = xp.concat([above[..., :-1, :], xp.real(below[..., :1, :]), below[..., 1:, :]], -2)
    return solution(_banded_system(call.name, width, width), bands, b, value=value)

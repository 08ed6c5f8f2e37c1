"""The one op behind every linear solve. Its derivative is the adjoint solve, to every order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._scipy.mechanisms import host_op
from gradbridge.autodiff._scipy.no_derivative import first_order
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._types import Operand


class System(NamedTuple):
    """The equations `A x = b`, where A is a linear function of some array, its entries.

    Attributes:
        solve: `solve(entries, b, adjoint)` has SciPy solve them, or those of A's adjoint. It may
            hold a factorisation, and then ignore the entries.
        pull: `pull(left, right)` is the gradient for the entries of `sum(conj(left) * A(right))`.
            For a dense matrix it is `left @ adjoint(right)`.
    """

    name: str
    solve: Callable[[np.ndarray, np.ndarray, bool], np.ndarray]
    pull: Callable[[Dense, Dense], Dense]


# `is_adjoint` says that the system to solve is that of A's adjoint.
def _solution_vjp(
    grad: Dense,
    ghosts: tuple[Ghost | None, ...],
    entries: Operand,
    out: Dense,
    system: System,
    is_adjoint: bool,
) -> tuple[Dense | None, Dense]:
    grad_b = _solution(entries, grad, system=system, is_adjoint=not is_adjoint)
    if ghosts[0] is None:
        return None, grad_b
    return system.pull(out, -grad_b) if is_adjoint else system.pull(-grad_b, out), grad_b


@host_op(joint=_solution_vjp)
def _solution(
    entries: np.ndarray, b: np.ndarray, /, system: System, is_adjoint: bool
) -> np.ndarray:
    return system.solve(entries, b, is_adjoint)


def solution(
    system: System, entries: Operand, b: Operand, trans: int | str = 0, value: Dense | None = None
) -> Dense:
    """Solve for the columns of `b`, or for a vector. `trans` is as in LAPACK: N, T or C.

    `value` is the solution, if SciPy has computed that already.
    """
    b, trans = floating(b), {"N": 0, "T": 1, "C": 2, "H": 2}.get(trans, trans)  # type: ignore[arg-type]
    if b.ndim == 1:
        return solution(system, entries, b[:, None], trans, _column(value))[..., 0]
    if trans == 1:
        return xp.conj(solution(system, entries, xp.conj(b), 2, _conjugate(value)))
    out = _solution(entries, b, system=system, is_adjoint=bool(trans), value=value)
    if not xp.all(xp.isfinite(out)) and xp.all(xp.isfinite(b)):
        raise singular(system.name)
    return out


def _residual_vjp(grad: Dense, out: Tensor, system: System) -> Dense:
    return first_order(system.name, solution(system, 0.0, -grad, "C"), [out])


@host_op(residual=_residual_vjp)
def _implicit(residual: np.ndarray, /, found: np.ndarray, system: System) -> np.ndarray:
    return found.flatten()


def implicit(system: System, residual: Operand, found: np.ndarray) -> Dense:
    """The root that SciPy found, as a vector, by the implicit function theorem.

    `residual` was recorded at the root, and `system` has its Jacobian there. A change that moves
    the residual by r moves the root by `-inv(Jacobian) r`.
    """
    return _implicit(residual, found=found, system=system)


def _column(value: Dense | None) -> Dense | None:
    return None if value is None else value[..., None]


def _conjugate(value: Dense | None) -> Dense | None:
    return None if value is None else xp.conj(value)


def singular(name: str) -> BridgeValueError:
    return BridgeValueError(
        f"{name} was given a matrix that is singular or not finite, so the solution has no "
        "derivative. Add the missing condition, or regularise the matrix."
    )


def outer(left: Operand, right: Dense) -> Dense:
    return left @ adjoint(right)


def triangle(x: Operand, *, lower: bool, strict: bool = False) -> Dense:
    return xp.tril(x, -int(strict)) if lower else xp.triu(x, int(strict))


def hermitian(x: Dense, *, lower: bool, conjugate: bool = True) -> Dense:
    """The matrix that one triangle stands for. LAPACK reads no more, so nor does the gradient."""
    off, diagonal = triangle(x, lower=lower, strict=True), np.eye(x.shape[-1], dtype=bool)
    if not conjugate:
        return xp.where(diagonal, x, off + off.mT)
    return xp.where(diagonal, xp.real(x), off + adjoint(off))


def hermitian_outer(left: Operand, right: Operand, *, lower: bool) -> Dense:
    """`outer`, as the gradient for the triangle that `hermitian` reads."""
    left, right = xp.broadcast_arrays(left, right)
    both = outer(xp.concat([left, right], -1), xp.concat([right, left], -1))
    size, dtype = both.shape[-1], xp.finfo(both).dtype
    weights = np.tri(size, dtype=dtype)
    np.fill_diagonal(weights, 0.5)
    return both * (weights if lower else weights.T)

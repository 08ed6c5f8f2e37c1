"""`scipy.sparse.linalg`: direct solves reuse their factorisation, and iterative ones run again."""

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.sparse.matrix import SparseTensor
from gradbridge.autodiff._scipy.sparse.matrix_free import MatrixFree, frozen
from gradbridge.autodiff._scipy.systems import System, implicit, outer, singular, solution
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, SciPyValue, is_tracked, plain
from gradbridge.autodiff._types import Operand

_LARGEST_RESIDUAL = 1e-2  # relative to b. A solve that leaves more has met a singular matrix.


def _factorised(call: SciPyCall, factorise: Function) -> SciPyObject:
    """Call `factorise`, with our error in place of SuperLU's for a singular matrix."""
    try:
        return factorise()
    except RuntimeError as error:
        if "singular" not in str(error):  # SuperLU has no class of its own for this
            raise
        raise singular(call.name) from None


def _lu_solver(
    name: str, lu: SciPyObject, matrix: SciPyObject, *, transposed: bool = False
) -> Function:
    """A `System.solve` from SuperLU's factors of the matrix, or of its transpose if `transposed`.

    If `matrix` is given, each solution is checked against it.
    """

    def solve(_: np.ndarray, b: np.ndarray, is_adjoint: bool) -> np.ndarray:
        b = b.conj() if is_adjoint else b
        x = lu.solve(b, "T" if is_adjoint != transposed else "N")
        if matrix is not None:  # rounding may leave a singular matrix with a tiny pivot
            residual = (matrix.T if is_adjoint else matrix) @ x - b
            if np.abs(residual).max(initial=0) > _LARGEST_RESIDUAL * np.abs(b).max(initial=0):
                raise singular(name)
        return x.conj() if is_adjoint else x

    return solve


def _system(name: str, solve: Function, matrix: SciPyValue) -> tuple[System, Dense | float]:
    """The equations of any kind of matrix, and the entries that get its gradient."""
    if not is_tracked(matrix):
        return System(name, solve, outer), 0.0
    if not isinstance(matrix, SparseTensor):
        return System(name, solve, outer), floating(matrix)
    values, pattern = matrix.entries
    return System(name, solve, pattern.sampled), values


@rule("sparse.linalg")
def spsolve(
    call: SciPyCall, A: object, b: SciPyValue, /, permc_spec: str | None, **_: object
) -> Dense:
    if sparse.issparse(b) and b.shape[1:] not in ((), (1,)):
        raise call.refusal("for a sparse matrix of right-hand sides", "Pass b.toarray()")
    b = floating(b.toarray() if sparse.issparse(b) else b)
    matrix = plain(A)
    by_rows = getattr(matrix, "format", None) == "csr"  # whose transpose SuperLU takes as it is
    dtype = np.result_type(getattr(matrix, "dtype", float), b.dtype)
    matrix = (sparse.csr_array if by_rows else sparse.csc_array)(matrix, dtype=dtype, copy=True)
    lu = _factorised(call, lambda: linalg.splu(matrix.T if by_rows else matrix, permc_spec))
    system, entries = _system(call.name, _lu_solver(call.name, lu, matrix, transposed=by_rows), A)
    return solution(system, entries, b[:, 0] if b.shape[1:] == (1,) else b)


@rule("sparse.linalg")
def splu(call: SciPyCall, A: SciPyValue, /, **_: object) -> TrackedObject:
    A = A.copy()
    lu = _factorised(call, call)
    system, entries = _system(call.name, _lu_solver(call.name, lu, sparse.csc_array(plain(A))), A)
    return TrackedObject(lu, "shape perm_r perm_c", system=system, entries=entries)


@rule("sparse.linalg")
def factorized(call: SciPyCall, A: object, /) -> Function:
    return splu(SciPyCall(call.name, linalg.splu, call.bound), A).solve


@rule("sparse.linalg", "SuperLU.solve")
def _lu_solve(call: SciPyCall, self: SciPyObject, rhs: Operand, /, trans: str = "N") -> Dense:
    if isinstance(self, TrackedObject):
        return solution(self.system, self.entries, rhs, trans)
    return solution(*_system(call.name, _lu_solver(call.name, self, None), None), rhs, trans)


@rule("sparse.linalg")
def spsolve_triangular(
    call: SciPyCall, A: object, b: Operand, /, lower: bool, unit_diagonal: bool
) -> Dense:
    value, (values, pattern) = call(), SparseTensor.of(A).entries.summed()
    depth = (pattern.coords[0] - pattern.coords[1]) * (1 if lower else -1)
    if np.any(plain(values)[depth < 0]):
        raise call.refusal("for a matrix that is not triangular", "Pass its tril or triu")
    matrix = pattern.holding(plain(values)).tocsr()

    def solve(_: np.ndarray, b: np.ndarray, is_adjoint: bool) -> np.ndarray:
        a = matrix.conj().T if is_adjoint else matrix
        return linalg.spsolve_triangular(
            a, b, bool(lower) != is_adjoint, unit_diagonal=unit_diagonal
        )

    system = System(call.name, solve, pattern.sampled)
    return solution(system, values * (depth >= unit_diagonal), b, value=value)


@rule("sparse.linalg", "cg minres bicgstab gmres lgmres")
def _iterative(
    call: SciPyCall,
    A: object,
    b: Operand,
    x0: Operand | None,
    M: object,
    /,
    rtol: float,
    atol: float | None,
    shift: float | None,
    **_: object,
) -> tuple[Dense, int]:
    """The start and the preconditioner do not change the solution, and so get no gradient."""
    value = _converged(call, "", *call())
    matrix, b, start = frozen(A), xp.reshape(floating(b), -1), value.copy()
    image, symmetric = matrix @ value, call.function in (linalg.cg, linalg.minres)
    options: dict[str, SciPyValue] = {"x0": None, "callback": None}
    if atol:  # which has the units of b, and not those of a gradient
        relative = atol / (np.linalg.norm(plain(b)) or 1)
        options |= {"atol": 0.0, "rtol": min(max(rtol, relative), 1e-5)}
    if M is not None and not symmetric:
        options["M"] = _adjoint(frozen(M))
    elif isinstance(M, MatrixFree):
        options["M"] = frozen(M)
    # cg converges for many a matrix that is not quite symmetric.
    transpose = matrix if symmetric and isinstance(A, MatrixFree) else _adjoint(matrix)
    if transpose is None and not symmetric:
        raise call.refusal("with a LinearOperator that has no rmatvec", "Pass one")
    again = call.for_later("A", "b", "x0")

    def solve(_: np.ndarray, b: np.ndarray, is_adjoint: bool) -> np.ndarray:
        if not np.isfinite(scale := np.abs(b).max()) or not scale:
            return b * scale
        if not np.allclose(matrix @ start, image, 1e-10, 0):
            raise BridgeRuntimeError(
                f"The LinearOperator given to {call.name} has changed since, and backward needs "
                "it. Give each solve an operator with values of its own."
            )
        a = transpose if is_adjoint and transpose is not None else matrix
        x, info = again(A=a, b=b[:, 0] / scale, **options)
        return _converged(call, "'s adjoint", x, info)[:, None] * scale

    system, entries = _system(call.name, solve, None if isinstance(A, MatrixFree) else A)
    if isinstance(A, MatrixFree):
        return implicit(system, A.dot(start.copy()) - b, value), 0
    return solution(system, entries, b, value=value), 0


def _adjoint(operator: SciPyObject) -> SciPyObject:
    """The adjoint of a `LinearOperator`, or None if it has no `rmatvec`."""
    try:
        operator.rmatvec(np.zeros(operator.shape[0], operator.dtype))
    except NotImplementedError:
        return None
    return operator.H


def _converged(call: SciPyCall, which: str, x: np.ndarray, info: int) -> np.ndarray:
    """Return `x`, or raise if SciPy's `info` says that the solve failed.

    `which` goes in the message.
    """
    if info:
        raise BridgeRuntimeError(
            f"{call.name}{which} did not converge (info={info}), so the result has no derivative. "
            "Raise maxiter, or pass a preconditioner."
        )
    return x


@rule("sparse.linalg")
def norm(call: SciPyCall, x: SparseTensor, /, ord: float | str | None) -> Dense:
    if ord not in (None, "fro"):
        raise call.refusal(f"with ord={ord!r}", 'Pass "fro"')
    return xp.linalg.vector_norm(x.entries.summed().values)

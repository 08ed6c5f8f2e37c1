"""Functions of matrices, and special matrices in `scipy.linalg`."""

import numpy as np
from scipy import linalg

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._scipy.matrix_equations import matrices, spectrum, sylvester
from gradbridge.autodiff._scipy.mechanisms import formula, host_op, rearranged, with_checked_value
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.systems import singular
from gradbridge.autodiff._scipy.values import Dense, plain
from gradbridge.autodiff._types import Operand


def _function_vjp(grad: Dense, a: Dense, function: Function) -> Dense:
    """The upper right block of `f([[A, E], [0, A]])` is the derivative of f at A along E."""
    size, largest = a.shape[-1], np.abs(plain(grad)).max(initial=0)
    if not np.isfinite(largest):
        return grad * np.nan
    # E is made as large as A, so that it neither drives SciPy's scaling nor drowns in rounding.
    scale = float(largest / (np.abs(plain(a)).max(initial=0) or 1)) or 1.0
    top = xp.concat([a, adjoint(grad) / scale], -1)
    block = xp.concat([top, xp.concat([xp.zeros_like(a), a], -1)], -2)
    return adjoint(_matrix_function(block, function=function)[..., :size, size:]) * scale


@host_op(a=_function_vjp, sparsity="matrices")
def _matrix_function(a: np.ndarray, /, function: Function) -> np.ndarray:
    return function(a)


@rule("linalg", "expm logm sqrtm sinm cosm sinhm coshm")
def _analytic(call: SciPyCall, A: Operand, /) -> Dense:
    value, a = call(), matrices(A)
    if call.function in (linalg.logm, linalg.sqrtm):
        if np.any(np.linalg.matrix_rank(plain(a)) < a.shape[-1]):
            raise singular(call.name)
        if call.function is linalg.sqrtm and floating(A).ndim < 2:  # some versions return exp(A)
            return with_checked_value(call, value, xp.sqrt(a))
        if call.function is linalg.sqrtm:
            return _sqrtm(a, value=np.reshape(value, a.shape))
        if _is_on_branch_cut(spectrum(a)):
            detail = "with an eigenvalue on the negative real axis, where it jumps,"
            raise call.refusal(detail, "Take 2 * logm(sqrtm(A))")
    return _matrix_function(a, function=call.function, value=np.reshape(value, a.shape))


def _is_on_branch_cut(values: np.ndarray) -> bool:
    """Whether an eigenvalue is on the negative real axis, or within rounding of it.

    The block matrix of the derivative has each eigenvalue twice, and rounding splits such a pair.
    """
    parting = np.sqrt(np.finfo(values.dtype).eps) * np.abs(values).max(-1, keepdims=True)
    return bool(np.any((values.real < 0) & (np.abs(values.imag) <= 10 * parting)))


@host_op(a=lambda grad, out: sylvester(adjoint(out), adjoint(out), grad), sparsity="matrices")
def _sqrtm(a: np.ndarray, /) -> np.ndarray:
    return linalg.sqrtm(a)


@formula("linalg")
def block_diag(call: SciPyCall, arrs: tuple[Operand, ...], /) -> Dense:
    return rearranged(call.function, *arrs)


@formula("linalg", "toeplitz hankel circulant")
def _from_column_and_row(call: SciPyCall, c: Operand, r: Operand | None, /) -> Dense:
    c = floating(c)
    if r is None and call.function is linalg.toeplitz:
        r = xp.conj(c)
    return rearranged(call.function, *((c,) if r is None else (c, r)))

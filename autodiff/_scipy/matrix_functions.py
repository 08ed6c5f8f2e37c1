"""Functions of matrices, matrix equations and special matrices in `scipy.linalg`."""

import numpy as np
from scipy import linalg

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating, is_complex
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._scipy.mechanisms import formula, host_op, rearranged
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.systems import singular
from gradbridge.autodiff._scipy.values import plain
from gradbridge.autodiff._tensor import Operand


def _through_function(grad: Operand, a: Operand, function: Function) -> Operand:
    """f([[A, E], [0, A]]) has the derivative of f at A along E in its corner."""
    size, largest = a.shape[-1], np.abs(plain(grad)).max(initial=0)
    if not np.isfinite(largest):
        return grad * np.nan
    # E is made as large as A, so that it neither drives SciPy's scaling nor drowns in rounding.
    scale = float(largest / (np.abs(plain(a)).max(initial=0) or 1)) or 1.0
    top = xp.concat([a, adjoint(grad) / scale], -1)
    block = xp.concat([top, xp.concat([xp.zeros_like(a), a], -1)], -2)
    return adjoint(_matrix_function(block, function=function)[..., :size, size:]) * scale


@host_op(a=_through_function)
def _matrix_function(a: np.ndarray, /, function: Function) -> np.ndarray:
    return function(a)


def _matrices(x: Operand) -> Operand:
    x = floating(x)
    return x if x.ndim > 1 else xp.reshape(x, (1, 1))


@rule("linalg", "expm logm sqrtm sinm cosm sinhm coshm")
def _analytic(call: SciPyCall, A: Operand, /) -> Operand:
    value, a = call(), _matrices(A)
    if call.function in (linalg.logm, linalg.sqrtm):
        if np.any(np.linalg.matrix_rank(plain(a)) < a.shape[-1]):
            raise singular(call.name)
        if call.function is linalg.sqrtm:
            return _sqrtm(a, value=np.reshape(value, a.shape))
        if _on_the_cut(_spectrum(a)):
            detail = "with an eigenvalue on the negative real axis, where it jumps,"
            raise call.refusal(detail, "Take 2 * logm(sqrtm(A))")
    return _matrix_function(a, function=call.function, value=np.reshape(value, a.shape))


def _on_the_cut(values: np.ndarray) -> bool:
    """The block of `_through_function` has each twice, and rounding parts the two by about this."""
    parting = np.sqrt(np.finfo(values.dtype).eps) * np.abs(values).max(-1, keepdims=True)
    return bool(np.any((values.real < 0) & (np.abs(values.imag) <= 10 * parting)))


@host_op(a=lambda grad, out: _sylvester(adjoint(out), adjoint(out), grad))
def _sqrtm(a: np.ndarray, /) -> np.ndarray:
    return linalg.sqrtm(a)


def _refuse_singular(name: str, pairs: np.ndarray, scale: float) -> None:
    """`pairs` has the eigenvalues of the equation. SciPy perturbs those that are zero."""
    if np.abs(pairs).min(initial=np.inf) <= 100 * np.finfo(pairs.dtype).eps * scale:
        raise singular(name)


def _spectrum(a: Operand) -> np.ndarray:
    return np.linalg.eigvals(plain(a))


def _through_sylvester(grad: Operand, a: Operand, b: Operand, out: Operand) -> tuple[Operand, ...]:
    to_q = _sylvester(adjoint(a), adjoint(b), grad)
    return -to_q @ adjoint(out), -adjoint(out) @ to_q, to_q


@host_op(joint=_through_sylvester)
def _sylvester(a: np.ndarray, b: np.ndarray, q: np.ndarray, /) -> np.ndarray:
    dtype = np.result_type(a, b, q)
    return linalg.solve_sylvester(a.astype(dtype), b.astype(dtype), q.astype(dtype))


def _checked_sylvester(
    call: SciPyCall, a: Operand, b: Operand, q: Operand, value: np.ndarray
) -> Operand:
    if np.iscomplexobj(value) and not (is_complex(a) and is_complex(b)):
        ours = _sylvester(*plain((a, b, q)))
        if not np.allclose(value, ours, 0, 1e-3 * np.abs(ours).max(initial=0)):
            detail = "of real and complex matrices, which SciPy solves wrongly,"
            raise call.refusal(detail, "Cast them all to complex")
    return _sylvester(a, b, q, value=value)


@rule("linalg")
def solve_sylvester(call: SciPyCall, a: Operand, b: Operand, q: Operand, /) -> Operand:
    value, a, b = call(), floating(a), floating(b)
    left, right = _spectrum(a)[..., None], _spectrum(b)[..., None, :]
    _refuse_singular(call.name, left + right, np.abs(left).max(initial=0))
    return _checked_sylvester(call, a, b, floating(q), value)


@rule("linalg", "solve_continuous_lyapunov solve_lyapunov")
def _lyapunov(call: SciPyCall, a: Operand, q: Operand, /) -> Operand:
    value, a = call(), _matrices(a)
    values = _spectrum(a)[..., None]
    _refuse_singular(call.name, values + adjoint(values), np.abs(values).max(initial=0))
    return _checked_sylvester(call, a, adjoint(a), _matrices(q), value)


def _through_stein(grad: Operand, a: Operand, out: Operand) -> tuple[Operand, ...]:
    to_q = _stein(adjoint(a), grad)
    return to_q @ a @ adjoint(out) + adjoint(to_q) @ a @ out, to_q


@host_op(joint=_through_stein)
def _stein(a: np.ndarray, q: np.ndarray, /) -> np.ndarray:
    return linalg.solve_discrete_lyapunov(a.astype(np.result_type(a, q)), q)


@rule("linalg")
def solve_discrete_lyapunov(
    call: SciPyCall, a: Operand, q: Operand, /, method: str | None
) -> Operand:
    value, a = call(), floating(a)
    values = _spectrum(a)[..., None]
    _refuse_singular(call.name, 1 - values * adjoint(values), 1.0)
    return _stein(a, floating(q), value=value)


@formula("linalg")
def block_diag(call: SciPyCall, arrs: tuple[Operand, ...], /) -> Operand:
    return rearranged(call.function, *arrs)


@formula("linalg", "toeplitz hankel circulant")
def _from_edges(call: SciPyCall, c: Operand, r: Operand, /) -> Operand:
    c = floating(c)
    if r is None and call.function is linalg.toeplitz:
        r = xp.conj(c)
    return rearranged(call.function, *((c,) if r is None else (c, r)))

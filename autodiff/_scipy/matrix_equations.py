"""The Sylvester, Lyapunov and Riccati equations of `scipy.linalg`.

The derivative of each is a Sylvester or Lyapunov equation again, to every order.
"""

import numpy as np
from scipy import linalg

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating, is_complex
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._scipy.mechanisms import host_op
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.systems import singular
from gradbridge.autodiff._scipy.values import Dense, plain
from gradbridge.autodiff._types import Operand


def matrices(x: Operand) -> Dense:
    """A matrix or a stack of them. SciPy takes a number or a vector for one row."""
    x = floating(x)
    return x if x.ndim > 1 else xp.reshape(x, (1, -1))


def _refuse_singular(name: str, eigenvalues: np.ndarray, scale: float) -> None:
    """Raise if one of the equation's `eigenvalues` is 0. SciPy would only perturb it."""
    if np.abs(eigenvalues).min(initial=np.inf) <= 100 * np.finfo(eigenvalues.dtype).eps * scale:
        raise singular(name)


def spectrum(a: Operand) -> np.ndarray:
    """The eigenvalues, without a gradient."""
    return np.linalg.eigvals(plain(a))


def _sylvester_vjp(grad: Dense, a: Dense, b: Dense, out: Dense) -> tuple[Dense, ...]:
    to_q = sylvester(adjoint(a), adjoint(b), grad)
    return -to_q @ adjoint(out), -adjoint(out) @ to_q, to_q


@host_op(joint=_sylvester_vjp)
def sylvester(a: np.ndarray, b: np.ndarray, q: np.ndarray, /) -> np.ndarray:
    """Solve `a @ x + x @ b = q`."""
    dtype = np.result_type(a, b, q)
    return linalg.solve_sylvester(a.astype(dtype), b.astype(dtype), q.astype(dtype))


def _checked_sylvester(
    call: SciPyCall, a: Operand, b: Operand, q: Operand, value: np.ndarray
) -> Dense:
    """`sylvester` with SciPy's `value`, unless that is wrong, as for some mixed dtypes."""
    if np.iscomplexobj(value) and not (is_complex(a) and is_complex(b)):
        ours = sylvester(*plain((a, b, q)))
        if not np.allclose(value, ours, 0, 1e-3 * np.abs(ours).max(initial=0)):
            detail = "of real and complex matrices, which SciPy solves wrongly,"
            raise call.refusal(detail, "Cast them all to complex")
    return sylvester(a, b, q, value=value)


@rule("linalg")
def solve_sylvester(call: SciPyCall, a: Operand, b: Operand, q: Operand, /) -> Dense:
    value, a, b = call(), floating(a), floating(b)
    left, right = spectrum(a)[..., None], spectrum(b)[..., None, :]
    _refuse_singular(call.name, left + right, np.abs(left).max(initial=0))
    return _checked_sylvester(call, a, b, floating(q), value)


@rule("linalg", "solve_continuous_lyapunov solve_lyapunov")
def _lyapunov(call: SciPyCall, a: Operand, q: Operand, /) -> Dense:
    value, a = call(), matrices(a)
    values = spectrum(a)[..., None]
    _refuse_singular(call.name, values + adjoint(values), np.abs(values).max(initial=0))
    return _checked_sylvester(call, a, adjoint(a), matrices(q), value)


def _stein_vjp(grad: Dense, a: Dense, out: Dense) -> tuple[Dense, ...]:
    to_q = _stein(adjoint(a), grad)
    return to_q @ a @ adjoint(out) + adjoint(to_q) @ a @ out, to_q


@host_op(joint=_stein_vjp)
def _stein(a: np.ndarray, q: np.ndarray, /) -> np.ndarray:
    """Solve the Stein, or discrete Lyapunov, equation `x = a @ x @ adjoint(a) + q`."""
    return linalg.solve_discrete_lyapunov(a.astype(np.result_type(a, q)), q)


@rule("linalg")
def solve_discrete_lyapunov(
    call: SciPyCall, a: Operand, q: Operand, /, method: str | None
) -> Dense:
    value, a = call(), floating(a)
    values = spectrum(a)[..., None]
    _refuse_singular(call.name, 1 - values * adjoint(values), 1.0)
    return _stein(a, floating(q), value=value)


def _closed_loop(
    a: Operand, b: Dense, r: Operand, e: Operand, s: Dense, x: Operand, discrete: bool
) -> tuple[Dense, Dense]:
    """The optimal gain for the solution `x`, and the dynamics under it."""
    inner = adjoint(b) @ x
    if discrete:
        gain = xp.linalg.solve(r + inner @ b, inner @ a + adjoint(s))
    else:
        gain = xp.linalg.solve(r, inner @ e + adjoint(s))
    return gain, a - b @ gain


def _riccati_vjp(
    grad: Dense,
    a: Operand,
    b: Dense,
    r: Operand,
    e: Operand,
    s: Dense,
    out: Dense,
    discrete: bool,
) -> tuple[Dense, ...]:
    """The gradients of `a`, `b`, `q`, `r`, `e` and `s`, from one Lyapunov equation.

    The gain is optimal, so its own change has no first-order effect. With the gain fixed, the
    Riccati equation is a Lyapunov equation in the closed loop.
    """
    gain, closed = _closed_loop(a, b, r, e, s, out, discrete)
    inverse = xp.linalg.inv(e)
    dynamics, source = inverse @ closed, inverse @ (grad + adjoint(grad)) @ adjoint(inverse) / 2
    if discrete:
        to_q = _stein(dynamics, source)
        to_a, to_e = 2 * out @ closed @ to_q, -2 * out @ e @ to_q
    else:
        to_q = sylvester(dynamics, adjoint(dynamics), -source)
        to_a, to_e = 2 * out @ e @ to_q, 2 * out @ closed @ to_q
    back = adjoint(gain)
    return to_a, -to_a @ back, to_q, gain @ to_q @ back, to_e, -2 * to_q @ back


@host_op(joint=_riccati_vjp)
def _riccati(
    a: np.ndarray,
    b: np.ndarray,
    q: np.ndarray,
    r: np.ndarray,
    e: np.ndarray,
    s: np.ndarray,
    /,
    discrete: bool,
) -> np.ndarray:
    return (linalg.solve_discrete_are if discrete else linalg.solve_continuous_are)(
        a, b, q, r, e, s
    )


@rule("linalg", "solve_continuous_are solve_discrete_are")
def _algebraic_riccati(
    call: SciPyCall,
    a: Operand,
    b: Operand,
    q: Operand,
    r: Operand,
    e: Operand | None,
    s: Operand | None,
    /,
    balanced: bool,
) -> Dense:
    value, discrete = call(), call.function is linalg.solve_discrete_are
    a, b, q, r = map(matrices, (a, b, q, r))
    e = np.eye(a.shape[-1], dtype=a.dtype) if e is None else matrices(e)
    s = np.zeros(b.shape[-2:], b.dtype) if s is None else matrices(s)
    closed = _closed_loop(plain(a), plain(b), plain(r), plain(e), plain(s), value, discrete)[1]
    poles = spectrum(np.linalg.solve(plain(e), closed))
    margins = 1 - np.abs(poles) if discrete else poles.real
    _refuse_singular(call.name, margins, 1.0 if discrete else np.abs(poles).max(initial=0))
    return _riccati(a, b, q, r, e, s, discrete=discrete, value=value)

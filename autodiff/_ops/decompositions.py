"""Matrix decompositions. Their rules follow the conventions of torch.linalg.

The rules of `eigh`, `eig` and `svd` divide by the gaps between values. `repeated.py` handles gaps
that vanish, and explains why a forward that is being recorded *perturbs* the vectors of such
values.
"""

import math
from typing import Literal, NamedTuple, overload

from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.autodiff._engine.operands import holds_tensor
from gradbridge.autodiff._ops.arithmetic import abs, conj, imag, real
from gradbridge.autodiff._ops.arrays import (
    floating,
    identity,
    is_complex,
    library,
    on_host,
    raw,
    unsupported,
)
from gradbridge.autodiff._ops.creation import zeros_like
from gradbridge.autodiff._ops.dtypes import finfo
from gradbridge.autodiff._ops.indexing import diagonal_matrix, embed
from gradbridge.autodiff._ops.logic import nonzero_or_one, quotient_or_zero, where
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._ops.reductions import any, max
from gradbridge.autodiff._ops.repeated import Spectrum
from gradbridge.autodiff._ops.shapes import tril
from gradbridge.autodiff._ops.solves import diagonal, linalg_op, solve
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped


class EigResult(NamedTuple):
    eigenvalues: Result
    eigenvectors: Result


class QRResult(NamedTuple):
    Q: Result
    R: Result


class SVDResult(NamedTuple):
    U: Result
    S: Result
    Vh: Result


def _from_lower_triangle(x: Shaped) -> Shaped:
    """The Hermitian matrix that the lower triangle stands for."""
    below = tril(x, -1)
    return where(identity(x), real(x), below + adjoint(below))


def hermitian_of(x: Operand, *, upper: bool) -> Result:
    """The Hermitian matrix that LAPACK takes `x` for, since LAPACK reads only one triangle.

    A matrix that is Hermitian already, up to rounding, is left as it is, and so gets a Hermitian
    gradient as in torch. Any other gets the exact gradient, which lies in the triangle.
    """
    x = floating(x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise BridgeValueError(f"Shape {tuple(x.shape)} cannot be Hermitian. Pass square matrices.")
    x = adjoint(x) if upper else x
    values, matrix = x.detach() if type(x) is Tensor else x, (-2, -1)
    if not math.prod(x.shape) or not any(difference := values - adjoint(values)):
        return x
    rounding = max(abs(values), matrix) * float(finfo(x).eps) ** (2 / 3)
    return _from_lower_triangle(x) if any(max(abs(difference), matrix) > rounding) else x


def _right_solve(x: Shaped, divisor: Shaped) -> Shaped:
    """`x @ inv(divisor)`"""
    return solve(divisor.mT, x.mT).mT


def _cholesky_vjp(grad: Shaped, out: Shaped) -> Shaped:
    upper = adjoint(out)
    return _right_solve(solve(upper, _from_lower_triangle(upper @ grad) * 0.5), out)


@linalg_op(x=_cholesky_vjp)
def _cholesky(xp: Namespace, x: Array, /) -> Result:
    return xp.linalg.cholesky(x)


def cholesky(x: Operand, /, *, upper: bool = False) -> Result:
    """The lower triangular `L` with `x = L @ L^H`, or with `upper=True` its adjoint."""
    lower = _cholesky(hermitian_of(x, upper=upper))
    return adjoint(lower) if upper else lower


def _refuse_phase_dependence(phase_grads: Operand, products: Shaped, name: str) -> None:
    """Raise if the loss depends on the complex phases of the vectors, which are arbitrary.

    Args:
        phase_grads: The loss's derivative with respect to each vector's phase.
        products: The vectors' gradients in the basis of the vectors, which set the scale of
            rounding.
        name: The decomposition, for the message.
    """
    if math.prod(products.shape):
        tolerance = max(abs(raw(products))) * 1e-2 + float(finfo(phase_grads).eps) ** 0.5
        if any(abs(raw(phase_grads)) > tolerance):
            raise BridgeRuntimeError(
                f"The result depends on the complex phases of the vectors from {name}, which are "
                "arbitrary, so it has no gradient. Use them in a form such as abs(v) or v @ v^H."
            )


def _eigh_vjp(grad: tuple[Result, Result], out: tuple[Shaped, Shaped]) -> Shaped:
    (grad_values, grad_vectors), (values, vectors) = grad, out
    if grad_vectors is None:
        return (vectors * grad_values[..., None, :]) @ adjoint(vectors)
    products = adjoint(vectors) @ grad_vectors
    if is_complex(vectors):
        _refuse_phase_dependence(imag(diagonal(products)), products, "eigh")
    skew = (products - adjoint(products)) * 0.5
    inner = Spectrum(values).divide_by_gaps(skew, values, grad_values, grad_vectors)
    inner = inner if grad_values is None else inner + diagonal_matrix(grad_values)
    return vectors @ inner @ adjoint(vectors)


@linalg_op(x=_eigh_vjp, fresh=True)
def _eigh(xp: Namespace, x: Array, /, upper: bool, perturb: bool) -> tuple[Array, Array]:
    # The vectors' signs depend on which triangle is read. Only NumPy's `eigh` takes `UPLO`.
    values, vectors = xp.linalg.eigh(x, UPLO="U") if upper else xp.linalg.eigh(x)
    return values, Spectrum(values).perturb_repeated(vectors) if perturb else vectors


def eigh(x: Operand, /, UPLO: str = "L") -> EigResult:
    """The ascending eigenvalues and the eigenvectors of a Hermitian matrix, from one triangle."""
    if UPLO.upper() not in ("L", "U"):
        raise BridgeValueError(f'There is no triangle {UPLO!r}. Pass "L" or "U".')
    upper = UPLO.upper() == "U"
    x = hermitian_of(x, upper=upper)
    upper = upper and library(x) is NUMPY
    return EigResult(*_eigh(adjoint(x) if upper else x, upper, type(x) is Tensor))


def eigvalsh(x: Operand, /, UPLO: str = "L") -> Result:
    """The ascending eigenvalues of a Hermitian matrix, from one triangle."""
    return eigh(x, UPLO).eigenvalues


def _refuse_defective(vectors: Operand, spectrum: Spectrum, divisions: int) -> None:
    """Raise if the eigenvectors are so nearly dependent that rounding would swamp the gradient.

    `divisions` is how often the rule divides by them, and so magnifies errors by their condition
    number.
    """
    lengths = on_host(svdvals(raw(vectors)))
    if (
        (lengths[..., -1:] / lengths[..., :1]) ** divisions < spectrum.eps / spectrum.tolerance
    ).any():
        raise BridgeRuntimeError(
            "The eigenvectors are linearly dependent, or too nearly so, as in a Jordan block, so "
            "eig has no derivative here. Use trace, det or matrix_power, or give the whole matrix "
            "function its derivative with gb.primitive."
        )


def _eig_vjp(grad: tuple[Shaped | None, Shaped | None], out: tuple[Shaped, Shaped]) -> Shaped:
    (grad_values, grad_vectors), (values, vectors) = grad, out
    back, spectrum = adjoint(vectors), Spectrum(values)
    _refuse_defective(vectors, spectrum, 1 if grad_vectors is None else 2)
    inner = 0 if grad_values is None else diagonal_matrix(grad_values)
    if grad_vectors is not None:
        products = back @ grad_vectors
        _refuse_phase_dependence(imag(diagonal(products)), products, "eig")
        stretch = back @ (vectors * real(diagonal(products))[..., None, :])  # each has length 1
        inner = inner + spectrum.divide_by_gaps(
            products - stretch, conj(values), grad_values, grad_vectors
        )
    return solve(back, inner @ back)


@linalg_op(x=_eig_vjp, fresh=True)
def _eig(xp: Namespace, x: Array, /, perturb: bool) -> tuple[Array, Array]:
    if not hasattr(xp.linalg, "eig"):
        raise unsupported(f"eig, which {xp.__name__} lacks,", "Move the matrix to NumPy")
    values, vectors = xp.linalg.eig(floating(x))
    if perturb and (perturbed := Spectrum(values).perturb_repeated(vectors)) is not vectors:
        vectors = perturbed / xp.linalg.vector_norm(perturbed, axis=-2, keepdims=True)
    return values, vectors


def eig(x: Operand, /) -> EigResult:
    """The eigenvalues of a square matrix, and its eigenvectors as columns of length 1."""
    return EigResult(*_eig(x, holds_tensor(x)))


def eigvals(x: Operand, /) -> Result:
    """The eigenvalues of a square matrix, in no particular order."""
    return eig(x).eigenvalues


def _leading_columns(
    grad: Shaped | None, out: Shaped, count: int, remedy: str
) -> tuple[Shaped, Shaped]:
    """A factor's gradient and the factor, both cut to their first `count` columns.

    The other columns only complete a basis, and are arbitrary. So a gradient for them is refused,
    with `remedy` as the option that leaves them out.
    """
    if out.shape[-1] > count:
        if grad is not None and any(raw(grad)[..., count:] != 0):
            raise BridgeRuntimeError(
                "The result depends on vectors that only complete a basis. Those are arbitrary, "
                f"so it has no gradient. Pass {remedy}."
            )
        grad, out = None if grad is None else grad[..., :count], out[..., :count]
    return zeros_like(out) if grad is None else grad, out


def _svd_vjp(grad: tuple[Result, ...], out: tuple[Shaped, ...]) -> Shaped:
    (grad_u, grad_values, grad_vh), (u, values, vh) = grad, out
    count, across = values.shape[-1], values[..., None, :]
    if grad_u is None and grad_vh is None:
        return (u[..., :count] * grad_values[..., None, :]) @ vh[..., :count, :]
    grad_v = None if grad_vh is None else adjoint(grad_vh)
    grad_u, u = _leading_columns(grad_u, u, count, "full_matrices=False")
    grad_v, v = _leading_columns(grad_v, adjoint(vh), count, "full_matrices=False")
    left, right = adjoint(u) @ grad_u, adjoint(v) @ grad_v
    mixing = (left - adjoint(left)) * across + values[..., None] * (right - adjoint(right))
    spectrum, sums = Spectrum(values), nonzero_or_one(across + values[..., None])
    inner = spectrum.divide_by_gaps(mixing / sums, values, grad_values, grad_u, grad_v)
    if grad_values is not None:
        inner = inner + diagonal_matrix(grad_values)
    if is_complex(u):
        _refuse_phase_dependence(imag(diagonal(left + right)), abs(left) + abs(right), "svd")
        inner = inner + diagonal_matrix(
            quotient_or_zero(imag(diagonal(left - right)), values) * 0.5j
        )
    total = u @ inner
    if u.shape[-2] > count and grad[0] is not None:
        total = total + quotient_or_zero(grad_u - u @ left, across)
    total = total @ adjoint(v)
    if v.shape[-2] > count and grad[2] is not None:
        total = total + u @ adjoint(quotient_or_zero(grad_v - v @ right, across))
    if is_complex(u) or u.shape[-2] != v.shape[-2]:
        total = spectrum.check_small_values(total, values, grad_values, grad_u, grad_v)
    return spectrum.check_null_values(
        total, spectrum.null_values(u, v), grad_values, grad_u, grad_v
    )


@linalg_op(x=_svd_vjp, fresh=True)
def _svd(xp: Namespace, x: Array, /, full_matrices: bool, perturb: bool) -> tuple[Array, ...]:
    u, values, vh = xp.linalg.svd(floating(x), full_matrices=full_matrices)
    if not perturb:
        return u, values, vh
    spectrum, v = Spectrum(values), adjoint(vh)
    null = spectrum.null_values(u, v)
    if not (null.any() or spectrum.repeated.any()):
        return u, values, vh
    u, v = (
        spectrum.perturb_null_space(spectrum.perturb_repeated(each), null, seed)
        for each, seed in ((u, 1), (v, 2))
    )
    return u, values, adjoint(v)


def svd(x: Operand, /, full_matrices: bool = True) -> SVDResult:
    """`U`, the descending singular values `S`, and `Vh`, with `x = U @ diag(S) @ Vh`."""
    return SVDResult(*_svd(x, full_matrices, holds_tensor(x)))


def svdvals(x: Operand, /) -> Result:
    """The singular values, in descending order."""
    return svd(x, False).S


def _qr_vjp(grad: tuple[Shaped | None, Shaped | None], out: tuple[Shaped, Shaped]) -> Shaped:
    (grad_q, grad_r), (q, r) = grad, out
    count = min(r.shape[-2:])
    grad_q, q = _leading_columns(grad_q, q, count, 'mode="reduced"')
    grad_r, r = (zeros_like(r) if grad_r is None else grad_r)[..., :count, :], r[..., :count, :]
    inner = adjoint(q) @ grad_q - grad_r @ adjoint(r)
    if r.shape[-1] == count:
        return _right_solve(grad_q - q @ _from_lower_triangle(adjoint(inner)), adjoint(r))
    skew = tril(inner - adjoint(inner))
    square = _right_solve(q @ where(identity(skew), skew * 0.5, skew), adjoint(r[..., :count]))
    return q @ grad_r + embed(square, (..., slice(0, count)), tuple(r.shape))


@linalg_op(x=_qr_vjp)
def _qr(xp: Namespace, x: Array, /, mode: str) -> tuple[Array, ...]:
    return tuple(xp.linalg.qr(floating(x), mode=mode))


@overload
def qr(x: Operand, /, mode: Literal["reduced", "complete"] = "reduced") -> QRResult: ...
@overload
def qr(x: Operand, /, mode: Literal["r"]) -> Result: ...
def qr(x: Operand, /, mode: str = "reduced") -> QRResult | Result:
    """The orthonormal `Q` and triangular `R` with `x = Q @ R`, or with `mode="r"` only `R`."""
    if mode not in ("reduced", "complete", "r"):
        raise unsupported(f"qr with mode={mode!r}", 'Pass "reduced", "complete" or "r"')
    return _qr(x, "reduced")[1] if mode == "r" else QRResult(*_qr(x, mode))

"""Matrix decompositions. Their rules follow the conventions of torch.linalg."""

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
from gradbridge.autodiff._ops.logic import nonzero_or_one, where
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


def _mirrored(x: Shaped) -> Shaped:
    """The Hermitian matrix that the lower triangle stands for."""
    below = tril(x, -1)
    return where(identity(x), real(x), below + adjoint(below))


def hermitian_of(x: Operand, *, upper: bool) -> Result:
    """The matrix that LAPACK sees, which reads one triangle.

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
    return _mirrored(x) if any(max(abs(difference), matrix) > rounding) else x


def _right_solve(x: Shaped, divisor: Shaped) -> Shaped:
    """`x @ inv(divisor)`"""
    return solve(divisor.mT, x.mT).mT


def _cholesky_vjp(grad: Shaped, out: Shaped) -> Shaped:
    upper = adjoint(out)
    return _right_solve(solve(upper, _mirrored(upper @ grad) * 0.5), out)


@linalg_op(x=_cholesky_vjp)
def _cholesky(xp: Namespace, x: Array, /) -> Result:
    return xp.linalg.cholesky(x)


def cholesky(x: Operand, /, *, upper: bool = False) -> Result:
    """The lower triangular `L` with `x = L @ L^H`, or with `upper=True` its adjoint."""
    lower = _cholesky(hermitian_of(x, upper=upper))
    return adjoint(lower) if upper else lower


def _refuse_phase(turns: Operand, products: Shaped, name: str) -> None:
    """`turns` is how the result changes with the phase of each vector, which is arbitrary."""
    if math.prod(products.shape):
        tolerance = max(abs(raw(products))) * 1e-2 + float(finfo(turns).eps) ** 0.5
        if any(abs(raw(turns)) > tolerance):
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
        _refuse_phase(imag(diagonal(products)), products, "eigh")
    turns = (products - adjoint(products)) * 0.5
    inner = Spectrum(values).over_gaps(turns, values, grad_values, grad_vectors)
    inner = inner if grad_values is None else inner + diagonal_matrix(grad_values)
    return vectors @ inner @ adjoint(vectors)


@linalg_op(x=_eigh_vjp, fresh=True)
def _eigh(xp: Namespace, x: Array, /, upper: bool, turn: bool) -> tuple[Array, Array]:
    # The triangle decides the vectors' signs, and the standard cannot name one.
    values, vectors = xp.linalg.eigh(x, UPLO="U") if upper else xp.linalg.eigh(x)
    return values, Spectrum(values).turned(vectors) if turn else vectors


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


def _refuse_defective(vectors: Operand, spectrum: Spectrum, times: int) -> None:
    """Raise if the vectors' condition number, to the power `times`, would swamp the gradient."""
    lengths = on_host(svdvals(raw(vectors)))
    if ((lengths[..., -1:] / lengths[..., :1]) ** times < spectrum.eps / spectrum.tolerance).any():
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
        _refuse_phase(imag(diagonal(products)), products, "eig")
        stretch = back @ (vectors * real(diagonal(products))[..., None, :])  # each has length 1
        inner = inner + spectrum.over_gaps(
            products - stretch, conj(values), grad_values, grad_vectors
        )
    return solve(back, inner @ back)


@linalg_op(x=_eig_vjp, fresh=True)
def _eig(xp: Namespace, x: Array, /, turn: bool) -> tuple[Array, Array]:
    if not hasattr(xp.linalg, "eig"):
        raise unsupported(f"eig, which {xp.__name__} lacks,", "Move the matrix to NumPy")
    values, vectors = xp.linalg.eig(floating(x))
    if turn and (turned := Spectrum(values).turned(vectors)) is not vectors:
        vectors = turned / xp.linalg.vector_norm(turned, axis=-2, keepdims=True)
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
    """A factor's gradient and the factor, without the columns that only complete a basis."""
    if out.shape[-1] > count:
        if grad is not None and any(raw(grad)[..., count:] != 0):
            raise BridgeRuntimeError(
                "The result depends on vectors that only complete a basis. Those are arbitrary, "
                f"so it has no gradient. Pass {remedy}."
            )
        grad, out = None if grad is None else grad[..., :count], out[..., :count]
    return zeros_like(out) if grad is None else grad, out


def _over(x: Operand, values: Operand) -> Shaped:
    """`x / values`, but 0 for the unused vectors of a singular value of 0."""
    return x / where((x == 0) & (values == 0), 1, values)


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
    inner = spectrum.over_gaps(mixing / sums, values, grad_values, grad_u, grad_v)
    if grad_values is not None:
        inner = inner + diagonal_matrix(grad_values)
    if is_complex(u):
        _refuse_phase(imag(diagonal(left + right)), abs(left) + abs(right), "svd")
        inner = inner + diagonal_matrix(_over(imag(diagonal(left - right)), values) * 0.5j)
    total = u @ inner
    if u.shape[-2] > count and grad[0] is not None:
        total = total + _over(grad_u - u @ left, across)
    total = total @ adjoint(v)
    if v.shape[-2] > count and grad[2] is not None:
        total = total + u @ adjoint(_over(grad_v - v @ right, across))
    if is_complex(u) or u.shape[-2] != v.shape[-2]:
        total = spectrum.near_zeros(total, values, grad_values, grad_u, grad_v)
    return spectrum.at_zeros(total, spectrum.free(u, v), grad_values, grad_u, grad_v)


@linalg_op(x=_svd_vjp, fresh=True)
def _svd(xp: Namespace, x: Array, /, full_matrices: bool, turn: bool) -> tuple[Array, ...]:
    u, values, vh = xp.linalg.svd(floating(x), full_matrices=full_matrices)
    if not turn:
        return u, values, vh
    spectrum, v = Spectrum(values), adjoint(vh)
    free = spectrum.free(u, v)
    if not (free.any() or spectrum.repeated.any()):
        return u, values, vh
    u, v = (spectrum.freed(spectrum.turned(each), free, seed) for each, seed in ((u, 1), (v, 2)))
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
        return _right_solve(grad_q - q @ _mirrored(adjoint(inner)), adjoint(r))
    turn = tril(inner - adjoint(inner))
    square = _right_solve(q @ where(identity(turn), turn * 0.5, turn), adjoint(r[..., :count]))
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

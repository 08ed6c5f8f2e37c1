"""The decompositions of `scipy.linalg`, as the tape's own ops under SciPy's options.

Vectors are fixed only up to their signs or phases, and SciPy may choose others than NumPy. Each
rule turns the tape's results into SciPy's.
"""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arithmetic import squared_magnitude
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._ops.products import adjoint
from gradbridge.autodiff._scipy.mechanisms import formula, with_checked_value
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.systems import hermitian
from gradbridge.autodiff._scipy.values import Dense, SciPyValue, plain
from gradbridge.autodiff._types import Operand


def _phases(ours: Operand, theirs: Operand) -> np.ndarray:
    """The factor of magnitude 1 that turns each of the tape's vectors into SciPy's."""
    overlap = np.sum(np.conj(plain(ours)) * theirs, -2, keepdims=True)
    return np.sign(np.where(overlap == 0, 1, overlap))


@formula("linalg")
def det(call: SciPyCall, a: Operand, /) -> Dense:
    return xp.linalg.det(floating(a))


@formula("linalg")
def norm(
    call: SciPyCall, a: Operand, /, ord: SciPyValue, axis: SciPyValue, keepdims: bool
) -> Dense:
    return np.linalg.norm(floating(a), ord, axis, keepdims)


def _pseudo_inverse(a: Dense, rank: SciPyValue) -> Dense:
    """The pseudo-inverse from the `rank` largest singular values, as SciPy kept those."""
    if a.ndim > 2:
        return xp.stack([_pseudo_inverse(*each) for each in zip(a, rank, strict=True)])
    values = np.append(linalg.svdvals(plain(a)), [0])
    if not rank:
        return adjoint(a) * 0
    return xp.linalg.pinv(a, rtol=(values[rank - 1] + values[rank]) / 2 / values[0])


@formula("linalg", "pinv pinvh")
def _pinv(
    call: SciPyCall, a: Operand, /, lower: bool | None, return_rank: bool, **_: object
) -> Dense | tuple[Dense, None]:
    a = floating(a) if lower is None else hermitian(floating(a), lower=lower)
    out = _pseudo_inverse(a, call(return_rank=True)[1])
    return (out, None) if return_rank else out


@rule("linalg")
def lstsq(
    call: SciPyCall, a: Operand, b: Operand, /, **_: object
) -> tuple[Dense | int | None, ...]:
    value, a, b = call(), floating(a), floating(b)
    if a.ndim > 2 or b.ndim > 2:
        raise call.refusal("for a stack of matrices", "Loop over them")
    x = _pseudo_inverse(a, value[2]) @ b
    residues = xp.sum(squared_magnitude(a @ x - b), 0) if np.size(value[1]) else None
    return with_checked_value(
        call, value, (x, residues, None, None if value[3] is None else xp.linalg.svdvals(a))
    )


@formula("linalg")
def svdvals(call: SciPyCall, a: Operand, /) -> Dense:
    return xp.linalg.svdvals(floating(a))


@rule("linalg")
def svd(
    call: SciPyCall, a: Operand, /, full_matrices: bool, compute_uv: bool, **_: object
) -> Dense | tuple[Dense, Dense, Dense]:
    value, a = call(), floating(a)
    if not compute_uv:
        return with_checked_value(call, value, xp.linalg.svdvals(a))
    u, values, vh = xp.linalg.svd(a, full_matrices)
    left, right, count = (
        _phases(u, value[0]),
        _phases(adjoint(vh), adjoint(value[2])),
        values.shape[-1],
    )
    right[..., :count] = left[..., :count]
    return u * left, with_checked_value(call, value[1], values), vh * adjoint(right)


@rule("linalg")
def qr(
    call: SciPyCall, a: Operand, /, mode: str, pivoting: bool, lwork: int | None
) -> Dense | tuple[Dense, ...]:
    value, a = call(), floating(a)
    if mode == "raw":
        raise call.refusal('with mode="raw"', 'Pass "economic"')
    if pivoting:
        a = xp.take_along_axis(a, value[-1][..., None, :])
    q, r = xp.linalg.qr(a, "reduced" if mode == "economic" else "complete")
    if isinstance(value, np.ndarray):  # as SciPy gives r alone for a stack
        return with_checked_value(call, value, r)
    return with_checked_value(
        call, value, (*([] if mode == "r" else [q]), r, *[None] * bool(pivoting))
    )


@rule("linalg", "eigh eigvalsh")
def _eigh(
    call: SciPyCall,
    a: Operand,
    b: Operand | None,
    /,
    lower: bool,
    type: int,
    subset_by_index: Sequence[float] | None,
    subset_by_value: Sequence[float] | None,
    **_: object,
) -> Dense | tuple[Dense, Dense]:
    value, a = call(), hermitian(floating(a), lower=lower)
    if b is None:
        values, vectors = xp.linalg.eigh(a)
    else:  # with b = L L^H, each of the three types becomes a standard problem
        low = xp.linalg.cholesky(hermitian(floating(b), lower=lower))
        back = adjoint(xp.linalg.inv(low))
        basis = back if type == 1 else low
        values, vectors = xp.linalg.eigh(adjoint(basis) @ a @ basis)
        vectors = (low if type == 3 else back) @ vectors
    found = value[0] if isinstance(value, tuple) else value
    start = 0 if subset_by_index is None else int(subset_by_index[0])
    if subset_by_value is not None:
        start = int(np.sum(plain(values) <= subset_by_value[0], -1).max())
    chosen = slice(start, start + found.shape[-1])
    values, vectors = with_checked_value(call, found, values[..., chosen]), vectors[..., chosen]
    return (values, vectors * _phases(vectors, value[1])) if isinstance(value, tuple) else values


def _eigenvalues_for_singular_b(
    call: SciPyCall, value: np.ndarray, a: Operand, b: Operand
) -> Dense:
    """The generalised eigenvalues where `b` has no inverse, so that some of them are infinite.

    They follow from the eigenvalues `1 / (value - shift)` of `inv(a - shift * b) @ b`.
    """
    finite, scale = np.isfinite(value), np.abs(plain(a)).max() / (np.abs(plain(b)).max() or 1)
    shift = min(
        (scale or 1) * np.array([0, 0.7, -1.1, 1.9]),
        key=lambda each: np.linalg.cond(plain(a) - each * plain(b)).max(),
    )
    inverses = xp.linalg.eig(xp.linalg.solve(a - shift * b, b))[0]
    wanted = 1 / (np.where(finite, value, shift + 1) - shift)
    order = np.abs(wanted[..., None] - plain(inverses)[..., None, :]).argmin(-1)
    return with_checked_value(
        call, value, shift + 1 / xp.where(finite, xp.take_along_axis(inverses, order), 1)
    )


@rule("linalg", "eig eigvals")
def _eig(
    call: SciPyCall, a: Operand, b: Operand | None, /, right: bool | None
) -> Dense | tuple[Dense, Dense]:
    value, a = call(), floating(a)
    if b is not None and right:
        raise call.refusal("for the vectors of a generalised problem", "Pass solve(b, a) alone")
    if b is not None and np.any(np.linalg.cond(plain(floating(b))) > 1e8):
        return _eigenvalues_for_singular_b(call, value, a, floating(b))
    values, vectors = xp.linalg.eig(a if b is None else xp.linalg.solve(floating(b), a))
    found = value[0] if right else value
    distances = np.abs(found[..., None] - plain(values)[..., None, :])
    if not np.allclose(found, plain(values)):  # the same values, in another order
        order = distances.argmin(-1)
        values = xp.take_along_axis(values, order)
        vectors = xp.take_along_axis(vectors, order[..., None, :])
    values = with_checked_value(call, found, values)
    if not right:
        return values
    vectors = vectors * _phases(vectors, value[1])
    return values, vectors if np.iscomplexobj(value[1]) else xp.real(vectors)

"""Linear systems and inverses over the last two axes, on which the decompositions are built."""

import functools
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._contract.types import Array, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.generic import namespace_of
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._engine.usage import MaskedGrad, zero_unused
from gradbridge.autodiff._ops import indexing
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._ops.products import adjoint, matmul
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped

# LAPACK has no half precision, so every op of linear algebra computes in at least float32.
linalg_op = functools.partial(op, wide=True, sparsity="matrices")


def _solve_vjp(
    grad: Shaped, ghosts: Sequence[Ghost | None], a: Shaped, out: Shaped, used: Array
) -> tuple[Shaped | MaskedGrad | None, Shaped | MaskedGrad]:
    """The gradients of `a` and `b`. `used` marks the elements of `out` that the loss uses."""
    grad_b = _solve(adjoint(a), grad)
    if used is None:
        return None if ghosts[0] is None else matmul(-grad_b, adjoint(out)), grad_b
    xp = namespace_of(used)
    columns = xp.any(used, axis=-2, keepdims=True)  # each column of `b` is a system of its own
    grad_a = matmul(-grad_b, adjoint(zero_unused(out, columns)))
    return MaskedGrad(grad_a, xp.any(columns, axis=-1, keepdims=True)), MaskedGrad(grad_b, columns)


@linalg_op(joint=_solve_vjp, fresh=True, sparsity="reported")
def _solve(xp: Namespace, a: Array, b: Array, /) -> Result:
    if a.shape[:-2] != b.shape[:-2]:  # CuPy does not broadcast, and torch may take b for vectors
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (xp.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b))
    return xp.linalg.solve(a, b)


def solve(x1: Operand, x2: Operand, /) -> Result:
    """The `x` with `x1 @ x = x2`. `x2` is one vector, or else a stack of matrices."""
    a, b = array_of(x1), array_of(x2)
    return _solve(a, b[:, None])[..., 0] if b.ndim == 1 else _solve(a, b)


@linalg_op(x=lambda grad, out: -(adjoint(out) @ grad @ adjoint(out)), fresh=True)
def inv(xp: Namespace, x: Array, /) -> Result:
    """The inverse of a square matrix."""
    return xp.linalg.inv(floating(x))


def diagonal(x: Operand, /, *, offset: int = 0) -> Result:
    """A diagonal of the last two axes. A positive `offset` is above the main one."""
    return indexing.diagonal(x, offset, -2, -1)

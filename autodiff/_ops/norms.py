"""Norms of vectors and matrices. At zero, each has the gradient zero."""

import math

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array, Axes, Namespace
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._ops.arithmetic import abs, sign, squared_magnitude
from gradbridge.autodiff._ops.arrays import axes_of, floating
from gradbridge.autodiff._ops.decompositions import svdvals
from gradbridge.autodiff._ops.logic import nonzero_or_one, where
from gradbridge.autodiff._ops.reductions import max, min, sum, with_reduced_axes
from gradbridge.autodiff._ops.shapes import moveaxis
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped


def _norm_vjp(grad: Shaped, x: Shaped, out: Shaped, axis: Axes, ord: float) -> Shaped:
    grad, out = (
        with_reduced_axes(where(out == 0, 0, grad), x.shape, axis),
        with_reduced_axes(out, x.shape, axis),
    )
    if ord == 2:  # smooth also where one element is zero
        return x * (grad / nonzero_or_one(out))
    return grad * sign(x) * (nonzero_or_one(abs(x)) / nonzero_or_one(out)) ** (ord - 1)


@op(x=_norm_vjp, wide=True, fresh=True, sparsity="lanes")
def _p_norm(xp: Namespace, x: Array, /, axis: Axes, keepdims: bool, ord: float) -> Result:
    if ord == 2:
        return xp.sqrt(xp.sum(squared_magnitude(x), axis=axis, keepdims=keepdims))
    return xp.sum(xp.abs(x) ** ord, axis=axis, keepdims=keepdims) ** (1 / ord)


def vector_norm(
    x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float | str = 2
) -> Result:
    """`sum(abs(x) ** ord, axis) ** (1 / ord)`, or its limit. Order 0 counts what is not zero."""
    x = floating(x)
    if isinstance(ord, str):
        raise BridgeValueError(f"A vector has no norm of order {ord!r}. Pass a number.")
    if (ord := float(ord)) in (math.inf, -math.inf):
        return (max if ord > 0 else min)(abs(x), axis, keepdims=keepdims)
    if ord in (0, 1):
        return sum(abs(x) if ord else sign(abs(x)), axis, keepdims=keepdims)
    return _p_norm(x, axis, keepdims, ord)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | str = "fro") -> Result:
    """A norm over the last two axes, of order "fro", "nuc", 1, 2, inf or a negative of those."""
    x = floating(x)
    if ord in ("fro", "f"):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        parts = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        parts = sum(abs(x), -2 if ord in (1, -1) else -1)
    else:
        raise BridgeValueError(
            f'A matrix has no norm of order {ord!r}. Pass "fro", "nuc", 1, 2, inf or a negative.'
        )
    out = (sum if ord == "nuc" else max if float(ord) > 0 else min)(parts, -1)
    return out[..., None, None] if keepdims else out


def norm(
    x: Operand, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Result:
    """`vector_norm` over one axis or `matrix_norm` over two, as `np.linalg.norm` chooses."""
    x = floating(x)
    axes = axes_of(axis, x.ndim)
    if (ord is None and axis is None) or len(axes) == 1:
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise BridgeValueError(f"A norm is over one axis or two, not {len(axes)}. Pass axis=.")
    out = matrix_norm(moveaxis(x, axes, (-2, -1)), ord="fro" if ord is None else ord)
    return with_reduced_axes(out, x.shape, axes) if keepdims else out

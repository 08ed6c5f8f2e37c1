"""NumPy's weighted averages and covariances."""

import math

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Axes
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._numpy.table import numpy
from gradbridge.autodiff._ops.arrays import axes_of, floating, is_complex, raw
from gradbridge.autodiff._types import Operand, Shaped


@numpy
def average(
    a: Operand,
    axis: Axes = None,
    weights: Operand | None = None,
    returned: bool = False,
    keepdims: bool = False,
) -> Shaped | tuple[Shaped, Shaped]:
    if weights is None and not returned:
        return xp.mean(a, axis, keepdims=keepdims)
    a = array_of(a)
    weights = xp.ones_like(floating(a)) if weights is None else array_of(weights)
    if weights.shape != a.shape:
        if axis is None or weights.shape != tuple(a.shape[at] for at in axes_of(axis, a.ndim)):
            raise BridgeValueError(
                f"Weights of shape {weights.shape} do not fit shape {a.shape} with axis={axis}. "
                "Give them the shape of the array, or of the axes that are averaged."
            )
        rest = range(weights.ndim, a.ndim)
        weights = xp.moveaxis(xp.expand_dims(weights, tuple(rest)), range(weights.ndim), axis)
    total = xp.sum(weights, axis, keepdims=keepdims)
    out = xp.sum(a * weights, axis, keepdims=keepdims) / total
    return (out, total + xp.zeros_like(out)) if returned else out


@numpy
def cov(
    m: Operand,
    y: Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Operand | None = None,
    aweights: Operand | None = None,
) -> Shaped:
    def rows(x: Shaped) -> Shaped:
        return x[None, :] if x.ndim == 1 else x if rowvar else x.mT

    x = xp.concat([rows(floating(each)) for each in (m, y) if each is not None])
    given = [array_of(each) for each in (fweights, aweights) if each is not None]
    weights, ddof = math.prod(given) if given else None, int(not bias) if ddof is None else ddof
    x = x - average(x, 1, weights, keepdims=True)
    if weights is None:
        return xp.squeeze(x @ xp.conj(x).mT / (x.shape[1] - ddof))
    total = xp.sum(weights)
    correction = ddof if aweights is None else ddof * xp.sum(weights * given[-1]) / total
    return xp.squeeze(x @ xp.conj(x * weights).mT / (total - correction))


@numpy
def corrcoef(x: Operand, y: Operand | None = None, rowvar: bool = True) -> Shaped:
    c = cov(x, y, rowvar)
    if not c.ndim:
        return c / c
    spread = xp.sqrt(xp.real(xp.linalg.diagonal(c)))
    c = c / spread[:, None] / spread
    # Rounding may overshoot, so the values are clipped. The gradient stays that of the unclipped.
    return c if is_complex(c) else c - raw(c - xp.clip(c, -1, 1))

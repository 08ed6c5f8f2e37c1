"""The linear filters of `scipy.ndimage`.

A filter extends its input and slides a kernel over that. So its adjoint runs the filter mirrored,
over a gradient padded with zeros, and adds each margin back to the elements that it repeated.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gradbridge.adapters._contract.types import Axes
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import axes_of, floating
from gradbridge.autodiff._scipy.mechanisms import linear
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, is_tracked
from gradbridge.autodiff._scipy.windows import convolved, extended, sources
from gradbridge.autodiff._types import Operand

BoundaryModes = str | Sequence[str]  # such as "reflect": one for all axes, or one for each


def _fold_margins(x: np.ndarray, axis: int, width: int, mode: str) -> np.ndarray:
    """The adjoint of extending an axis: add each margin to the elements it repeats.

    Writes to `x`.
    """
    x = np.moveaxis(x, axis, 0)
    inside = x[width:-width]
    if (repeats := sources(len(inside), width, mode)) is not None:
        for place in *range(width), *range(-width, 0):
            inside[repeats[place]] += x[place]
    return np.moveaxis(inside, 0, axis)


def _linear_filter(
    call: SciPyCall, x: Operand, axes: Axes, reach: ArrayLike, mode: BoundaryModes
) -> Dense:
    """The rule for any filter with constant weights. Its adjoint calls the same function of SciPy.

    `reach` bounds how far the kernel extends from its centre, along each of the axes.
    """
    value, x = call(), floating(x)
    chosen, again = axes_of(axes, x.ndim), call.for_later("input")
    modes = [mode] * len(chosen) if isinstance(mode, str) else mode
    margins = [
        (axis, int(width), each)
        for axis, width, each in zip(
            chosen, np.broadcast_to(reach, len(chosen)), modes, strict=True
        )
        if x.size and width >= 1 and sources(1, 0, each) is not None
    ]

    def adjoint(grad: np.ndarray) -> np.ndarray:
        widths = np.zeros((grad.ndim, 2), int)
        for axis, width, _ in margins:
            widths[axis] = width
        mirrored = np.pad(np.flip(grad).conj(), widths) if grad.ndim else grad.conj()
        out = np.flip(again(input=mirrored, mode="constant", cval=0.0).conj())
        for margin in margins:
            out = _fold_margins(out, *margin)
        return out

    return linear(x, forward=lambda x: again(input=x, cval=0.0), adjoint=adjoint, value=value)


@rule("ndimage", "gaussian_filter gaussian_filter1d")
def _gaussian(
    call: SciPyCall,
    input: Operand,
    /,
    sigma: ArrayLike,
    order: ArrayLike,
    mode: BoundaryModes,
    cval: float,
    truncate: float,
    radius: object,
    axis: int | None,
    axes: Axes,
) -> Dense:
    reach = np.where(np.equal(radius, None), np.multiply(truncate, sigma) + 0.5, radius)  # type: ignore[call-overload]
    return _linear_filter(call, input, axes if axis is None else axis, reach, mode)


@rule("ndimage", "uniform_filter uniform_filter1d")
def _uniform(
    call: SciPyCall,
    input: Operand,
    /,
    size: int | Sequence[int],
    mode: BoundaryModes,
    cval: float,
    origin: int | Sequence[int],
    axis: int | None,
    axes: Axes,
) -> Dense:
    reach = np.floor_divide(size, 2) + np.abs(origin)
    return _linear_filter(call, input, axes if axis is None else axis, reach, mode)


@rule("ndimage")
def gaussian_laplace(
    call: SciPyCall,
    input: Operand,
    /,
    sigma: float | Sequence[float],
    mode: BoundaryModes,
    cval: float,
    axes: Axes,
) -> Dense:
    if not isinstance(mode, str):
        raise call.refusal("with a mode for each axis", "Pass one")
    # SciPy pairs the sigmas with `axes` only if that leaves some out. The widest reach serves all.
    return _linear_filter(call, input, axes, 4 * np.max(sigma, initial=0) + 0.5, mode)


@rule("ndimage", "laplace sobel prewitt")
def _stencil(
    call: SciPyCall,
    input: Operand,
    /,
    mode: BoundaryModes,
    cval: float,
    axis: int | None,
    axes: Axes,
) -> Dense:
    return _linear_filter(call, input, axes, 1, mode)


@rule("ndimage", "convolve correlate convolve1d correlate1d")
def _weighted(
    call: SciPyCall,
    input: Operand,
    weights: Operand,
    /,
    mode: str,
    cval: float,
    origin: int | Sequence[int],
    axis: int | None,
    axes: Axes,
) -> Dense:
    x, weights = floating(input), floating(weights)
    chosen = axes_of(axes if axis is None else axis, x.ndim)
    if list(chosen) != sorted(chosen):
        raise call.refusal("with axes out of order", "Sort them")
    if not is_tracked(weights):
        return _linear_filter(
            call, x, chosen, np.floor_divide(weights.shape, 2) + np.abs(origin), mode
        )
    value, shape, shifts = call(), np.ones(x.ndim, int), np.zeros(x.ndim, int)
    shape[list(chosen)], shifts[list(chosen)] = weights.shape, origin
    kernel, centres = xp.reshape(weights, shape.tolist()), shape // 2 + shifts
    if call.function.__name__.startswith("correlate"):
        kernel, centres = xp.flip(xp.conj(kernel)), shape - 1 - centres
    window = list(zip((centres + shape - 1).tolist(), x.shape, strict=True))
    return convolved(
        extended(x, (shape - 1).tolist(), mode, cval), kernel, window=window, value=value
    )

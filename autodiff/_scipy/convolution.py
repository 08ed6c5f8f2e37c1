"""Convolution and correlation in `scipy.signal`."""

import numpy as np

from gradbridge.adapters._contract.types import Axes
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import axes_of, floating
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._scipy.windows import convolved, extended
from gradbridge.autodiff._types import Operand


def _kernel(call: SciPyCall, in2: Operand) -> Dense:
    """The second argument as a convolution's kernel. A correlation flips and conjugates it."""
    correlates = call.function.__name__.startswith("correlate")
    return xp.flip(xp.conj(floating(in2))) if correlates else floating(in2)


@rule("signal", "convolve correlate fftconvolve oaconvolve")
def _convolve(call: SciPyCall, in1: Operand, in2: Operand, /, axes: Axes, **_: object) -> Dense:
    """Each mode keeps the middle of the full convolution, so the shape gives the window."""
    value, x, y = np.asarray(call()), floating(in1), _kernel(call, in2)
    if not value.ndim or not value.size:
        return x * y if value.size else value
    chosen = axes_of(axes, x.ndim)
    window = [
        ((m + n - 1 - size) // 2, size) if axis in chosen or 1 in (m, n) else None
        for axis, (m, n, size) in enumerate(zip(x.shape, y.shape, value.shape, strict=True))
    ]
    return convolved(x, y, window=window, value=value)


@rule("signal", "convolve2d correlate2d")
def _convolve2d(
    call: SciPyCall, in1: Operand, in2: Operand, fillvalue: Operand, /, mode: str, boundary: str
) -> Dense:
    value, x, y = call(), floating(in1), _kernel(call, in2)
    correlates = call.function.__name__ == "correlate2d"
    if correlates and mode == "valid" and y.size > x.size and np.iscomplexobj(value):
        raise call.refusal('of complex numbers, "valid" for a larger kernel,', "Use correlate")
    rounds_up = mode == "same" and correlates  # matters for a kernel of even size
    sizes = list(zip(x.shape, y.shape, value.shape, strict=True))
    widths = [0 if mode == "valid" else n - 1 for n in y.shape]
    window = [
        ((m + n - 1 - size + rounds_up) // 2 + width, size)
        for (m, n, size), width in zip(sizes, widths, strict=True)
    ]
    return convolved(extended(x, widths, boundary, fillvalue), y, window=window, value=value)

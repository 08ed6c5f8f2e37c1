"""`scipy.fftpack`: the transforms of `scipy.fft`, under older conventions."""

import numpy as np
from scipy import fftpack

from gradbridge.adapters._contract.types import Axes
from gradbridge.autodiff._ops import fourier
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._ops.shapes import along
from gradbridge.autodiff._scipy.fft import (
    INVERSE_TYPE,
    listed,
    one_axis,
    real_transform,
    transformed_axes,
)
from gradbridge.autodiff._scipy.mechanisms import linear, resized
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._types import Operand

rule("fftpack", "fft ifft")(one_axis)


@rule("fftpack", "fft2 ifft2 fftn ifftn")
def _many_axes(call: SciPyCall, x: Operand, /, shape: Axes, axes: Axes) -> Dense:
    return getattr(fourier, call.function.__name__)(x, listed(shape), listed(axes))


@rule("fftpack", "rfft irfft")
def _packed_real_fft(call: SciPyCall, x: Operand, /, n: int | None, axis: int) -> Dense:
    """fftpack packs the spectrum of n real numbers into n real numbers.

    The rows of that linear map are orthogonal, so its adjoint is its inverse with each row scaled.
    """
    value = call()
    size = value.shape[axis]
    lengths = np.full(size, size / 2, value.dtype)  # of the rows, squared
    lengths[[0, size % 2 - 1]] = size
    lengths = np.asarray(along(lengths, axis, value.ndim))

    def adjoint(grad: np.ndarray) -> np.ndarray:
        if call.function is fftpack.rfft:
            return fftpack.irfft(grad * lengths, axis=axis)
        return fftpack.rfft(grad, axis=axis) / lengths

    x, function = resized(floating(x), [0] * value.ndim, value.shape), call.function
    return linear(x, forward=lambda x: function(x, axis=axis), adjoint=adjoint, value=value)


@rule("fftpack", "dct idct dst idst dctn idctn dstn idstn")
def _cosine_or_sine(
    call: SciPyCall,
    x: Operand,
    /,
    type: int,
    n: int | None,
    axis: int | None,
    shape: Axes,
    axes: Axes,
    norm: str | None,
) -> Dense:
    value, name = call(), call.function.__name__
    type = INVERSE_TYPE[type] if name.startswith("i") else type  # fftpack does not rescale it
    chosen = transformed_axes(value.ndim, axis, shape, axes)
    return real_transform(value, x, name.lstrip("i")[:3], type, chosen, norm)

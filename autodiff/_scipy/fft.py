"""`scipy.fft`. Fourier transforms use the tape's ops, and cosine and sine transforms `linear`."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import fft

from gradbridge.adapters._contract.types import Axes, Shape
from gradbridge.autodiff import xp
from gradbridge.autodiff._ops import fourier
from gradbridge.autodiff._ops.arrays import axes_of, floating
from gradbridge.autodiff._ops.shapes import along
from gradbridge.autodiff._scipy.mechanisms import linear, resized
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._types import Operand

# The ends that orthogonalize=True scales by a square root of 2: of the input, and of the output.
_ENDS = {
    ("dct", 1): ([0, -1], [0, -1]),
    ("dct", 2): ([], [0]),
    ("dct", 3): ([0], []),
    ("dst", 2): ([], [-1]),
    ("dst", 3): ([-1], []),
}
INVERSE_TYPE = {1: 1, 2: 3, 3: 2, 4: 4}  # the type of cosine or sine transform that undoes each


def listed(value: Axes) -> list[int] | None:
    """A size or an axis as a list of one, since SciPy takes either in place of a sequence."""
    return None if value is None else np.atleast_1d(value).tolist()


@rule("fft", "fft ifft rfft irfft hfft ihfft")
def one_axis(call: SciPyCall, x: Operand, /, n: int | None, axis: int, norm: str | None) -> Dense:
    return getattr(fourier, call.function.__name__)(x, n, axis, norm)


@rule("fft", "fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn")
def _many_axes(call: SciPyCall, x: Operand, /, s: Axes, axes: Axes, norm: str | None) -> Dense:
    return getattr(fourier, call.function.__name__)(x, listed(s), listed(axes), norm)


@rule("fft", "hfft2 hfftn ihfft2 ihfftn")
def _hermitian(call: SciPyCall, x: Operand, /, s: Axes, axes: Axes, norm: str | None) -> Dense:
    options = listed(s), listed(axes), fourier.ADJOINT_NORM.get(norm, norm)
    if call.function.__name__.startswith("i"):
        return xp.conj(fourier.rfftn(x, *options))
    return fourier.irfftn(xp.conj(x), *options)


@rule("fft", "fftshift ifftshift")
def _shift(call: SciPyCall, x: Operand, /, axes: Axes) -> Dense:
    return getattr(fourier, call.function.__name__)(x, axes)


def _scaled_ends(x: np.ndarray, ends: list[int], axes: Sequence[int], factor: float) -> np.ndarray:
    for axis in axes if ends else ():
        weights = np.ones(x.shape[axis], x.real.dtype)
        weights[ends] = factor
        x = x * along(weights, axis, x.ndim)
    return x


def real_transform(
    value: np.ndarray,
    x: Operand,
    family: str,
    type: int,
    axes: Sequence[int],
    norm: str | None,
    orthogonalize: bool | None = None,
) -> Dense:
    """Give SciPy's `value` the derivative of `dctn(x)` or `dstn(x)`, as `family` says.

    The adjoint of an orthogonal transform is its inverse. Any other differs from an orthogonal one
    only in the scale of its ends.
    """
    orthogonal = norm == "ortho" if orthogonalize is None else orthogonalize
    first, last = ([], []) if orthogonal else _ENDS.get((family, type), ([], []))
    there, back = (getattr(fft, f"{prefix}{family}n") for prefix in ("", "i"))

    def adjoint(grad: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(grad):  # for which SciPy ignores orthogonalize=
            return adjoint(grad.real) + 1j * adjoint(grad.imag)
        grad = _scaled_ends(grad, last, axes, math.sqrt(2))
        grad = back(grad, type, axes=axes, norm=fourier.ADJOINT_NORM[norm], orthogonalize=True)
        return _scaled_ends(grad, first, axes, math.sqrt(0.5))

    forward = functools.partial(there, type=type, axes=axes, norm=norm, orthogonalize=orthogonal)
    x = resized(floating(x), [0] * value.ndim, value.shape)
    return linear(x, forward=forward, adjoint=adjoint, value=value)


def transformed_axes(ndim: int, axis: int | None, sizes: Axes, axes: Axes) -> Shape:
    """The axes that a transform runs over, from whichever of the three arguments it has."""
    if axis is None and axes is None and sizes is not None:
        axes = range(-np.size(sizes), 0)
    return axes_of(listed(axes) if axis is None else axis, ndim)


@rule("fft", "dct idct dst idst dctn idctn dstn idstn")
def _cosine_or_sine(
    call: SciPyCall,
    x: Operand,
    /,
    type: int,
    n: int | None,
    axis: int | None,
    s: Axes,
    axes: Axes,
    norm: str | None,
    orthogonalize: bool | None,
) -> Dense:
    value, name = call(), call.function.__name__
    if orthogonalize is not None and np.iscomplexobj(value):
        raise call.refusal("of complex numbers with orthogonalize=")
    if name.startswith("i"):
        type, norm = INVERSE_TYPE[type], fourier.ADJOINT_NORM[norm]
    chosen = transformed_axes(value.ndim, axis, s, axes)
    return real_transform(value, x, name.lstrip("i")[:3], type, chosen, norm, orthogonalize)

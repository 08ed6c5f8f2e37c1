"""Discrete Fourier transforms. Each is linear, and its adjoint is another of them.

Four ops over any number of axes serve all the public functions.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array, Axes, Function, Namespace, Shape
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arithmetic import conj, real
from gradbridge.autodiff._ops.arrays import axes_of, constant_like, floating, is_complex
from gradbridge.autodiff._ops.indexing import embed, getitem, index_axis
from gradbridge.autodiff._ops.joining import roll
from gradbridge.autodiff._ops.shapes import along
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped

Sizes = Sequence[int] | None

# The adjoint of a transform is the inverse transform, with the other direction's scaling.
ADJOINT_NORM = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _resized(x: Shaped, shape: Sequence[int]) -> Shaped:
    """`x` cut or padded with zeros at the end of each axis, as a transform does to its input."""
    shape = tuple(shape)
    common = tuple(map(min, x.shape, shape))
    key = tuple(slice(0, size) for size in common)
    x = x if common == tuple(x.shape) else getitem(x, key)
    return x if common == shape else embed(x, key, shape)


def _complex(x: Operand) -> Shaped:
    """`x` in the complex dtype of its precision."""
    x = floating(x)
    return (
        x if is_complex(x) else cast(x, "complex64" if dtype_of(x) == "float32" else "complex128")
    )


def _fourier_op(rule: Function) -> Callable[[Function], Function]:
    return op(x=rule, wide=True)


@_fourier_op(
    lambda grad, ghost, s, axes, norm: _resized(
        _ifftn(grad, s, axes, ADJOINT_NORM[norm]), ghost.shape
    )
)
def _fftn(xp: Namespace, x: Array, /, s: Sizes, axes: Sizes, norm: str) -> Result:
    return xp.fft.fftn(_complex(x), s=s, axes=axes, norm=norm)


@_fourier_op(
    lambda grad, ghost, s, axes, norm: _resized(
        _fftn(grad, s, axes, ADJOINT_NORM[norm]), ghost.shape
    )
)
def _ifftn(xp: Namespace, x: Array, /, s: Sizes, axes: Sizes, norm: str) -> Result:
    return xp.fft.ifftn(_complex(x), s=s, axes=axes, norm=norm)


# `_ifftn` pads the gradient with zeros, since the half of the spectrum that was dropped has none.
@_fourier_op(
    lambda grad, ghost, s, axes, norm: _resized(
        real(_ifftn(grad, s, axes, ADJOINT_NORM[norm])), ghost.shape
    )
)
def _rfftn(xp: Namespace, x: Array, /, s: Sizes, axes: Sizes, norm: str) -> Result:
    return xp.fft.rfftn(floating(x), s=s, axes=axes, norm=norm)


def _irfftn_vjp(grad: Shaped, ghost: Ghost, s: Shape, axes: Shape, norm: str) -> Shaped:
    uses = np.ones(s[-1] // 2 + 1)
    uses[1 : (s[-1] + 1) // 2] = 2  # these also stand for their mirror images
    weights = along(constant_like(uses, grad), axes[-1], grad.ndim)
    return _resized(_rfftn(grad, s, axes, ADJOINT_NORM[norm]) * weights, ghost.shape)


@_fourier_op(_irfftn_vjp)
def _irfftn(xp: Namespace, x: Array, /, s: Sizes, axes: Sizes, norm: str) -> Result:
    return xp.fft.irfftn(_complex(x), s=s, axes=axes, norm=norm)


def _checked_norm(norm: str | None) -> str:
    if norm is not None and norm not in ADJOINT_NORM:
        raise BridgeValueError(f'There is no norm {norm!r}. Pass "backward", "ortho" or "forward".')
    return norm or "backward"


def _apply_transform(
    transform: Function, x: Operand, s: Sequence[int | None] | None, axes: Sizes, norm: str | None
) -> Shaped:
    """Call one of the four ops, with NumPy's defaults for the lengths `s` and the axes."""
    x = array_of(x)
    axes = axes_of(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    sizes = [x.shape[axis] for axis in axes]
    if transform is _irfftn and (s is None or s[-1] is None):
        sizes[-1] = 2 * (sizes[-1] - 1)
    if s is not None:
        sizes = [size if n in (None, -1) else int(n) for n, size in zip(s, sizes, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        size = size // 2 + 1 if transform is _irfftn and axis == axes[-1] else size
        if 0 < size < x.shape[axis]:  # cut by indexing, so that backward sees what is unused
            x = index_axis(x, slice(size), axis)
    return transform(x, tuple(sizes), axes, _checked_norm(norm))


def fftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Result:
    """The discrete Fourier transform over `axes`, each cut or padded to its length in `s`."""
    return _apply_transform(_fftn, x, s, axes, norm)


def ifftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Result:
    """The inverse of `fftn`."""
    return _apply_transform(_ifftn, x, s, axes, norm)


def rfftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Result:
    """`fftn` of a real array, without the negative frequencies of the last of `axes`."""
    return _apply_transform(_rfftn, x, s, axes, norm)


def irfftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Result:
    """The inverse of `rfftn`. `s` has the lengths of the result."""
    return _apply_transform(_irfftn, x, s, axes, norm)


def fft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The discrete Fourier transform along `axis`, which is cut or padded to length `n`."""
    return _apply_transform(_fftn, x, (n,), (axis,), norm)


def ifft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The inverse of `fft`."""
    return _apply_transform(_ifftn, x, (n,), (axis,), norm)


def rfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """`fft` of a real array, without the negative frequencies."""
    return _apply_transform(_rfftn, x, (n,), (axis,), norm)


def irfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The inverse of `rfft`. `n` is the length of the result, and by default is even."""
    return _apply_transform(_irfftn, x, (n,), (axis,), norm)


def hfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The real spectrum, of length `n`, of a Hermitian signal whose first half is `x`."""
    return irfft(conj(x), n, axis, ADJOINT_NORM[_checked_norm(norm)])


def ihfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The inverse of `hfft`."""
    return conj(rfft(x, n, axis, ADJOINT_NORM[_checked_norm(norm)]))


def fft2(x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: str | None = None) -> Result:
    return fftn(x, s, axes, norm)


def ifft2(
    x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: str | None = None
) -> Result:
    return ifftn(x, s, axes, norm)


def rfft2(
    x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: str | None = None
) -> Result:
    return rfftn(x, s, axes, norm)


def irfft2(
    x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: str | None = None
) -> Result:
    return irfftn(x, s, axes, norm)


def _shift(x: Operand, axes: Axes, direction: int) -> Shaped:
    x = array_of(x)
    axes = axes_of(axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)


def fftshift(x: Operand, /, axes: Axes = None) -> Result:
    """The spectrum, rolled so that frequency 0 is in the middle of each of `axes`."""
    return _shift(x, axes, 1)


def ifftshift(x: Operand, /, axes: Axes = None) -> Result:
    """The inverse of `fftshift`."""
    return _shift(x, axes, -1)

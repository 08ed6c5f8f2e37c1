"""Discrete Fourier transforms. Each is linear, and its adjoint is another of them."""

from collections.abc import Callable, Sequence

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array, Axes, Function, Namespace, Shape
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arithmetic import conj, real
from gradbridge.autodiff._ops.arrays import axes_of, constant, floating, is_complex
from gradbridge.autodiff._ops.indexing import embed, getitem, index_axis
from gradbridge.autodiff._ops.joining import roll
from gradbridge.autodiff._ops.shapes import along
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped

Sizes = Sequence[int] | None

_ADJOINT = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


def _resized(x: Shaped, shape: Sequence[int]) -> Shaped:
    """`x` cut or padded with zeros at the end of each axis, as a transform does to its input."""
    shape = tuple(shape)
    common = tuple(map(min, x.shape, shape))
    key = tuple(slice(0, size) for size in common)
    x = x if common == tuple(x.shape) else getitem(x, key)
    return x if common == shape else embed(x, key, shape)


def _complex(x: Operand) -> Shaped:
    x = floating(x)
    return (
        x if is_complex(x) else cast(x, "complex64" if dtype_of(x) == "float32" else "complex128")
    )


def _transform(rule: Function) -> Callable[[Function], Function]:
    return op(x=rule, wide=True)


@_transform(
    lambda grad, ghost, s, axes, norm: _resized(_ifftn(grad, s, axes, _ADJOINT[norm]), ghost.shape)
)
def _fftn(xp: Namespace, x: Array, /, s: Sizes, axes: Sizes, norm: str) -> Result:
    return xp.fft.fftn(_complex(x), s=s, axes=axes, norm=norm)


@_transform(
    lambda grad, ghost, s, axes, norm: _resized(_fftn(grad, s, axes, _ADJOINT[norm]), ghost.shape)
)
def _ifftn(xp: Namespace, x: Array, /, s: Sizes, axes: Sizes, norm: str) -> Result:
    return xp.fft.ifftn(_complex(x), s=s, axes=axes, norm=norm)


# The half spectrum is padded with zeros: the other half was never seen, so it has no gradient.
@_transform(
    lambda grad, ghost, s, axes, norm: _resized(
        real(_ifftn(grad, s, axes, _ADJOINT[norm])), ghost.shape
    )
)
def _rfftn(xp: Namespace, x: Array, /, s: Sizes, axes: Sizes, norm: str) -> Result:
    return xp.fft.rfftn(floating(x), s=s, axes=axes, norm=norm)


def _to_half_spectrum(grad: Shaped, ghost: Ghost, s: Shape, axes: Shape, norm: str) -> Shaped:
    uses = np.ones(s[-1] // 2 + 1)
    uses[1 : (s[-1] + 1) // 2] = 2  # these also stand for their mirror images
    weights = along(constant(uses, grad, dtype_of(grad)), axes[-1], grad.ndim)
    return _resized(_rfftn(grad, s, axes, _ADJOINT[norm]) * weights, ghost.shape)


@_transform(_to_half_spectrum)
def _irfftn(xp: Namespace, x: Array, /, s: Sizes, axes: Sizes, norm: str) -> Result:
    return xp.fft.irfftn(_complex(x), s=s, axes=axes, norm=norm)


def _norm(norm: str | None) -> str:
    if norm is not None and norm not in _ADJOINT:
        raise BridgeValueError(f'There is no norm {norm!r}. Pass "backward", "ortho" or "forward".')
    return norm or "backward"


def _run(
    transform: Function, x: Operand, s: Sequence[int | None] | None, axes: Sizes, norm: str | None
) -> Shaped:
    x = array_of(x)
    axes = axes_of(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    sizes = [x.shape[axis] for axis in axes]
    if transform is _irfftn and (s is None or s[-1] is None):
        sizes[-1] = 2 * (sizes[-1] - 1)
    if s is not None:
        sizes = [size if n in (None, -1) else int(n) for n, size in zip(s, sizes, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        size = size // 2 + 1 if transform is _irfftn and axis == axes[-1] else size
        if 0 < size < x.shape[axis]:  # as an index, so that the pass knows what is left out
            x = index_axis(x, slice(size), axis)
    return transform(x, tuple(sizes), axes, _norm(norm))


def fftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Result:
    """The discrete Fourier transform over `axes`, each cut or padded to its length in `s`."""
    return _run(_fftn, x, s, axes, norm)


def ifftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Result:
    """The inverse of `fftn`."""
    return _run(_ifftn, x, s, axes, norm)


def rfftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Result:
    """`fftn` of a real array, without the negative frequencies of the last of `axes`."""
    return _run(_rfftn, x, s, axes, norm)


def irfftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Result:
    """The inverse of `rfftn`. `s` has the lengths of the result."""
    return _run(_irfftn, x, s, axes, norm)


def fft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The discrete Fourier transform along `axis`, which is cut or padded to length `n`."""
    return _run(_fftn, x, (n,), (axis,), norm)


def ifft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The inverse of `fft`."""
    return _run(_ifftn, x, (n,), (axis,), norm)


def rfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """`fft` of a real array, without the negative frequencies."""
    return _run(_rfftn, x, (n,), (axis,), norm)


def irfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The inverse of `rfft`. `n` is the length of the result, and by default is even."""
    return _run(_irfftn, x, (n,), (axis,), norm)


def hfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The real spectrum, of length `n`, of a Hermitian signal whose first half is `x`."""
    return irfft(conj(x), n, axis, _ADJOINT[_norm(norm)])


def ihfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Result:
    """The inverse of `hfft`."""
    return conj(rfft(x, n, axis, _ADJOINT[_norm(norm)]))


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

"""One op for every convolution, and SciPy's ways to extend an array past its edges."""

from collections.abc import Sequence

import numpy as np

from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._scipy.mechanisms import host_op, resized
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._types import Operand

# The part of a full convolution that is wanted: for each axis, its start and its length. None is
# for an axis that is only broadcast.
OutputWindow = Sequence[tuple[int, int] | None]

# The mode of `np.pad` for each of SciPy's boundary modes that repeats elements.
_PAD_MODES = {
    **dict.fromkeys(("reflect", "grid-mirror", "symm", "symmetric"), "symmetric"),
    **dict.fromkeys(("wrap", "grid-wrap", "circular"), "wrap"),
    "mirror": "reflect",
    "nearest": "edge",
}


def sources(size: int, width: int, mode: str) -> np.ndarray | None:
    """Which element each place of an extended axis repeats. None if the extension is a constant."""
    if mode not in _PAD_MODES:
        return None
    return np.pad(np.arange(size), width, _PAD_MODES[mode])  # type: ignore[call-overload]


def extended(x: Dense, widths: Sequence[int], mode: str, fill: Operand) -> Dense:
    """`x` with a margin at both ends of each axis, in one of SciPy's boundary modes."""
    if mode not in _PAD_MODES:
        both = [(width, width) for width in widths]
        return xp.where(np.pad(np.ones(x.shape, bool), both), xp.pad(x, both), fill)
    for axis, width in enumerate(widths):
        if width and (repeated := sources(x.shape[axis], width, mode)) is not None:
            x = xp.take(x, repeated, axis)
    return x


def _convolution_grad(grad: Dense, ghost: Ghost, other: Dense, window: OutputWindow) -> Dense:
    """The gradient of one factor, which is a window of `grad` correlated with the `other`."""
    axes = tuple(axis for axis, each in enumerate(window) if each)
    edges = zip(window, other.shape, ghost.shape, strict=True)
    back = [each and (length - 1 - each[0], size) for each, length, size in edges]
    return convolved(grad, xp.flip(xp.conj(other), axes), window=back)


@host_op(
    x=lambda grad, ghost, y, window: _convolution_grad(grad, ghost, y, window),
    y=lambda grad, ghost, x, window: _convolution_grad(grad, ghost, x, window),
    sparsity="bilinear",
)
def convolved(x: Dense, y: Dense, /, window: OutputWindow) -> np.ndarray:
    """A window of the full convolution. The gradient of each factor is another such window."""
    from scipy import signal  # slow to import, and a plain filter of ndimage does not need it

    edges = [
        (each[0] - length + 1, each[1] + length - 1) if each else (0, size)
        for each, length, size in zip(window, y.shape, x.shape, strict=True)
    ]
    x = resized(x, *zip(*edges, strict=True))  # of which the window is the "valid" part
    if all(window):
        return signal.convolve(x, y, "valid")
    return signal.fftconvolve(x, y, "valid", [axis for axis, each in enumerate(window) if each])

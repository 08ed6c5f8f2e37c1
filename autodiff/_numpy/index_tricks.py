"""`np.r_` and `np.c_`. NumPy does not hand these to a Tensor, so `gb.differentiable` calls them."""

import numpy as np

from gradbridge.adapters._contract.types import Index
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import holds_tensor, unwrap
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._ops.joining import arrays_of
from gradbridge.autodiff._types import Shaped


def r_(key: Index) -> Shaped:
    """`np.r_[key]`"""
    return _concatenated(key, 0, 1, -1)


def c_(key: Index) -> Shaped:
    """`np.c_[key]`"""
    return _concatenated(key, -1, 2, 0)


def _concatenated(key: Index, *defaults: int) -> Shaped:
    """Concatenate a key's items. A leading string such as "0,2,-1" overrides the `defaults`.

    The three numbers are the axis, the least number of axes, and where an item's own axes go among
    those.
    """
    items, settings = list(key) if isinstance(key, tuple) else [key], []
    if items and isinstance(items[0], str):
        if (directive := items.pop(0)) in ("r", "c"):
            raise unsupported(f"np.r_[{directive!r}, ...], which makes an np.matrix,", "Reshape")
        settings = [int(each) for each in directive.split(",")]
    axis, ndim, place = *settings, *defaults[len(settings) :]
    arrays = arrays_of(_range_of(each) if isinstance(each, slice) else each for each in items)
    return xp.concat([_with_axes(each, ndim, place) for each in arrays], axis)


def _range_of(steps: slice) -> Shaped:
    """The points that a slice stands for. A step such as `5j` asks for five, with both ends."""
    if isinstance(steps.step, complex) and holds_tensor([steps.start, steps.stop]):
        return xp.linspace(
            0 if steps.start is None else steps.start, steps.stop, int(abs(steps.step))
        )
    return np.r_[slice(*unwrap((steps.start, steps.stop, steps.step), "np.r_"))]


def _with_axes(x: Shaped, ndim: int, place: int) -> Shaped:
    """`x` with at least `ndim` axes, among which its own start at `place`."""
    extra = max(ndim - x.ndim, 0)
    before = min(place if place >= 0 else place + extra + 1, extra) if extra else 0
    return xp.reshape(x, (1,) * before + tuple(x.shape) + (1,) * (extra - before))

"""`np.lib.stride_tricks.as_strided`, which NumPy does not hand to a Tensor by itself."""

from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.places import Window
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.memory import overlaps_itself
from gradbridge.autodiff._writes.results import as_view


def as_strided(
    x: Tensor,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    subok: bool = False,
    writeable: bool = True,
) -> Tensor:
    """A strided view of a Tensor over NumPy.

    Overlapping windows cost time only when they are read.
    """
    if x._adapter is not NUMPY:
        raise unsupported(f"as_strided on {x._adapter.name}", "Use sliding_window_view")

    def view_of(data: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.as_strided(data, shape, strides)

    view = view_of(x._data)
    if not _steps_along_axes(view, x._data):
        _positions(view, x._data)  # raises if the view reaches outside the array
    read_only = not writeable or overlaps_itself(view, x._adapter)
    return as_view(x, view_of, lambda: xp.reshape(x, -1)[_positions(view, x._data)], read_only)


def _steps_along_axes(view: np.ndarray, data: np.ndarray) -> bool:
    """Whether each axis of the view walks along one of the data's, and stays within it."""
    axes = (
        [(data.itemsize, data.size)]
        if data.flags.forc
        else zip(data.strides, data.shape, strict=True)
    )
    steps_left = {stride: length - 1 for stride, length in axes if stride}
    for stride, length in zip(view.strides, view.shape, strict=True):
        if stride and length > 1:
            fitting = [each for each in steps_left if stride % each == 0 and stride // each > 0]
            if not fitting:
                return False
            along = max(fitting, key=abs)
            steps_left[along] -= stride // along * (length - 1)
    return min(steps_left.values(), default=0) >= 0


def _positions(view: np.ndarray, data: np.ndarray) -> np.ndarray:
    """For each element of the view, its index in the flattened `data`."""
    own, wanted = (Window(0, x.shape, x.strides, None).positions(...) for x in (data, view))
    own = own.ravel()
    order = np.argsort(own)
    places = order[np.searchsorted(own, wanted, sorter=order).clip(max=len(own) - 1)]
    if not np.array_equal(own[places], wanted):
        raise unsupported("as_strided outside its array's elements", "Pass the whole array")
    return places

"""Naming some elements of an array, in a way that also applies to the array's gradient."""

from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.types import Array, Index, Shape


class Window(NamedTuple):
    """Where a view lies in a row-major array, counted in that array's elements."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]
    part: str | None  # "real" or "imag", for a real view of complex elements
    repeats: bool = False  # it may show an element several times, as a broadcast does

    def of(self, whole: Array, adapter: Adapter) -> Array:
        """The same view of any row-major array of that size."""
        view = adapter.strided(whole, self.offset, self.shape, self.strides)
        return view if self.part is None else getattr(view, self.part)

    def positions(self, key: Index) -> np.ndarray:
        """Where the elements at one of NumPy's keys lie in the flattened array."""
        axes = zip(self.shape, self.strides, strict=True)
        steps = [np.array(self.offset), *np.ix_(*(np.arange(n) * stride for n, stride in axes))]
        return np.asarray(sum(np.broadcast_to(each, self.shape)[key] for each in steps))


class Place(NamedTuple):
    """The elements `array[key]` or, with a window, `window.of(array)[key]`."""

    window: Window | None
    key: Index  # basic, unless it gathers
    gathers: bool = False  # the key is integer arrays for the leading axes, which may repeat


WHOLE = Place(None, ...)


class RecentPlaces(list[Place]):
    """The last few places. A loop reuses them, and fewer objects spare the garbage collector."""

    def of(self, window: Window | None, key: Index) -> Place:
        """The Place for a basic key: one without index arrays or masks."""
        place = Place(window, key)
        if place in self:
            return self[self.index(place)]
        self[:] = *self[-15:], place
        return place


def row_major(shape: Shape) -> tuple[int, ...]:
    """The strides, in elements, of a compact array whose last axis runs fastest."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def is_row_major(array: Array, adapter: Adapter) -> bool:
    shape, size = tuple(array.shape), array.itemsize
    pairs = zip(shape, adapter.strides(array), row_major(shape), strict=True)
    return 0 in shape or all(length == 1 or found == step * size for length, found, step in pairs)

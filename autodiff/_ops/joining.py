"""Joining, splitting, repeating and padding."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Array, Axes, Namespace, ShapeLike
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arrays import (
    axes_of,
    constant_like,
    is_complex,
    on_host,
    unsupported,
)
from gradbridge.autodiff._ops.indexing import index_axis, take
from gradbridge.autodiff._ops.shapes import as_shape, broadcast_to, clone, ravel, reshape
from gradbridge.autodiff._tensor import SCALARS, Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped


def arrays_of(items: Iterable[Operand]) -> list[Result]:
    """Each item as an array. A bare number takes the dtype of the floating arrays beside it."""
    items = [each if type(each) in SCALARS else array_of(each) for each in items]
    lead = next((each for each in items if type(each) is Tensor), None)

    def as_array(item: Operand) -> Result:
        if type(item) not in SCALARS:
            return np.asarray(item) if isinstance(item, np.generic) else item
        if lead is None or dtype_of(lead) not in INEXACT or is_complex(item) > is_complex(lead):
            return np.asarray(item)
        return constant_like(item, lead)

    return [as_array(each) for each in items]


def _split_grad(
    grad: Shaped, ghosts: Sequence[Ghost | None], items: Iterable[int | slice], axis: int
) -> list[Shaped | None]:
    """The part of the gradient at each index along `axis`; None where none is needed."""
    pairs = zip(ghosts, items, strict=True)
    return [None if ghost is None else index_axis(grad, item, axis) for ghost, item in pairs]


def _slices(sizes: Iterable[int]) -> Iterable[slice]:
    """Consecutive slices of these lengths."""
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))


@op(
    joint=lambda grad, ghosts, axis, sizes: _split_grad(grad, ghosts, _slices(sizes), axis),
    memory_bound=True,
)
def _concat(xp: Namespace, *arrays: Array, axis: int, sizes: tuple[int, ...]) -> Result:
    return xp.concat(arrays, axis=axis)


def concat(arrays: Iterable[Operand], /, axis: int | None = 0) -> Result:
    """The arrays, joined along an axis that they have, or flattened if that is None."""
    arrays = _arrays_to_join(arrays)
    if axis is None:
        arrays, axis = [ravel(each) for each in arrays], 0
    sizes = tuple(each.shape[axes_of(axis, each.ndim)[0]] for each in arrays)
    return _concat(*arrays, axis=axis, sizes=sizes)


@op(
    joint=lambda grad, ghosts, axis: _split_grad(grad, ghosts, range(len(ghosts)), axis),
    memory_bound=True,
)
def _stack(xp: Namespace, *arrays: Array, axis: int) -> Result:
    return xp.stack(arrays, axis=axis)


def stack(arrays: Iterable[Operand], /, axis: int = 0) -> Result:
    """Arrays of one shape, joined along a new axis."""
    return _stack(*_arrays_to_join(arrays), axis=axis)


def _arrays_to_join(arrays: Iterable[Operand]) -> list[Shaped]:
    if not (found := arrays_of(arrays)):
        raise BridgeValueError("There is nothing to join. Pass at least one array.")
    return found


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Result, ...]:
    """The slices of `x` along `axis`: the inverse of `stack`."""
    x = array_of(x)
    return tuple(index_axis(x, index, axis) for index in range(x.shape[axis]))


@op(x=lambda grad, shift, axis: _roll(grad, -shift, axis), memory_bound=True)
def _roll(xp: Namespace, x: Array, /, shift: int, axis: int) -> Result:
    return xp.roll(x, shift, axis=axis)


def roll(x: Operand, /, shift: int | Sequence[int], axis: Axes = None) -> Result:
    """The elements moved `shift` places along `axis`. What leaves one end enters at the other."""
    x = array_of(x)
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), x.shape)
    for steps, each in np.broadcast(shift, axis):
        x = _roll(x, int(steps), int(each))
    return x


def _repeat_by_broadcast(
    x: Operand, pairs: list[tuple[int, int]], repeats: list[tuple[int, int]]
) -> Shaped:
    """Repeat `x` by a broadcast, whose gradient is a plain sum.

    Each axis is split into two with the lengths in `pairs`, of which one is 1. Those are broadcast
    to the lengths in `repeats`, and merged again.
    """
    spread = broadcast_to(reshape(x, sum(pairs, ())), sum(repeats, ()))
    return reshape(clone(spread), [outer * inner for outer, inner in repeats])


def tile(x: Operand, repetitions: ShapeLike, /) -> Result:
    """The whole of `x`, repeated along each axis as often as `repetitions` says."""
    x, counts = array_of(x), as_shape(repetitions)
    shape = (1,) * (len(counts) - x.ndim) + tuple(x.shape)
    counts = (1,) * (x.ndim - len(counts)) + counts
    return _repeat_by_broadcast(
        x, [(1, size) for size in shape], list(zip(counts, shape, strict=True))
    )


def repeat(x: Operand, repeats: Operand, /, axis: int | None = None) -> Result:
    """Each element along `axis`, repeated by one count or by a count of its own."""
    x, counts = array_of(x), on_host(repeats)
    if axis is None:
        x, axis = ravel(x), 0
    if counts.ndim:
        return take(x, np.repeat(np.arange(x.shape[axis]), counts), axis)
    pairs = [(size, 1) for size in x.shape]
    stretched = pairs.copy()
    stretched[axis] = x.shape[axis], int(counts)
    return _repeat_by_broadcast(x, pairs, stretched)


def pad(
    x: Operand, /, pad_width: Operand, mode: str = "constant", *, constant_values: Operand = 0
) -> Result:
    """As `np.pad`, in the modes "constant", "edge", "reflect", "symmetric" and "wrap"."""
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise unsupported(f"pad with mode={mode!r}", "Use a mode that repeats elements")
    given = x = array_of(x)
    widths = np.broadcast_to(on_host(pad_width), (x.ndim, 2)).tolist()
    if any(type(width) is not int or width < 0 for pair in widths for width in pair):
        raise BridgeValueError(f"Cannot pad by {pad_width}. Pass whole numbers, from 0 up.")
    fills = broadcast_to(constant_values, (x.ndim, 2))
    for axis, pair in enumerate(widths):
        if mode == "constant" and any(pair):
            before, after = (_border(x, fills[axis, side], axis, pair[side]) for side in (0, 1))
            x = concat([before, x, after], axis)
        elif any(pair):
            x = take(x, np.pad(np.arange(x.shape[axis]), pair, mode), axis)  # type: ignore[call-overload]
    return clone(x) if x is given else x


def _border(x: Shaped, fill: Operand, axis: int, width: int) -> Shaped:
    """A block of `fill` that is `width` long on `axis`, and like `x` on the other axes."""
    fill = cast(fill, dtype_of(x)) if type(fill) is Tensor else constant_like(on_host(fill), x)
    return broadcast_to(fill, (*x.shape[:axis], width, *x.shape[axis + 1 :]))

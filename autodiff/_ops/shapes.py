"""The same elements in another shape or order."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array, Axes, Function, Namespace, ShapeLike
from gradbridge.autodiff._engine.declare import op
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops.arithmetic import add
from gradbridge.autodiff._ops.arrays import axes_of, positions, zero_of
from gradbridge.autodiff._ops.logic import greater_equal, less_equal, where
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand, Shaped


def as_shape(shape: ShapeLike) -> tuple[int, ...]:
    """A shape in any spelling that NumPy takes, as a tuple of Python's integers."""
    single = not getattr(shape, "ndim", hasattr(shape, "__len__"))
    sizes: Any = (shape,) if single else shape
    return tuple(map(operator.index, sizes))


@op(x=1, memory_bound=True)
def clone(xp: Namespace, x: Array, /) -> Result:
    """A copy in new memory, so that no later change to the original reaches it."""
    adapter = owner_of(x)
    return adapter.clone(adapter.values(x))


@op(x=lambda grad, ghost: _reshape(grad, tuple(ghost.shape)), memory_bound=True, view=True)
def _reshape(xp: Namespace, x: Array, /, shape: tuple[int, ...]) -> Result:
    return xp.reshape(x, shape)


def reshape(x: Operand, /, shape: ShapeLike, *, copy: bool | None = None) -> Result:
    """The same elements in row-major order, in a shape of which one length may be -1."""
    x, shape = clone(x) if copy else array_of(x), as_shape(shape)
    return x if shape == x.shape else _reshape(x, shape)


def _inverse_permutation(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


@op(
    x=lambda grad, axes: _permute_dims(grad, _inverse_permutation(axes)),
    memory_bound=True,
    view=True,
)
def _permute_dims(xp: Namespace, x: Array, /, axes: tuple[int, ...]) -> Result:
    return xp.permute_dims(x, axes)


def permute_dims(x: Operand, /, axes: Sequence[int] | None = None) -> Result:
    """`x` with its axes in the order of `axes`, or else reversed."""
    x = array_of(x)
    if axes is None and x.ndim == 2:
        return matrix_transpose(x)
    unchanged = tuple(range(x.ndim))
    axes = unchanged[::-1] if axes is None else axes_of(axes, x.ndim)
    return x if axes == unchanged else _permute_dims(x, axes)


@op(x=lambda grad: matrix_transpose(grad), memory_bound=True, view=True)
def matrix_transpose(xp: Namespace, x: Array, /) -> Result:
    """`x` with its last two axes swapped."""
    return x.mT


@op(x=lambda grad: grad, memory_bound=True, view=True)
def _broadcast_to(xp: Namespace, x: Array, /, shape: tuple[int, ...]) -> Result:
    return xp.broadcast_to(x, shape)


def broadcast_to(x: Operand, /, shape: ShapeLike) -> Result:
    """`x`, repeated along new leading axes and axes of length 1 to fill `shape`."""
    x, shape = array_of(x), as_shape(shape)
    if shape == x.shape:
        return x
    result = _broadcast_to(x, shape)
    if type(result) is Tensor and result._alias is not None:
        result._alias.read_only = True
    return result


def broadcast_arrays(*arrays: Operand) -> tuple[Result, ...]:
    """The arrays, each broadcast to the shape that they have in common."""
    shaped = list(map(array_of, arrays))
    shape = np.broadcast_shapes(*(each.shape for each in shaped))
    return tuple(broadcast_to(each, shape) for each in shaped)


@op(x=lambda grad, axis: flip(grad, axis), memory_bound=True, view=True)
def flip(xp: Namespace, x: Array, /, axis: Axes = None) -> Result:
    """The elements in reverse order along `axis`, or along every axis."""
    return xp.flip(x, axis=axes_of(axis, x.ndim))


def ravel(x: Operand) -> Result:
    x = array_of(x)
    return reshape(x, (math.prod(x.shape),))


def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Result:
    """`x` with a new axis of length 1 at each position in `axis`."""
    x, axis = array_of(x), as_shape(axis)
    ndim, sizes = x.ndim + len(axis), iter(x.shape)
    new = axes_of(axis, ndim)
    return reshape(x, [1 if index in new else next(sizes) for index in range(ndim)])


def squeeze(x: Operand, /, axis: Axes = None) -> Result:
    """`x` without these axes of length 1, or without all such axes."""
    x = array_of(x)
    ones = {index for index, size in enumerate(x.shape) if size == 1}
    gone = ones if axis is None else set(axes_of(axis, x.ndim))
    if not gone <= ones:
        raise BridgeValueError(
            f"Cannot squeeze axis {axis} of shape {tuple(x.shape)}. Name only axes of length 1."
        )
    return reshape(x, [size for index, size in enumerate(x.shape) if index not in gone])


def moveaxis(x: Operand, source: ShapeLike, destination: ShapeLike) -> Result:
    """`x` with the `source` axes at the `destination` positions, and the others in order."""
    x = array_of(x)
    moved = dict(zip(axes_of(destination, x.ndim), axes_of(source, x.ndim), strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in moved.values())
    return permute_dims(x, [moved[at] if at in moved else next(rest) for at in range(x.ndim)])


def swapaxes(a: Operand, axis1: int, axis2: int) -> Result:
    order = list(range(array_of(a).ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return permute_dims(a, order)


def merge_last(x: Shaped, axes: Sequence[int]) -> Result:
    """`x` with these axes moved to the end, and merged into one."""
    rest = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in rest), math.prod(x.shape[axis] for axis in axes)]
    return reshape(permute_dims(x, [*rest, *axes]), shape)


def along(values: Shaped, axis: int, ndim: int) -> Result:
    """A vector, shaped to broadcast along one of `ndim` axes."""
    return reshape(values, (*values.shape, *[1] * (ndim - 1 - axis % ndim)))


def meshgrid(*arrays: Operand, indexing: str = "xy", sparse: bool = False) -> tuple[Result, ...]:
    """A grid of coordinates for each vector. With "xy", the first two axes are swapped."""
    if indexing not in ("xy", "ij"):
        raise BridgeValueError(f'There is no indexing {indexing!r}. Pass "xy" or "ij".')
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = tuple(
        reshape(ravel(each), [-1 if index == axis else 1 for index in range(len(axes))])
        for each, axis in zip(arrays, axes, strict=True)
    )
    return tuple(map(clone, grids if sparse else broadcast_arrays(*grids)))


def _triangle(x: Operand, k: int, compare: Function) -> Shaped:
    """`x`, with zeros wherever `compare(column, row + k)` is false."""
    x = array_of(x)
    x = x if x.ndim > 1 else broadcast_to(x, (*x.shape, *x.shape))
    rows, columns = (positions(size, x) for size in x.shape[-2:])
    return where(compare(columns, add(rows, k)[:, None]), x, zero_of(x))


def tril(x: Operand, /, k: int = 0) -> Result:
    """The last two axes, with zeros above diagonal `k`."""
    return _triangle(x, k, less_equal)


def triu(x: Operand, /, k: int = 0) -> Result:
    """The last two axes, with zeros below diagonal `k`."""
    return _triangle(x, k, greater_equal)

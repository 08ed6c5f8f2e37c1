"""Any sparse format as plain coordinates, which every sparse library can build from."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.sparse import SparseLayout, SparseParts
from gradbridge.adapters._contract.types import Array, Namespace, NativeDevice, NativeDType, Shape


def coordinates(
    parts: SparseParts,
    xp: Namespace,
    integer: NativeDType,
    device: NativeDevice = None,
    *,
    keeps_dense_axes: bool = False,
) -> tuple[list[Array], Shape]:
    """A vector of indices for each axis, and the shape that the values must take to match.

    The values keep their order, and padding stays out of bounds. No shape here depends on an
    array's contents, so this can be traced.
    """
    layout, stored = parts.layout, tuple(parts.values.shape)
    batch = layout.batch_axes
    if stored[:batch] != layout.shape[:batch]:
        raise BridgeValueError(
            f"This sparse array of shape {layout.shape} broadcasts its values along a batch axis, "
            "which only its own library can do. Broadcast its data to the whole batch first."
        )
    end = len(stored) - (layout.dense_axes if keeps_dense_axes else 0)
    grid = stored[:end]  # each of its elements becomes one entry
    block_axes = 2 if layout.format == "bsr" else 0

    def counting(axis: int) -> Array:
        """Each element's index along one axis of the grid, ready to be broadcast."""
        steps = xp.arange(grid[axis], dtype=integer, device=device)
        return xp.reshape(steps, (grid[axis], *[1] * (len(grid) - axis - 1)))

    own = [
        xp.reshape(each, (*each.shape, *[1] * (len(grid) - batch - 1)))
        for each in entry_indices(parts, xp, integer, device)
    ]
    if block_axes:
        own = [own[i] * grid[batch + 1 + i] + counting(batch + 1 + i) for i in range(2)]
    dense = map(counting, range(batch + 1 + block_axes, len(grid)))
    every, count = [*map(counting, range(batch)), *own, *dense], math.prod(grid)
    flat = [x if tuple(x.shape) == grid else xp.broadcast_to(x, grid) for x in every]
    return [xp.reshape(each, (count,)) for each in flat], (count, *stored[end:])


def entry_indices(
    parts: SparseParts, xp: Namespace, integer: NativeDType, device: NativeDevice = None
) -> list[Array]:
    """For each sparse axis, the index of each entry. In "bsr" those count blocks."""
    layout, indices = parts.layout, list(parts.indices)
    if layout.format == "coo" and layout.index_axis is not None:
        axes = range(len(layout.sparse_shape))
        indices = [indices[0][i] if layout.index_axis == 0 else indices[0][..., i] for i in axes]
    indices = [each if each.dtype == integer else xp.astype(each, integer) for each in indices]
    if layout.format == "coo":
        return indices
    starts, minor = indices
    # The members of a batch are laid end to end, so that one search serves them all.
    members, count, rows = math.prod(minor.shape[:-1]), minor.shape[-1], starts.shape[-1] - 1
    member = xp.reshape(xp.arange(members, dtype=integer, device=device), (members, 1))
    ends = xp.reshape(starts, (members, rows + 1))[:, 1:] + member * count
    entries = xp.arange(members * count, dtype=integer, device=device)
    found = xp.searchsorted(xp.reshape(ends, (members * rows,)), entries, side="right")
    major = xp.reshape(xp.astype(found, integer), (members, count)) - member * rows
    major = xp.reshape(major, tuple(minor.shape))
    return [minor, major] if layout.format == "csc" else [major, minor]


def without_padding(
    parts: SparseParts, values: Array, indices: Sequence[Array]
) -> tuple[Array, list[Array]]:
    """The values and their `coordinates`, without the entries that lie out of bounds."""
    if not parts.layout.is_padded:
        return values, list(indices)
    sized = list(zip(indices, parts.layout.shape, strict=False))
    kept = functools.reduce(operator.and_, ((x < n) & (x >= -n) for x, n in sized))
    indices = [x % n if n else x for x, n in sized]  # a negative index counts from the end
    if _all(kept):
        return values, indices
    parts.layout.check_may_copy("padding, which has to be dropped")
    return values[kept], [each[kept] for each in indices]


def is_increasing(indices: Sequence[Array]) -> bool:
    """Whether coordinates are in row-major order, with no place twice."""
    *earlier, last = indices
    later = last[1:] > last[:-1]
    for each in reversed(earlier):
        later &= each[1:] == each[:-1]
        later |= each[1:] > each[:-1]
    return _all(later)


def _all(mask: Array) -> bool:
    """`mask.all()`, also for TensorFlow's tensors, which lack that method."""
    return bool(mask.all()) if hasattr(mask, "all") else not mask[~mask].shape[0]


def linear_keys(indices: Sequence[Array], shape: Shape) -> Array:
    """Each entry's position in the flattened array, by which to sort. The indices must be int64."""
    if math.prod(shape[: len(indices)]) >= 2**63:
        raise BridgeValueError(
            f"A sparse array of shape {shape} has too many places to sort its entries by number. "
            "Sort them and sum the duplicates in its own library first."
        )
    keys = indices[0]
    for each, size in zip(indices[1:], shape[1:], strict=False):
        keys = keys * size + each
    return keys


def stand_in_pattern(layout: SparseLayout, shapes: Sequence[Shape]) -> list[np.ndarray]:
    """Valid index arrays of these shapes, for a trial: the entries are sorted and distinct."""
    axes = layout.sparse_shape
    if layout.format == "coo":
        entries = np.arange(shapes[0][-2 if layout.index_axis == -1 else -1])
        found = [entries // max(math.prod(axes[i + 1 :]), 1) % n for i, n in enumerate(axes)]
        found = found if layout.index_axis is None else [np.stack(found, layout.index_axis)]
    else:
        count, rows = shapes[1][-1], shapes[0][-1] - 1
        width = max(-(-count // max(rows, 1)), 1)  # of the fewest columns that hold them all
        found = [np.minimum(np.arange(rows + 1) * width, count), np.arange(count) % width]
    return [np.broadcast_to(each, shape) for each, shape in zip(found, shapes, strict=True)]

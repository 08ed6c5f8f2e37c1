"""A sparse array as a node of a tree, whose children are its values and its index arrays.

Those are dense, so they cross, and get their gradient, as any leaf does. The node is then rebuilt
by whichever library its values have arrived in. So no code knows a pair of sparse libraries.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._arrays.structures import Structure
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.classes import is_lasting
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.models import Attribute, NodeParts
from gradbridge.adapters._contract.sparse import SparseArray, SparseKind, SparseLayout, SparseParts
from gradbridge.adapters._contract.types import Array, Shape, Tree, TreeLeaf

ON_TAPE: list[SparseKind] = []  # the kind whose values are Tensors, which a layer above adds
_NEVER_SPARSE: set[type] = set()
FIRST_INDICES = Attribute("indices[0]")


def kind_of(value: object) -> SparseKind | None:
    """The kind that a sparse array belongs to, or None for any other object."""
    if (cls := type(value)) in _NEVER_SPARSE:
        return None
    kinds = [*ON_TAPE, *(adapter.sparse for adapter in registry.in_use())]
    found = next((kind for kind in kinds if kind is not None and kind.owns(value)), None)
    if found is None and is_lasting(cls) and registry.adapter_of(value) is None:
        _NEVER_SPARSE.add(cls)
    return found


def opened(array: SparseArray, kind: SparseKind) -> NodeParts:
    layout, values, indices = kind.take_apart(array)
    steps = (Attribute("data"), *(Attribute(f"indices[{i}]") for i in range(len(indices))))
    return NodeParts([values, *indices], steps, SparseNode(layout, len(values.shape)))


class SparseShape(NamedTuple):
    """A sparse array as `out_shapes` sees it, or as an error describes it."""

    shape: Shape
    data: object


class SparseNode(NamedTuple):
    """Rebuilds a sparse array in the library of its values."""

    layout: SparseLayout
    value_axes: int

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        values, *indices = children
        if values is None:  # the gradient of integers
            return None
        adapter = registry.adapter_of(values)
        is_array = adapter is not None or hasattr(values, "__dlpack__")
        if not is_array and (isinstance(values, str) or hasattr(values, "shape")):
            return SparseShape(self.layout.shape, values)
        if not is_array or len(values.shape) != self.value_axes:
            raise BridgeValueError(
                "A sparse array has one value for each entry, and cannot hold a Jacobian. Pass or "
                "return its stored values as a dense vector, and build it in the function."
            )
        if adapter is None:
            return ON_TAPE[0].build(SparseParts(self.layout, values, indices))
        if adapter.sparse is None:
            raise BridgeTypeError(
                f"{adapter.name} has no sparse arrays. Pass the stored values and their indices as "
                "dense arrays, or make a small matrix dense in its own library."
            )
        indices = [x if adapter.owns(x) else _beside(x, values) for x in indices]
        return adapter.sparse.build(SparseParts(self.layout, values, indices))


def _beside(indices: Array, values: Array) -> Array:
    """Indices of another library, or in a Tensor, where these values are."""
    owner = registry.owner_of(values)
    device = None if owner.traced(values) else owner.device_of(values)
    return Move(_raw(indices), owner, device, quiet=True).array


def _raw(indices: Array) -> Array:
    return indices.data if registry.adapter_of(indices) is None else indices


def sharing(node: Structure, children: Sequence[Tree]) -> Tree:
    """Builds a tree in which a sparse array raises rather than copy its values."""
    if type(rebuilder := node.rebuilder) is not SparseNode:
        return node.rebuilt(children)
    return rebuilder._replace(layout=rebuilder.layout._replace(must_share=True)).unflatten(children)


def places(structure: Structure, start: int = 0) -> Iterable[tuple[SparseLayout, int, range]]:
    """Of each sparse array in a tree: its layout, and the leaves of its values and its indices."""
    if type(structure.rebuilder) is SparseNode:
        yield structure.rebuilder.layout, start, range(start + 1, start + structure.num_leaves)
        return
    for child in structure.children:
        if child.children:
            yield from places(child, start)
        start += child.num_leaves


def with_own_indices(
    structure: Structure, given: Sequence[TreeLeaf], moved: list[TreeLeaf]
) -> list[TreeLeaf]:
    """The moved leaves, in which a sparse array whose values were copied shares no indices either.

    SciPy's `eliminate_zeros` rewrites both in place, and would scramble an array that shared one.
    """
    for _, values, indices in places(structure):
        for i in indices:
            if _is_shared(given[i], moved[i]) and not _is_shared(given[values], moved[values]):
                moved[i] = registry.owner_of(moved[i]).clone(moved[i])
    return moved


def _is_shared(*arrays: TreeLeaf) -> bool:
    """Whether these are arrays that can be written, over the same memory."""
    addresses = set()
    for array in arrays:
        owner = registry.adapter_of(array)
        if owner is None or not owner.has_views or owner.traced(array):
            return False
        addresses.add(owner.address(array))
    return len(addresses) == 1


def with_patterns(
    structure: Structure, derivatives: Iterable[TreeLeaf], leaves: Sequence[TreeLeaf]
) -> list[TreeLeaf]:
    """A derivative for each of the leaves, but with a copy of each sparse array's own indices."""
    found = list(derivatives)
    for _, _, indices in places(structure):
        for i in indices:
            owner = registry.owner_of(raw := _raw(leaves[i]))
            found[i] = raw if owner.immutable else owner.clone(raw)
    return found


def without_patterns(
    structure: Structure, derivatives: Iterable[TreeLeaf], leaves: Sequence[TreeLeaf]
) -> list[TreeLeaf]:
    """The reverse, for derivatives that a user gave. Another pattern is a ValueError."""
    found = list(derivatives)
    for _, values, indices in places(structure):
        for i in indices:
            if found[values] is not None and not np.array_equal(_read(found[i]), _read(leaves[i])):
                raise ValueError("a sparse array has other indices than the one that it is for")
            found[i] = None
    return found


def _read(indices: Array) -> np.ndarray:
    return Move(_raw(indices), registry.NUMPY, quiet=True).array


def stand_in_pattern(layout: SparseLayout, shapes: Sequence[Shape]) -> list[np.ndarray]:
    """Index arrays of these shapes for a trial, with the entries in order at distinct places."""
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

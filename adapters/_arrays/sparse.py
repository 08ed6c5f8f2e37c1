"""A sparse array as a node of a tree, whose children are its values and its index arrays.

Those are dense, so they cross, and get their gradient, as any leaf does. The node is then rebuilt
by whichever library its values have arrived in. So no code knows a pair of sparse libraries.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradbridge.adapters._arrays.move import Move, on_host
from gradbridge.adapters._arrays.structures import Structure
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.classes import is_lasting
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.models import Attribute, NodeParts
from gradbridge.adapters._contract.sparse import SparseArray, SparseKind, SparseLayout, SparseParts
from gradbridge.adapters._contract.types import Array, Shape, Tree, TreeLeaf

ON_TAPE: list[SparseKind] = []  # the kind whose values are Tensors, which the tape adds here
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


def take_apart(array: SparseArray, kind: SparseKind) -> NodeParts:
    """The sparse array as a node, whose children are its values and then its index arrays."""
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
        indices = [x if adapter.owns(x) else _moved_to(x, values) for x in indices]
        return adapter.sparse.build(SparseParts(self.layout, values, indices))


def _moved_to(indices: Array, values: Array) -> Array:
    """The indices, moved to the library and the device of the values."""
    owner = registry.owner_of(values)
    device = None if owner.traced(values) else owner.device_of(values)
    return Move(_raw(indices), owner, device, quiet=True).array


def _raw(indices: Array) -> Array:
    """The array itself, or the one in a Tensor."""
    return indices.data if registry.adapter_of(indices) is None else indices


def build_without_copying(node: Structure, children: Sequence[Tree]) -> Tree:
    """A `build` for `Structure.unflatten`, with which a sparse array raises rather than copies."""
    if type(rebuilder := node.rebuilder) is not SparseNode:
        return node.rebuilt(children)
    return rebuilder._replace(layout=rebuilder.layout._replace(must_share=True)).unflatten(children)


def arrays_in(structure: Structure, start: int = 0) -> Iterable[tuple[SparseLayout, int, range]]:
    """For each sparse array in a tree: its layout, and which leaves its values and indices are."""
    if type(structure.rebuilder) is SparseNode:
        yield structure.rebuilder.layout, start, range(start + 1, start + structure.num_leaves)
        return
    for child in structure.children:
        if child.children:
            yield from arrays_in(child, start)
        start += child.num_leaves


def with_own_indices(
    structure: Structure, given: Sequence[TreeLeaf], moved: list[TreeLeaf]
) -> list[TreeLeaf]:
    """The moved leaves, in which a sparse array whose values were copied shares no indices either.

    SciPy's `eliminate_zeros` rewrites both in place, and would scramble an array that shared one.
    """
    for _, values, indices in arrays_in(structure):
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
    """The derivatives of the leaves, with a copy of each index array in place of its derivative.

    Unflattened, the derivative of a sparse array then has that array's pattern of entries.
    """
    found = list(derivatives)
    for _, _, indices in arrays_in(structure):
        for i in indices:
            owner = registry.owner_of(raw := _raw(leaves[i]))
            found[i] = raw if owner.immutable else owner.clone(raw)
    return found


def without_patterns(
    structure: Structure, derivatives: Iterable[TreeLeaf], leaves: Sequence[TreeLeaf]
) -> list[TreeLeaf]:
    """Derivatives that a user gave, with None for each index array.

    It is a ValueError if a sparse derivative has other indices than the array that it is for.
    """
    found = list(derivatives)
    for _, values, indices in arrays_in(structure):
        for i in indices:
            if found[values] is not None and not np.array_equal(
                on_host(_raw(found[i])), on_host(_raw(leaves[i]))
            ):
                raise ValueError("a sparse array has other indices than the one that it is for")
            found[i] = None
    return found

"""Typed random keys on their way through another library, which can carry only their bits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.leaf_kinds import NEVER_KEYS
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._arrays.trees import Flattened
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.models import Attribute, NodeParts, Rebuilder
from gradbridge.adapters._contract.registry import owner_of
from gradbridge.adapters._contract.types import Array, TreeLeaf

_BITS = (Attribute("bits"),)


class HeldKey:
    """Stands for a key that another library is tracing. The function can only return it."""

    def __init__(self, bits: Array, origin: "_Origin") -> None:
        self.bits, self.origin = bits, origin


class _Origin(NamedTuple):
    """Rebuilds a typed key in its own library, from bits of any library."""

    library: Adapter
    rebuilder: Rebuilder

    def unflatten(self, children: Sequence[Array]) -> Array:
        (bits,) = children
        if not self.library.owns(bits):
            bits = Move(bits, self.library, copy=True, quiet=True).array
        return self.rebuilder.unflatten([bits])


class _HeldKeyType(NamedTuple):
    origin: _Origin

    def unflatten(self, children: Sequence[Array]) -> HeldKey:
        return HeldKey(children[0], self.origin)


def open_in_arguments(flat: Flattened, guest: Adapter) -> Flattened:
    """The arguments, with each traced key of another library than the guest replaced by its bits.

    A tracer is no longer valid when a staged function runs, so such a key has to cross as an array.
    """

    def opened(leaf: TreeLeaf) -> NodeParts | None:
        if not trees.is_key(leaf) or guest.owns(leaf) or not trees.is_tracked(leaf):
            return None
        key = _held(leaf)
        return NodeParts([key.bits], _BITS, _HeldKeyType(key.origin))

    return _with_keys_opened(flat, opened)


def open_in_result(flat: Flattened) -> Flattened:
    """The result, with each key replaced by its bits. Unflattening makes keys of those again."""

    def opened(leaf: TreeLeaf) -> NodeParts | None:
        key = _held(leaf) if trees.is_key(leaf) else leaf
        return NodeParts([key.bits], _BITS, key.origin) if type(key) is HeldKey else None

    return _with_keys_opened(flat, opened)


def _held(key: Array) -> HeldKey:
    library = owner_of(key)
    assert library.pytrees is not None
    bits, rebuilder = library.pytrees.key_bits(key)
    return HeldKey(bits, _Origin(library, rebuilder))


def _with_keys_opened(flat: Flattened, opened: Callable[[TreeLeaf], NodeParts | None]) -> Flattened:
    if NEVER_KEYS.issuperset(map(type, flat[0])) and HeldKey not in map(type, flat[0]):
        return flat
    found = {index: parts for index, leaf in enumerate(flat[0]) if (parts := opened(leaf))}
    return trees.with_nodes(flat, found) if found else flat

"""Tests for what a leaf of a tree is: an array, a tracked array, a sparse array or a random key.

Every leaf of every call is tested, so the answers that depend only on its class are cached in the
sets below, which hot loops also read directly.
"""

from gradbridge.adapters._arrays import sparse, unknown
from gradbridge.adapters._arrays.objects import SCALARS
from gradbridge.adapters._contract.classes import is_lasting
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.sparse import SparseKind
from gradbridge.adapters._contract.types import Array, TreeLeaf

CONTAINERS = (dict, list, tuple)

# Python's scalars, and the array classes that `is_array` has met.
LEAF_CLASSES: set[type] = set(SCALARS)
# The array classes whose instances can be dense or sparse, such as `torch.Tensor`.
MAY_BE_SPARSE: dict[type, SparseKind] = {}
# The classes that `is_key` has met, and that have no random key among their instances.
NEVER_KEYS: set[type] = set()


class OpaqueLeaf:
    """Base class of gradbridge's own leaves, which are never searched for hidden arrays."""

    __slots__ = ()


def is_array(leaf: TreeLeaf) -> bool:
    """Whether this is a Tensor, or an array of any library, with an adapter or without."""
    cls = type(leaf)
    if cls in LEAF_CLASSES:
        return cls not in SCALARS
    owner = adapter_of(leaf)
    found = owner is not None or hasattr(cls, "__dlpack__")
    if found and is_lasting(cls):
        if owner is not None and owner.sparse is not None and owner.sparse.shares_classes:
            MAY_BE_SPARSE[cls] = owner.sparse
        LEAF_CLASSES.add(cls)
    return found or (cls not in CONTAINERS and unknown.is_recording(leaf))


def is_tracked(array: Array) -> bool:
    """Whether any autograd or transformation is following an array or a Tensor."""
    if (owner := adapter_of(array)) is None:
        return unknown.is_recording(array) or bool(getattr(array, "requires_grad", False))
    return owner.recording(array) or owner.traced(array) is not None


def is_key(leaf: TreeLeaf) -> bool:
    """Whether this is a typed random key. A key holds no numbers, so it stays in its library."""
    if type(leaf) in NEVER_KEYS:
        return False
    owner = adapter_of(leaf)
    if owner is not None and owner.pytrees is not None and owner.pytrees.may_be_key(leaf):
        return owner.pytrees.is_key(leaf)
    if is_lasting(type(leaf)):
        NEVER_KEYS.add(type(leaf))
    return False


def is_sparse(value: object) -> bool:
    """Whether this is a sparse array of any library."""
    if (cls := type(value)) in CONTAINERS:
        return False
    # `is_array` enters an array class that it sees for the first time into both caches.
    if cls in LEAF_CLASSES or (is_array(value) and cls in LEAF_CLASSES):
        return cls in MAY_BE_SPARSE and MAY_BE_SPARSE[cls].owns(value)
    return sparse.kind_of(value) is not None

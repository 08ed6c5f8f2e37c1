"""Which objects among a wrapped function's arguments are opened.

One that holds something that must cross is. One that holds only constants arrives as it is.
"""

from collections.abc import Sequence
from typing import Any

from gradbridge.adapters._arrays import keys, nodes, trees
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Array, TreeLeaf
from gradbridge.adapters._steps.calls import WrappedFunction
from gradbridge.autodiff._tensor import Tensor


def flatten(
    function: WrappedFunction, args: Sequence[Any], kwargs: dict[str, Any]
) -> trees.Flattened:
    """The leaves and the structure of `(args, kwargs)`."""
    guest = function.guest
    leaves, structure = trees.flatten((args, kwargs), None, None)
    if not nodes.ATOMS.issuperset(map(type, leaves)):
        crosses = _must_cross(leaves, guest.adapter)
        leaves, structure = trees.flatten((args, kwargs), crosses, None)

        def is_lost(array: Array) -> bool:  # the guest's own are as good as closed over
            return trees.is_tracked(array) and not guest.owns(array)

        for index, leaf in enumerate(leaves):
            if index or not _is_self(leaf, function):
                trees.refuse_hidden(leaf, is_lost, structure, index)
    return keys.hold((leaves, structure), guest.adapter)


def _must_cross(leaves: Sequence[TreeLeaf], guest: Adapter) -> trees.ArrayTest:
    """Arrays that stand in plain containers choose the host. Those in objects choose it last."""
    plain = {_library(leaf) for leaf in leaves} - {None}

    def is_foreign(array: Array) -> bool:
        return type(array) is Tensor or _library(array) not in (None, NUMPY, guest)

    def crosses(array: Array) -> bool:
        if type(array) is Tensor or (library := adapter_of(array)) is None:
            return type(array) is Tensor
        if library is guest:
            return guest is not NUMPY and (guest_hosts or guest.traced(array) is not None)
        return library in hosts or trees.is_tracked(array) or (not hosts and is_foreign(array))

    hosts = plain - {NUMPY, guest}
    guest_hosts = plain != {NUMPY} and nodes.find(list(leaves), is_foreign) is None
    return crosses


def _library(leaf: TreeLeaf) -> Adapter | None:
    if type(leaf) is Tensor:
        return leaf._adapter
    return None if trees.is_key(leaf) else adapter_of(leaf)


def _is_self(leaf: TreeLeaf, function: WrappedFunction) -> bool:
    """Whether the function is a method of this object, which may hold much that it never uses."""
    return getattr(getattr(type(leaf), function.name, None), "__wrapped__", None) is function.fn

"""A wrapped function's arguments as a flat list."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gradbridge.adapters._arrays import keys, nodes, structures, trees
from gradbridge.adapters._arrays.objects import SCALARS
from gradbridge.adapters._calls.calls import WrappedFunction
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._contract.models import Attribute, NodeParts
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf

_STATIC = Attribute("static")


def flatten(
    function: WrappedFunction, guest: Guest, args: Sequence[Any], kwargs: dict[str, Any]
) -> trees.Flattened:
    """The leaves and the structure of `(args, kwargs)`.

    A rebuilt copy shares some objects with the original, such as an attribute that holds no array.
    Each of those is among the leaves, after the real ones, where it can be watched for changes.
    """
    opened: list[tuple[Tree, NodeParts]] = []
    leaves, structure = trees.flatten((args, kwargs), refused=None, opened=opened)
    if not nodes.ATOMS.issuperset(map(type, leaves)):

        def is_lost(array: Array) -> bool:  # the guest's own are as good as closed over
            return trees.is_tracked(array) and not guest.owns(array)

        for index, leaf in enumerate(leaves):
            if index or not _is_self(leaf, function):
                trees.refuse_hidden(leaf, is_lost, structure, index)
    watched = () if function.compiled else opened  # which has its own rules for what is static
    if shared := {id(each): each for _, parts in watched for each in _changeable(parts.static)}:
        # An array that the structure keeps must not cross, so it is put out of sight in a tuple.
        leaves += [(each,) if nodes.is_array(each) else each for each in shared.values()]
        steps = (*structure.steps, *[_STATIC] * len(shared))
        children = [*structure.children, *[structures.LEAF] * len(shared)]
        structure = structures.joined(_ARGUMENTS, steps, children)
    return keys.hold((leaves, structure), guest.adapter)


class _Arguments(NamedTuple):
    """Rebuilds `(args, kwargs)`, which holds the shared objects already."""

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        return children[0], children[1]


_ARGUMENTS = _Arguments()


def _changeable(values: Iterable[object]) -> Iterator[object]:
    """The values, and those in tuples among them, other than numbers and strings."""
    if not SCALARS.issuperset(map(type, values)):
        for each in values:
            if type(each) is tuple:
                yield from _changeable(each)
            elif type(each) not in SCALARS:
                yield each


def _is_self(leaf: TreeLeaf, function: WrappedFunction) -> bool:
    """Whether the function is a method of this object, which may hold much that it never uses."""
    return getattr(getattr(type(leaf), function.name, None), "__wrapped__", None) is function.fn

"""A wrapped function's arguments as a flat list."""

from collections.abc import Iterable, Iterator, Sequence

from gradbridge.adapters._arrays import keys, leaf_kinds, structures, trees
from gradbridge.adapters._arrays.objects import SCALARS, Reach, is_code
from gradbridge.adapters._calls.calls import WrappedFunction
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.replicas import Replica
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.models import Attribute, NodeParts, Uncast
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf

_STATIC = Attribute("static")


def flatten(
    function: WrappedFunction, guest: Guest, args: Sequence[Tree], kwargs: dict[str, Tree]
) -> trees.Flattened:
    """The leaves and the structure of `(args, kwargs)`.

    A rebuilt copy shares some objects with the original, such as an attribute that holds no array.
    Each of those is among the leaves, after the real ones, where it can be watched for changes.
    """
    opened: list[tuple[Tree, NodeParts]] = []
    is_static = _static_argument_test(function, args, kwargs) if any(function.static) else None
    leaves, structure = trees.flatten(
        (args, kwargs), refused=None, is_leaf=is_static, opens_sparse=True, opened=opened
    )
    if not leaf_kinds.LEAF_CLASSES.issuperset(map(type, leaves)):

        def is_lost(array: Array) -> bool:  # a hidden array of the guest's counts as closed over
            return trees.is_tracked(array) and not guest.owns(array)

        for index, leaf in enumerate(leaves):
            if index or not _is_method_of(leaf, function):
                trees.refuse_hidden(leaf, is_lost, structure, index)
    watched = () if function.compiled else opened  # a jitted function has its own static rules
    if shared := {id(each): each for _, parts in watched for each in _non_scalars(parts.static)}:
        leaves += map(_as_inert_leaf, shared.values())
        steps = (*structure.steps, *[_STATIC] * len(shared))
        children = [*structure.children, *[structures.LEAF] * len(shared)]
        structure = structures.joined(_ArgumentsRebuilder(list(shared.values())), steps, children)
    return keys.open_in_arguments((leaves, structure), guest.adapter)


def statistics(arguments: Tree, leaves: Sequence[TreeLeaf]) -> frozenset[int]:
    """The indices of those of the arguments' leaves that are a model's state, and stay uncast."""
    libraries = [each.pytrees for each in registry.in_use() if each.pytrees is not None]
    opened: list[tuple[Tree, NodeParts]] = []
    trees.flatten(arguments, refused=None, opened=opened)
    found = [node for node, _ in opened if type(node) is Uncast]
    found += (part for node, _ in opened for each in libraries for part in each.uncast_parts(node))
    arrays = set(map(id, trees.flatten(found, refused=None)[0]))
    return frozenset(index for index, leaf in enumerate(leaves) if id(leaf) in arrays)


def _static_argument_test(
    function: WrappedFunction, args: Sequence[Tree], kwargs: dict[str, Tree]
) -> trees.LeafTest | None:
    """A test for the objects that a jitted function takes as static, and which stay unopened."""
    positions, names = function.static
    given = [args[i] for i in positions if -len(args) <= i < len(args)]
    given += [kwargs[name] for name in names if name in kwargs]
    ids = {id(each) for each in given if type(each) not in leaf_kinds.CONTAINERS}
    return (lambda node: id(node) in ids) if ids else None


class _ArgumentsRebuilder:
    """Rebuilds `(args, kwargs)`, whose other children stand for the shared objects.

    A run that must see an earlier state has a copy of such an object among its leaves.
    """

    def __init__(self, shared: Sequence[object]) -> None:
        self._shared = shared

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        args, kwargs, *leaves = children
        given = (x[0] if type(x) is tuple else x for x in leaves)
        copies = {
            id(old): new for old, new in zip(self._shared, given, strict=True) if new is not old
        }
        if not copies:
            return args, kwargs
        arguments, shared = (args, kwargs), set(map(id, self._shared))
        reach = Reach([arguments], is_leaf=lambda x: id(x) in shared or is_code(x))
        return Replica(reach, {}, (), copies).of(arguments)

    def __eq__(self, other: object) -> bool:  # the objects' own nodes compare them
        return type(other) is _ArgumentsRebuilder

    def __hash__(self) -> int:
        return hash(_ArgumentsRebuilder)


def _as_inert_leaf(shared: object) -> TreeLeaf:
    """A shared object as a leaf. A static array must not cross, so it is put in a tuple."""
    return (shared,) if trees.is_array(shared) else shared


def _non_scalars(values: Iterable[object]) -> Iterator[object]:
    """The values, and those in tuples among them, other than numbers and strings."""
    if not SCALARS.issuperset(map(type, values)):
        for each in values:
            if type(each) is tuple:
                yield from _non_scalars(each)
            elif type(each) not in SCALARS:
                yield each


def _is_method_of(leaf: TreeLeaf, function: WrappedFunction) -> bool:
    """Whether the function is a method of this object, which may hold much that it never uses."""
    return getattr(getattr(type(leaf), function.name, None), "__wrapped__", None) is function.fn

"""Trees: an array, or any nesting of containers, dataclasses and registered pytrees.

Python's own containers are always opened. Any other node is opened only if it holds an array, or is
a registered one without leaves.
"""

import collections
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gradbridge.adapters._arrays import nodes, rebuilders, sparse
from gradbridge.adapters._arrays.leaf_kinds import CONTAINERS, LEAF_CLASSES, MAY_BE_SPARSE
from gradbridge.adapters._arrays.leaf_kinds import is_array as is_array
from gradbridge.adapters._arrays.leaf_kinds import is_key as is_key
from gradbridge.adapters._arrays.leaf_kinds import is_sparse as is_sparse
from gradbridge.adapters._arrays.leaf_kinds import is_tracked as is_tracked
from gradbridge.adapters._arrays.structures import LEAF, MANY_CHILDREN, Tie, joined
from gradbridge.adapters._arrays.structures import Structure as Structure
from gradbridge.adapters._contract.errors import BridgeError, BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.models import Attribute, NodeParts, Rebuilder
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf
from gradbridge.adapters._keras import held_array

Flattened = tuple[list[TreeLeaf], Structure]
ArrayTest = Callable[[Array], bool]
LeafTest = Callable[[object], bool]

_ALWAYS_OPENED = (collections.OrderedDict, collections.defaultdict, collections.deque)


def flatten(
    tree: Tree,
    *,
    refused: ArrayTest | None = is_tracked,
    opens_objects: bool = True,
    is_leaf: LeafTest | None = None,
    ties: bool = True,
    opens_sparse: bool = False,
    opened: list[tuple[Tree, NodeParts]] | None = None,
) -> Flattened:
    """The tree's leaves, of which None is one, and the structure that rebuilds the tree.

    Args:
        tree: Any object.
        refused: A test of arrays. One that passes it, and is hidden in a leaf's attributes, raises.
        opens_objects: If false, only dicts, lists, tuples and their subclasses are opened.
        is_leaf: A node for which this is true stays unopened.
        ties: If false, a node that occurs twice is opened twice, and is rebuilt as two.
        opens_sparse: A sparse array is a node, whose leaves are its values and its indices.
        opened: A list that gets each node and its parts, in the order in which they are rebuilt.
    """
    if type(tree) in LEAF_CLASSES and not (opens_sparse and is_sparse(tree)):
        return [tree], LEAF
    walk = _Flattening(opens_objects, is_leaf, ties, opens_sparse, opened)
    try:
        structure = walk.visit(tree)
    except RecursionError:
        raise BridgeValueError(
            f"The tree contains itself, or is nested over {sys.getrecursionlimit() // 2} levels "
            "deep. Pass its arrays in a flatter list or dict."
        ) from None
    if refused is not None:
        for index in walk.unopened:
            refuse_hidden(walk.leaves[index], refused, structure, index)
    return walk.leaves, structure


def flatten_each(trees: Sequence[Tree]) -> Flattened:
    """Flatten a function's arguments as one tuple, with their sparse arrays opened.

    A node that occurs twice in one argument is tied. One that occurs in two arguments is not.
    """
    try:
        parts = [flatten(each, opens_sparse=True) for each in trees]
    except BridgeError:
        flatten(tuple(trees))  # which raises with the whole path
        raise
    structure = joined(rebuilders.TUPLE, range(len(parts)), [each for _, each in parts])
    return [leaf for leaves, _ in parts for leaf in leaves], structure


def map_leaves(
    function: Callable[[TreeLeaf], TreeLeaf],
    tree: Tree,
    *,
    refused: ArrayTest | None = is_tracked,
    is_leaf: LeafTest | None = None,
) -> Tree:
    """The tree with `function` applied to each leaf. An error gets that leaf's path."""
    leaves, structure = flatten(tree, refused=refused, is_leaf=is_leaf)
    if structure is LEAF:
        return function(leaves[0])
    return structure.unflatten(mapped(function, leaves, structure))


def mapped(
    function: Callable[[TreeLeaf], TreeLeaf], leaves: Iterable[TreeLeaf], structure: Structure
) -> list[TreeLeaf]:
    """`function` applied to each leaf of a flattened tree. An error gets that leaf's path."""
    results = []
    try:
        for leaf in leaves:
            results.append(function(leaf))
    except BridgeError as error:
        error.args = (f"{_path_prefix(structure, len(results))}{error}",)
        raise
    return results


def flatten_up_to(
    structure: Structure, tree: Tree, merge: Callable[[Tree, Tree], Tree] | None = None
) -> list[Tree]:
    """What `tree` has in the place of each leaf of the structure. A mismatch is a ValueError.

    A tied leaf has several places. `merge` combines what they hold; without it, the first counts.
    """
    found: dict[int, Tree] = {}
    pending = [(structure.numbered(), tree)]
    while pending:
        node, value = pending.pop()
        if isinstance(node, int):
            if node not in found:
                found[node] = value
            elif merge is not None:
                found[node] = merge(found[node], value)
        else:
            pairs = zip(node.values(), _children_at(list(node), value), strict=True)
            pending += reversed(list(pairs))
    return list(found.values())


def format_path(path: Iterable[Hashable]) -> str:
    """One of a structure's `paths()` as Python spells it, such as `['model'].layers[0]`."""
    return "".join(f".{step.name}" if type(step) is Attribute else f"[{step!r}]" for step in path)


def with_nodes(flat: Flattened, opened: Mapping[int, NodeParts]) -> Flattened:
    """The flattened tree, with the leaf at each of these indices replaced by a node of leaves."""
    leaves: list[TreeLeaf] = []
    parts = []
    for index, leaf in enumerate(flat[0]):
        node = opened.get(index)
        leaves += [leaf] if node is None else node.children
        parts.append(node and joined(node.rebuilder, node.steps, [LEAF] * len(node.children)))
    return leaves, flat[1].grafted(each or LEAF for each in parts)


def refuse_hidden(leaf: TreeLeaf, refused: ArrayTest, structure: Structure, index: int) -> None:
    """Raise if the leaf, which has this index in the structure, hides a `refused` array."""
    if is_array(leaf) or nodes.find(leaf, refused, in_objects=True) is None:
        return
    raise BridgeTypeError(
        f"{_path_prefix(structure, index)}A {type(leaf).__name__} has arrays inside, in an object "
        "that cannot be opened, so they and their gradients would be left behind. Make its class a "
        "dataclass or register it as a pytree, or put the arrays in a dict, list or tuple."
    )


class _Flattening:
    """One walk over a tree. The arguments are those of `flatten`."""

    def __init__(
        self,
        opens_objects: bool,
        is_leaf: LeafTest | None,
        ties: bool,
        opens_sparse: bool,
        opened: list[tuple[Tree, NodeParts]] | None,
    ) -> None:
        self._is_leaf, self._ties, self._opened = is_leaf, ties, opened
        self._opens_objects, self._opens_sparse = opens_objects, opens_sparse
        self.leaves: list[TreeLeaf] = []
        self.unopened: list[int] = []  # the leaves that are objects, and could hide an array
        # By `id`, each finished node that can be tied: its number, and the node itself. That is
        # kept alive because a registered class may make its children anew, and reuse a freed id.
        self._finished: dict[int, tuple[int, object]] = {}

    def visit(self, node: Tree) -> Structure:
        leaves, finished = self.leaves, self._finished
        if id(node) in finished:
            return Structure(Tie(len(finished) - finished[id(node)][0]))
        if type(node) in CONTAINERS and self._is_leaf is None:
            parts: NodeParts | None = nodes.take_apart(node)
        elif (array := held_array(node)) is not node:
            leaves.append(array)
            return LEAF
        else:
            parts = self._parts(node)
        if parts is None:
            self.unopened.append(len(leaves))
            leaves.append(node)
            return LEAF
        start, children = len(leaves), []
        rest = parts.children
        if len(rest) > MANY_CHILDREN and (plain := _plain_leaves(rest := list(rest))):
            leaves += rest[:plain]
            children, rest = [LEAF] * plain, rest[plain:]
        for child in rest:
            # Scalars and dense arrays are most of a tree, and are told without a call of `visit`.
            if (cls := type(child)) in LEAF_CLASSES and not (
                cls in MAY_BE_SPARSE and MAY_BE_SPARSE[cls].owns(child)
            ):
                leaves.append(child)
                children.append(LEAF)
            else:
                children.append(self.visit(child))
        is_immutable = issubclass(type(node), tuple) or type(parts.rebuilder) is sparse.SparseNode
        if can_be_tied := self._ties and not is_immutable:
            finished[id(node)] = len(finished), node
        if self._opened is not None:
            self._opened.append((node, parts))
        count = len(leaves) - start
        return Structure(parts.rebuilder, parts.steps, tuple(children), count, can_be_tied)

    def _parts(self, node: Tree) -> NodeParts | None:
        """The node's parts, or None if it is a leaf."""
        if self._is_leaf is not None and self._is_leaf(node):
            return None
        if (cls := type(node)) in CONTAINERS:
            return nodes.take_apart(node)
        if self._opens_sparse and (kind := sparse.kind_of(node)) is not None:
            return sparse.take_apart(node, kind)
        if is_array(node):
            return None
        if self._opens_objects and (known := nodes.known_parts(node)) is not None:
            return known
        if cls not in _ALWAYS_OPENED and not nodes.is_namedtuple(node):
            is_container = issubclass(cls, CONTAINERS) or cls in nodes.RESULT_CLASSES
            if not (is_container or self._opens_objects):
                return None
            if nodes.find(node, is_array) is None and not nodes.is_leafless_pytree(node):
                return None
            if sparse.kind_of(node) is not None and not nodes.is_node(node):
                return None
        parts = nodes.take_apart(node)
        rebuilder = parts.rebuilder
        if (name := nodes.self_reference(node, parts)) is not None:
            rebuilder = _SelfReferring(rebuilder, f"{cls.__name__}.{name}")
        return NodeParts(parts.children, tuple(parts.steps), rebuilder, parts.static)


def _plain_leaves(children: list[Tree]) -> int:
    """How many children, from the first, are scalars and dense arrays. Its loops run in C."""
    classes = list(itertools.takewhile(LEAF_CLASSES.__contains__, map(type, children)))
    for cls in MAY_BE_SPARSE.keys() & classes:
        own = itertools.compress(children, map(operator.is_, classes, itertools.repeat(cls)))
        if MAY_BE_SPARSE[cls].owns_any(own):
            return 0
    return len(classes)


class _SelfReferring(NamedTuple):
    """Rebuilds an object that has a `self_reference`, unless a gradient would be lost that way."""

    rebuilder: Rebuilder
    attribute: str

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        if nodes.find(children, is_tracked) is not None:
            raise BridgeTypeError(
                f"{self.attribute} refers back to its object, as a bound method or a closure does. "
                "It would read the original arrays, so their gradient would be lost. Make it a "
                "method or a property of the class."
            )
        return self.rebuilder.unflatten(children)


def _children_at(steps: list[Hashable], tree: Tree) -> list[Tree]:
    """The tree's child at each of these steps. Any other set of children is a ValueError."""
    found: dict[Hashable, Tree] | None = None
    if tree is None and sparse.FIRST_INDICES in steps:  # which stands for a sparse array of zeros
        return [None] * len(steps)
    if (kind := sparse.kind_of(tree) if is_sparse(tree) else None) is not None:
        parts = sparse.take_apart(tree, kind)
        found = dict(zip(parts.steps, parts.children, strict=True))
    elif not is_array(tree) and nodes.is_node(tree):
        parts = nodes.take_apart(tree)
        found = dict(zip(parts.steps, parts.children, strict=True))
        for step in steps:
            if type(step) is Attribute and step not in found and hasattr(tree, step.name):
                found[step] = getattr(tree, step.name)
    if found is None or found.keys() != set(steps):
        expected = ", ".join(format_path([step]) for step in steps) or "no items"
        raise ValueError(f"expected {expected} in a {type(tree).__name__}")
    return [found[step] for step in steps]


def _path_prefix(structure: Structure, index: int) -> str:
    path = format_path(structure.paths()[index])
    return path and f"At {path}: "

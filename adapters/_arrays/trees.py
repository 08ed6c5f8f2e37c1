"""Trees: an array, or any nesting of containers, dataclasses and registered pytrees.

optree opens Python's plain containers. Any other node is opened only if it holds an array, and
stands in the structure as an `_Opened`, which unflattens to an object of the node's own class.
"""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import optree

from gradbridge.adapters._arrays import nodes
from gradbridge.adapters._arrays.nodes import ATOMS, is_array
from gradbridge.adapters._contract.classes import is_lasting
from gradbridge.adapters._contract.errors import BridgeError, BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.models import Attribute, NodeParts, Rebuilder
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf

Structure = Any  # optree.PyTreeSpec, whose generic trees no annotation of ours could satisfy
Flattened = tuple[list[TreeLeaf], Structure]
ArrayTest = Callable[[Array], bool]

KEYLESS: set[type] = set()  # classes of which `is_key` has found that none is a key
_NAMESPACE = "gradbridge"
_VISIBLE_DEPTH = 2  # layers of objects that are searched for an array that would be left behind


class _Opened:
    def __init__(self, parts: NodeParts) -> None:
        self.parts = parts

    def tree_flatten(self) -> tuple[Sequence[Tree], Rebuilder, tuple[Hashable, ...]]:
        return self.parts.children, self.parts.rebuilder, tuple(self.parts.steps)

    @staticmethod
    def tree_unflatten(rebuilder: Any, children: Iterable[Tree]) -> Tree:
        return rebuilder.unflatten(children)


optree.register_pytree_node(
    _Opened,  # type: ignore[arg-type]
    _Opened.tree_flatten,  # type: ignore[arg-type]
    _Opened.tree_unflatten,
    namespace=_NAMESPACE,
)
_LEAF = optree.treespec_leaf(none_is_leaf=True)


def is_tracked(array: Array) -> bool:
    """Whether any autograd or transformation is following an array or a Tensor."""
    if (owner := adapter_of(array)) is None:
        return bool(getattr(array, "requires_grad", False))
    return owner.recording(array) or owner.traced(array) is not None


def is_key(leaf: TreeLeaf) -> bool:
    """Whether this is a typed random key. It holds no numbers, so it stays in its own library."""
    if type(leaf) in KEYLESS:
        return False
    owner = adapter_of(leaf)
    if owner is not None and owner.pytrees is not None and owner.pytrees.may_be_key(leaf):
        return owner.pytrees.is_key(leaf)
    if is_lasting(type(leaf)):
        KEYLESS.add(type(leaf))
    return False


def flatten(
    tree: Tree, wanted: ArrayTest | None = is_array, refused: ArrayTest | None = is_tracked
) -> Flattened:
    """The leaves, None among them, and the structure whose `unflatten` puts leaves back.

    Args:
        tree: Any object.
        wanted: An object other than a dict, list or tuple is a leaf unless it holds such an array.
        refused: A leaf that visibly holds such an array raises.
    """
    if type(tree) in ATOMS:
        return [tree], _LEAF
    try:
        leaves, structure = optree.tree_flatten(
            tree, _is_not_plain, none_is_leaf=True, namespace=_NAMESPACE
        )
        if ATOMS.issuperset(map(type, leaves)):
            return leaves, structure
        leaves, structure = _with_nodes_opened(leaves, structure, wanted)
    except RecursionError:
        raise BridgeValueError(
            f"The tree contains itself, or is nested over {optree.MAX_RECURSION_DEPTH} levels "
            "deep (fewer, for objects). Pass its arrays in a flatter list or dict."
        ) from None
    if refused is not None:
        for index, leaf in enumerate(leaves):
            refuse_hidden(leaf, refused, structure, index)
    return leaves, structure


def map_leaves(
    function: Callable[[TreeLeaf], TreeLeaf],
    tree: Tree,
    wanted: ArrayTest = is_array,
    refused: ArrayTest | None = is_tracked,
) -> Tree:
    """The same tree over `function`'s results. An error says which leaf it is about."""
    if type(tree) in ATOMS:
        return function(tree)
    leaves, structure = flatten(tree, wanted, refused)
    return structure.unflatten(mapped(function, leaves, structure))


def mapped(
    function: Callable[[TreeLeaf], TreeLeaf], leaves: Iterable[TreeLeaf], structure: Structure
) -> list[TreeLeaf]:
    """`function` of each leaf of a flattened tree. An error says which leaf it is about."""
    results = []
    try:
        for leaf in leaves:
            results.append(function(leaf))
    except BridgeError as error:
        error.args = (f"{_at(structure, len(results))}{error}",)
        raise
    return results


def flatten_up_to(structure: Structure, tree: Tree) -> list[Tree]:
    """What `tree` has in the place of each leaf of the structure. A mismatch is a ValueError."""
    if structure.is_leaf():
        return [tree]
    steps, is_plain = structure.entries(), structure.type is not _Opened
    if is_plain and not _is_not_plain(tree):
        children = structure.one_level().flatten_up_to(tree)
    else:
        children = _children_at(steps, tree)
    pairs = zip(structure.children(), children, strict=True)
    return [leaf for part, child in pairs for leaf in flatten_up_to(part, child)]


def spelt(path: Iterable[Hashable]) -> str:
    """One of a structure's `paths()` as Python spells it, such as `['model'].layers[0]`."""
    return "".join(f".{step.name}" if type(step) is Attribute else f"[{step!r}]" for step in path)


def packed(leaves: Sequence[TreeLeaf], structure: Structure) -> Tree:
    """A node with just these leaves. Flattened and put back, it is the tree that they came from."""
    return _Opened(NodeParts(leaves, range(len(leaves)), structure))


def grafted(structure: Structure, parts: Sequence[Flattened]) -> Flattened:
    """The tree that has each of these in the place of a leaf."""
    rest = (each for _, each in parts)
    leaves = [leaf for leaves, _ in parts for leaf in leaves]
    return leaves, structure.transform(None, lambda _: next(rest))


def refuse_hidden(leaf: TreeLeaf, refused: ArrayTest, structure: Structure, index: int) -> None:
    """Raise if the leaf at this index visibly holds a refused array."""
    if type(leaf) in ATOMS or is_array(leaf) or nodes.find(leaf, refused, _VISIBLE_DEPTH) is None:
        return
    raise BridgeTypeError(
        f"{_at(structure, index)}A {type(leaf).__name__} has arrays inside, in an object that "
        "cannot be opened, so they and their gradients would be left behind. Make its class a "
        "dataclass or register it as a pytree, or put the arrays in a dict, list or tuple."
    )


def _with_nodes_opened(
    leaves: list[TreeLeaf], structure: Structure, wanted: ArrayTest | None
) -> Flattened:
    parts = [
        flatten(_opened(x), wanted, None) if _opens(x, wanted) else ([x], _LEAF) for x in leaves
    ]
    return grafted(structure, parts)


def _opened(node: Tree) -> _Opened:
    parts = nodes.take_apart(node)
    if (name := nodes.link_back(node, parts)) is not None:
        parts = parts._replace(rebuilder=_Linked(parts.rebuilder, f"{type(node).__name__}.{name}"))
    return _Opened(parts)


class _Linked(NamedTuple):
    """Rebuilds an object with an attribute that goes on reading the original's arrays."""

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


def _is_not_plain(value: object) -> bool:
    """Whether optree must stop here: at a leaf, or where it would drop attributes in rebuilding."""
    cls = type(value)
    if cls in ATOMS or cls is tuple or cls is dict:
        return cls in ATOMS
    return cls.__base__ is not tuple if isinstance(value, tuple) else cls is collections.OrderedDict


def _opens(value: TreeLeaf, wanted: ArrayTest | None) -> bool:
    if type(value) in ATOMS or is_array(value):
        return False
    if type(value) is collections.OrderedDict or optree.is_namedtuple(value):
        return True
    if isinstance(value, nodes.CONTAINERS) or type(value) in nodes.ADOPTED:
        wanted = is_array
    return wanted is not None and nodes.find(value, wanted) is not None


def _children_at(steps: Sequence[Hashable], tree: Tree) -> list[Tree]:
    """The children that these steps lead to, even if they hold no arrays."""
    found: dict[Hashable, Tree] = {}
    if not is_array(tree) and nodes.is_node(tree):
        parts = nodes.take_apart(tree)
        found = dict(zip(parts.steps, parts.children, strict=True))
        for step in steps:
            if type(step) is Attribute and step not in found and hasattr(tree, step.name):
                found[step] = getattr(tree, step.name)
    if found.keys() != set(steps):
        raise ValueError(
            f"expected {', '.join(spelt([step]) for step in steps)} in a {type(tree).__name__}"
        )
    return [found[step] for step in steps]


def _at(structure: Structure, index: int) -> str:
    path = spelt(structure.paths()[index])
    return path and f"At {path}: "

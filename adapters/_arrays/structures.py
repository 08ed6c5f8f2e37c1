"""The structure of a tree: all but its leaves, as a value that can be compared and hashed.

A container or an object that occurs twice in a tree is *tied*. Its leaves are listed once, at its
first place, and each later place holds a `Tie`. Tuples are never tied, since Python itself shares
equal ones.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from gradbridge.adapters._contract.models import Rebuilder
from gradbridge.adapters._contract.types import Tree, TreeLeaf

Path = tuple[Hashable, ...]
Build = Callable[["Structure", list[Tree]], Tree]


class Tie(NamedTuple):
    """A second or later place of a node.

    The node is the `distance`-th last of those that were finished before, and that can be tied.
    """

    distance: int


class Structure(NamedTuple):
    """One node of a tree, with all that is below it. A leaf has no `rebuilder`."""

    rebuilder: Rebuilder | Tie | None
    steps: Sequence[Hashable] = ()  # each child's key, index or `Attribute`
    children: tuple["Structure", ...] = ()
    num_leaves: int = 0
    can_be_tied: bool = False

    def is_leaf(self) -> bool:
        return self.rebuilder is None

    def unflatten(self, leaves: Iterable[TreeLeaf], build: Build | None = None) -> Tree:
        """The tree that has these leaves. `build`, if given, is used in place of `rebuilt`."""
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"the tree has {self.num_leaves} leaves, and not {len(leaves)}")
        return leaves[0] if self.rebuilder is None else self._built(iter(leaves), [], build)

    def _built(self, leaves: Iterator[TreeLeaf], finished: list[Tree], build: Build | None) -> Tree:
        rebuilder = self.rebuilder
        if type(rebuilder) is Tie:
            return finished[-rebuilder.distance]
        children, rest = [], self.children
        if len(rest) > MANY_CHILDREN:  # the leaves that come first, in loops that run in C
            count = len(list(itertools.takewhile(_is_leaf, rest)))
            children, rest = list(itertools.islice(leaves, count)), rest[count:]
        for each in rest:
            children.append(next(leaves) if each is LEAF else each._built(leaves, finished, build))
        node = self.rebuilt(children) if build is None else build(self, children)
        if self.can_be_tied:
            finished.append(node)
        return node

    def rebuilt(self, children: Sequence[Tree]) -> Tree:
        """This node, around these children."""
        return cast(Rebuilder, self.rebuilder).unflatten(children)

    def numbered(self) -> Tree:
        """The tree with a dict by step for each node, and its index for each leaf."""
        return self.unflatten(
            range(self.num_leaves), lambda node, rest: dict(zip(node.steps, rest, strict=True))
        )

    def paths(self) -> list[Path]:
        """The steps from the root to each leaf."""
        if self.rebuilder is None:
            return [()]
        pairs = zip(self.steps, self.children, strict=True)
        return [(step, *rest) for step, child in pairs for rest in child.paths()]

    def grafted(self, parts: Iterator["Structure"]) -> "Structure":
        """This structure with each leaf replaced by the next of `parts`, which must be untied."""
        if self.rebuilder is None:
            return next(parts)
        children = tuple(child.grafted(parts) for child in self.children)
        return self._replace(children=children, num_leaves=sum(x.num_leaves for x in children))


LEAF = Structure(None, num_leaves=1)
MANY_CHILDREN = 12  # above which it pays to handle a node's leaves together
_is_leaf = functools.partial(operator.is_, LEAF)


def joined(
    rebuilder: Rebuilder, steps: Sequence[Hashable], children: Sequence[Structure]
) -> Structure:
    """A node, which cannot be tied, over trees that were flattened one by one."""
    return Structure(rebuilder, steps, tuple(children), sum(x.num_leaves for x in children))

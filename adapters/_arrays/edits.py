"""A wrapped function's changes to its arguments, and how they reach the caller's own objects.

`argument_copies.py` finds the changes, and packs them with the function's result as an `Edited`.
That is a plain tree. Its arrays are the new values, and the rest compares with `==` and names each
container by its path from `(args, kwargs)`. So an `Edited` can leave a traced call, after which the
original arguments are gone. On the host's side, `apply` makes the changes.

The paths follow what an object stores, and not what its class tells a library's pytree registry.
That is how an edit can lie in a private list of a registered class, or in an NNX variable.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from gradbridge.adapters._arrays import nodes, objects, trees
from gradbridge.adapters._arrays.leaf_kinds import OpaqueLeaf, is_array
from gradbridge.adapters._arrays.objects import DICT, Contents
from gradbridge.adapters._arrays.structures import Path, Structure
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf

# Gives the array to store, from the new array, the one that it replaces, and `NewLeaf.keeps_dtype`.
Store = Callable[[Array, Array, bool], Array]


class Edit(NamedTuple):
    """The keys that changed in one container or object. The new values travel apart."""

    path: Path
    assigned: tuple[Hashable, ...]
    removed: tuple[Hashable, ...]
    order: tuple[Hashable, ...] | None  # of all keys, unless the two fields above imply it


class NewLeaf(NamedTuple):
    """Stands for the leaf at this position of `Edited.leaves`."""

    position: int
    keeps_dtype: bool  # in the function, it had the same dtype as the value that it replaces


class EditPlan(OpaqueLeaf):
    """All of an `Edited` but its new leaves. It is no tuple, so that a tree leaves it unopened.

    `structure` is that of a list with each change's new values, and then the result. `sources` has
    for each of its leaves a `NewLeaf`, or the path of something that was among the arguments.
    """

    __slots__ = ("changes", "sources", "structure")

    def __init__(
        self, changes: Sequence[Edit], structure: Structure, sources: Sequence[NewLeaf | Path]
    ) -> None:
        self.changes, self.structure, self.sources = tuple(changes), structure, tuple(sources)

    def __eq__(self, other: object) -> bool:
        return type(other) is EditPlan and all(
            getattr(self, name) == getattr(other, name) for name in self.__slots__
        )

    def __hash__(self) -> int:
        return hash(self.changes)

    def __repr__(self) -> str:
        places = [(*x.path, key) for x in self.changes for key in (*x.assigned, *x.removed)]
        return f"changes to {', '.join(map(_format_place, places)) or 'no argument'}"


class Edited(NamedTuple):
    """A function's result, with its changes to its arguments."""

    plan: EditPlan
    leaves: list[TreeLeaf]


def has_changes(leaves: Collection[TreeLeaf]) -> bool:
    """Whether these leaves are those of an `Edited` that changes an argument."""
    return any(type(each) is EditPlan and each.changes for each in leaves)


def apply(outcome: Tree, arguments: Tree, store: Store) -> Tree:
    """The function's result, once its changes are made to the caller's `(args, kwargs)`."""
    if type(outcome) is not Edited:
        return outcome
    plan, read = outcome.plan, ContentsReader()

    @functools.cache
    def at(path: Path) -> tuple[object, Contents]:
        value = arguments
        if path:
            if path[-1] not in (contents := at(path[:-1])[1]):
                raise BridgeTypeError(
                    f"The function changed its copy of an argument at {_format_place(path)}, a "
                    "place that the argument itself lacks. Return the new value, and assign it in "
                    "the caller."
                )
            value = contents[path[-1]]
        return value, (None if is_array(value) else read(value)) or {}

    # Everything is looked up and checked first, so that an error leaves the arguments unchanged.
    targets = [at(change.path) for change in plan.changes]
    for adapter in registry.in_use():
        for holder, _ in targets if adapter.pytrees is not None else ():
            adapter.pytrees.check_writable(holder)  # type: ignore[union-attr]
    pairs = list(zip(targets, plan.changes, strict=True))
    before = leaves_by_path(
        [[old.get(key) for key in change.assigned] for (_, old), change in pairs]
    )
    stored: dict[int, TreeLeaf] = {}

    def leaf_from(source: NewLeaf | Path, path: Path) -> TreeLeaf:
        if type(source) is not NewLeaf:
            return at(source)[0]
        if source.position not in stored:
            new, old = outcome.leaves[source.position], before.get(path)
            replaces = is_array(new) and is_array(old)
            stored[source.position] = store(new, old, source.keeps_dtype) if replaces else new
        return stored[source.position]

    *values, result = plan.structure.unflatten(map(leaf_from, plan.sources, plan.structure.paths()))
    for ((holder, old), change), assigned in zip(pairs, values, strict=True):
        new = {key: each for key, each in old.items() if key not in change.removed}
        new.update(zip(change.assigned, assigned, strict=True))
        first = {key: new[key] for key in change.order or () if key in new}
        objects.write(holder, old, first | new)
    return result


class ContentsReader:
    """Reads what a container or an object holds. It gives None for code, and for a leaf."""

    def __init__(self) -> None:
        self.stored = objects.Reach(()).contents

    def __call__(self, value: object) -> Contents | None:
        if type(value) is dict:
            return value.copy()
        if isinstance(value, nodes.NOT_DATA) and not nodes.is_node(value):
            return None
        if (contents := self.stored(value)) is not None or not nodes.is_node(value):
            return contents
        parts = nodes.take_apart(value)  # of a node that is written in C, as a mapping proxy is
        return dict(zip(parts.steps, parts.children, strict=True))


def flatten_untied(tree: Tree) -> trees.Flattened:
    return trees.flatten(tree, refused=None, ties=False, opens_sparse=True)


def leaves_by_path(tree: Tree) -> dict[Path, TreeLeaf]:
    leaves, structure = flatten_untied(tree)
    return dict(zip(structure.paths(), leaves, strict=True))


def _format_place(path: Path) -> str:
    """A path from `(args, kwargs)` as Python spells it, such as `args[0].position`."""
    steps = "".join(
        f".{step}" if previous == DICT else trees.format_path([step])
        for previous, step in itertools.pairwise(path)
        if step != DICT
    )
    return ("args", "kwargs")[path[0] == 1] + steps

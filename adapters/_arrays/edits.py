"""What a wrapped function changes in its arguments' containers and objects, and the way back.

The function works on a rebuilt copy of its arguments. `ArgumentsCopy` lists what that copy holds,
and after the call packs the differences with the result, as an `Edited`. That is a plain tree: its
arrays are the new values, and the rest compares with `==` and names each container by its path from
the root of the arguments. So it can leave a traced call, whose originals are gone. On the host's
side, `apply` makes the same changes to the caller's objects.

The paths follow what an object stores, not what its class tells a library's pytree registry. That
is how an edit is found in a private list of a registered class, or in an NNX variable.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from gradbridge.adapters._arrays import nodes, objects, sparse, trees
from gradbridge.adapters._arrays.nodes import is_array
from gradbridge.adapters._arrays.objects import CLASS, DICT, SCALARS, Contents
from gradbridge.adapters._arrays.structures import LEAF, Path, Structure
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf

# What differs once an array has been written in place, or None if that cannot be told.
Version = Callable[[Array], Hashable]
# The array to store, given a new one, the one that it replaces, and whether to keep that's dtype.
Settle = Callable[[Array, Array, bool], Array]


class _Edit(NamedTuple):
    """What happened to one container or object, but for the values that it was given."""

    path: Path
    assigned: tuple[Hashable, ...]
    removed: tuple[Hashable, ...]
    order: tuple[Hashable, ...] | None  # of all its keys, if the two above do not imply it


class _Output(NamedTuple):
    """A leaf that travels in `Edited.leaves`."""

    position: int
    keeps_dtype: bool  # it has the dtype of the value that it replaces, as the function saw that


class _EditPlan(nodes.Sealed):
    """All of an `Edited` but its new leaves. It is no tuple, so that a tree leaves it unopened.

    `structure` is that of a list with each change's new values, and then the result. `sources` has
    for each of its leaves an `_Output`, or the path of something that was among the arguments.
    """

    __slots__ = ("changes", "sources", "structure")

    def __init__(
        self, changes: Sequence[_Edit], structure: Structure, sources: Sequence[_Output | Path]
    ) -> None:
        self.changes, self.structure, self.sources = tuple(changes), structure, tuple(sources)

    def __eq__(self, other: object) -> bool:
        return type(other) is _EditPlan and all(
            getattr(self, name) == getattr(other, name) for name in self.__slots__
        )

    def __hash__(self) -> int:
        return hash(self.changes)

    def __repr__(self) -> str:
        places = [(*x.path, key) for x in self.changes for key in (*x.assigned, *x.removed)]
        return f"changes to {', '.join(map(_spelt, places)) or 'no argument'}"


class Edited(NamedTuple):
    """A function's result, with its changes to its arguments."""

    plan: _EditPlan
    leaves: list[TreeLeaf]


class _HolderCopy(NamedTuple):
    value: object
    path: Path
    contents: Contents
    is_shared: bool  # it is the caller's own object, and no copy
    owner: object  # the holder in which it was found


class ArgumentsCopy:
    """A function's copy of its arguments, as it was before the call.

    Args:
        arguments: The copy, `(args, kwargs)`.
        leaves: The leaves that it was rebuilt from. The objects among them are the caller's own.
        version: Tells the arrays that the function wrote in place from those that it only moved.
    """

    def __init__(self, arguments: Tree, leaves: Collection[TreeLeaf], version: Version) -> None:
        self._version, self._read = version, _Reader()
        self._holders: dict[int, _HolderCopy] = {}
        self._arrays: dict[int, tuple[Array, Path, Hashable]] = {}
        self._has_sparse, shared = False, set(map(id, leaves))
        pending: list[tuple[object, Path, bool, object]] = [(arguments, (), False, None)]
        for value, path, is_shared, owner in pending:  # which grows, breadth first
            if id(value) in self._holders or id(value) in self._arrays:
                continue
            if trees.is_sparse(value):  # an array too, in which no write can be told
                self._has_sparse = True
                continue
            if is_array(value):
                self._arrays[id(value)] = value, path, version(value)
                continue
            # A shared object that is no node is the function's own, as if it closed over that.
            is_shared = is_shared or id(value) in shared
            if is_shared and not nodes.is_node(value):
                continue
            if (contents := self._read(value)) is not None:
                self._holders[id(value)] = _HolderCopy(value, path, contents, is_shared, owner)
                pending += [
                    (each, (*path, key), is_shared, value)
                    for key, each in contents.items()
                    if type(each) not in SCALARS and key is not CLASS
                ]

    def outcome(self, result: Tree, *, keeps_identity: bool = True) -> Tree:
        """An `Edited`, or the result itself if the function left its arguments as they were.

        With `keeps_identity`, an argument's container that the function returns is to be the
        caller's own. One that holds an array which was written in place is returned as a copy.
        """
        changes, values, replaced = self._changes()
        if not changes and (not keeps_identity or type(result) in nodes.ATOMS):
            return result
        is_reference = functools.cache(self._is_intact)

        def stops_at(node: object) -> bool:
            return id(node) in self._holders and is_reference(id(node))

        leaves, structure = trees.flatten(
            [*values, result], refused=None, is_leaf=stops_at, opens_sparse=True
        )
        if not changes and not any(map(stops_at, leaves)):
            return result
        in_edits = len(leaves) - structure.children[-1].num_leaves
        before = _by_path(replaced)
        sources: list[_Output | Path] = []
        outputs: list[TreeLeaf] = []
        positions: dict[int, int] = {}  # of the new arrays, each of which travels once
        for index, (leaf, path) in enumerate(zip(leaves, structure.paths(), strict=True)):
            if stops_at(leaf):
                sources.append(self._holders[id(leaf)].path)
            elif index < in_edits and id(leaf) in self._arrays and self._is_unwritten(leaf):
                sources.append(self._arrays[id(leaf)][1])
            else:
                position = len(outputs)
                if index < in_edits and is_array(leaf):
                    position = positions.setdefault(id(leaf), position)
                if position == len(outputs):
                    outputs.append(leaf)
                old: TreeLeaf = before.get(path)
                alike = is_array(leaf) and is_array(old) and _dtype(leaf) == _dtype(old)
                sources.append(_Output(position, alike))
        return Edited(_EditPlan(changes, structure, sources), outputs)

    def _changes(self) -> tuple[list[_Edit], list[list[Tree]], list[list[Tree]]]:
        """Each change, with the values that it assigns and the values that those replace."""
        found = []
        for each in self._holders.values():
            now = None if type(each.value) is tuple else self._read.stored(each.value)
            if now is None or _hold_the_same(each.contents, now):
                continue
            if (change := _difference(each, now)) is not None:
                found.append((each, now, change))
        if not found:
            return [], [], []
        # A change to a shared object has reached the caller already. But if the function has left
        # arrays of its own there, all such changes are undone, to be made again with the host's.
        left = [now[key] for each, now, x in found if each.is_shared for key in x.assigned]
        if nodes.find(left, is_array) is None:
            found = [each for each in found if not each[0].is_shared]
        for each, now, _ in found:
            if each.is_shared:
                objects.write(each.value, now, each.contents)
        return (
            [change for _, _, change in found],
            [[now[key] for key in change.assigned] for _, now, change in found],
            [[each.contents.get(key) for key in change.assigned] for each, _, change in found],
        )

    def _is_unwritten(self, array: Array) -> bool:
        before = self._arrays[id(array)][2]
        return before is not None and self._version(array) == before

    def _is_intact(self, key: int) -> bool:
        """Whether the caller's container, once it is edited, will hold all that this copy holds."""
        holder = self._holders[key]
        if issubclass(type(holder.value), tuple):
            return False

        if self._has_sparse and any(sparse.places(_flattened(holder.value)[1])):
            return False

        def is_written(array: Array) -> bool:
            return id(array) in self._arrays and not self._is_unwritten(array)

        return nodes.find(holder.value, is_written) is None


def are_possible(structure: Structure, leaves: Collection[TreeLeaf]) -> bool:
    """Whether `(args, kwargs)` has any container or object among the arguments."""
    args, kwargs, *_ = structure.children
    is_flat = all(each is LEAF for each in (*args.children, *kwargs.children))
    return not (is_flat and nodes.ATOMS.issuperset(map(type, leaves)))


def are_among(leaves: Collection[TreeLeaf]) -> bool:
    """Whether these are the leaves of an outcome that changes an argument."""
    return any(type(each) is _EditPlan and each.changes for each in leaves)


def apply(outcome: Tree, arguments: Tree, settle: Settle) -> Tree:
    """The function's result, once its changes are made to the caller's `(args, kwargs)`."""
    if type(outcome) is not Edited:
        return outcome
    plan, read = outcome.plan, _Reader()

    @functools.cache
    def at(path: Path) -> tuple[object, Contents]:
        value = arguments
        if path:
            if path[-1] not in (contents := at(path[:-1])[1]):
                raise BridgeTypeError(
                    f"The function changed its copy of an argument at {_spelt(path)}, a place that "
                    "the argument itself lacks. Return the new value, and assign it in the caller."
                )
            value = contents[path[-1]]
        return value, (None if is_array(value) else read(value)) or {}

    # Everything is looked up and checked first, so that an error leaves the arguments unchanged.
    targets = [at(change.path) for change in plan.changes]
    for adapter in registry.in_use():
        for holder, _ in targets if adapter.pytrees is not None else ():
            adapter.pytrees.check_writable(holder)  # type: ignore[union-attr]
    pairs = list(zip(targets, plan.changes, strict=True))
    before = _by_path([[old.get(key) for key in change.assigned] for (_, old), change in pairs])
    settled: dict[int, TreeLeaf] = {}

    def leaf_from(source: _Output | Path, path: Path) -> TreeLeaf:
        if type(source) is not _Output:
            return at(source)[0]
        if source.position not in settled:
            new, old = outcome.leaves[source.position], before.get(path)
            replaces = is_array(new) and is_array(old)
            settled[source.position] = settle(new, old, source.keeps_dtype) if replaces else new
        return settled[source.position]

    *values, result = plan.structure.unflatten(map(leaf_from, plan.sources, plan.structure.paths()))
    for ((holder, old), change), assigned in zip(pairs, values, strict=True):
        new = {key: each for key, each in old.items() if key not in change.removed}
        new.update(zip(change.assigned, assigned, strict=True))
        first = {key: new[key] for key in change.order or () if key in new}
        objects.write(holder, old, first | new)
    return result


class _Reader:
    """What a container or an object holds, or None for code and for what holds nothing."""

    def __init__(self) -> None:
        self.stored = objects.Reach(()).contents

    def __call__(self, value: object) -> Contents | None:
        if type(value) is dict:
            return value.copy()
        if isinstance(value, nodes.CODE) and not nodes.is_node(value):
            return None
        if (contents := self.stored(value)) is not None or not nodes.is_node(value):
            return contents
        parts = nodes.take_apart(value)  # of a node that is written in C, as a mapping proxy is
        return dict(zip(parts.steps, parts.children, strict=True))


def _hold_the_same(old: Contents, now: Contents) -> bool:
    return all(map(operator.is_, old.values(), now.values())) and list(old) == list(now)


def _difference(watched: _HolderCopy, now: Contents) -> _Edit | None:
    old = watched.contents
    keys = objects.differences(old, now)
    if keys and watched.path[-1:] == (DICT,):  # what it has cached is computed again when needed
        cached = [key for key in keys if key not in old and nodes.is_cached(watched.owner, key)]
        now = {key: each for key, each in now.items() if key not in cached}
    # A number or a string that was replaced by an equal one is as it was.
    keys = [key for key in keys if not _is_same_scalar(old.get(key, now), now.get(key, old))]
    assigned = tuple(key for key in keys if key in now)
    removed = tuple(key for key in keys if key in old and key not in now)
    implied = [key for key in old | now if key in now]
    order = None if implied == list(now) else tuple(now)
    return _Edit(watched.path, assigned, removed, order) if assigned or removed or order else None


def _is_same_scalar(old: object, new: object) -> bool:
    return type(old) is type(new) and type(old) in SCALARS and repr(old) == repr(new)


def _flattened(tree: Tree) -> trees.Flattened:
    return trees.flatten(tree, refused=None, ties=False, opens_sparse=True)


def _by_path(tree: Tree) -> dict[Path, TreeLeaf]:
    leaves, structure = _flattened(tree)
    return dict(zip(structure.paths(), leaves, strict=True))


def _spelt(path: Path) -> str:
    """A path from `(args, kwargs)` as Python spells it, such as `args[0].position`."""
    steps = "".join(
        f".{step}" if previous == DICT else trees.spelt([step])
        for previous, step in itertools.pairwise(path)
        if step != DICT
    )
    return ("args", "kwargs")[path[0] == 1] + steps


def _dtype(array: TreeLeaf) -> str:
    owner = adapter_of(array)
    return str(array.dtype if owner is None else owner.native_dtype_of(array))

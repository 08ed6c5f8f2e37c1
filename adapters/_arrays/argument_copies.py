"""Finding what a wrapped function changed in its copy of the arguments.

The function works on a rebuilt copy of the caller's containers and objects, which are called
*holders* here. `ArgumentsCopy` lists what each holds before the call, compares afterwards, and
packs the differences with the function's result. `edits.py` applies them to the caller's holders.
"""

import functools
import operator
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from gradbridge.adapters._arrays import edits, instances, nodes, objects, sparse, trees
from gradbridge.adapters._arrays.edits import Edit, Edited, EditPlan, NewLeaf
from gradbridge.adapters._arrays.leaf_kinds import CONTAINERS, LEAF_CLASSES, is_array, is_sparse
from gradbridge.adapters._arrays.objects import CLASS, DICT, SCALARS, Contents
from gradbridge.adapters._arrays.structures import LEAF, Path, Structure
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf

# Gives a value that changes when the array is written in place, or None if the library has none.
Version = Callable[[Array], Hashable]


class _HolderBefore(NamedTuple):
    """A container or an object among the arguments, with its contents before the call."""

    value: object
    path: Path
    contents: Contents
    is_shared: bool  # the copy of the arguments has the caller's own object here
    owner: object  # the holder in which it was found


class ArgumentsCopy:
    """A function's copy of its arguments, as it was before the call.

    Args:
        arguments: The copy, `(args, kwargs)`.
        leaves: The leaves that it was rebuilt from. The objects among them are the caller's own.
        version: Tells the arrays that the function wrote in place from those that it only moved.
    """

    def __init__(self, arguments: Tree, leaves: Collection[TreeLeaf], version: Version) -> None:
        self._version, self._read = version, edits.ContentsReader()
        self._holders: dict[int, _HolderBefore] = {}
        self._arrays: dict[int, tuple[Array, Path, Hashable]] = {}
        self._has_sparse, shared = False, set(map(id, leaves))
        pending: list[tuple[object, Path, bool, object]] = [(arguments, (), False, None)]
        for value, path, is_shared, owner in pending:  # which grows, breadth first
            if id(value) in self._holders or id(value) in self._arrays:
                continue
            if type(value) not in CONTAINERS:
                if is_sparse(value):  # which has no version
                    self._has_sparse = True
                    continue
                if is_array(value):
                    self._arrays[id(value)] = value, path, version(value)
                    continue
            # A shared object that is no node counts as state, as if the function closed over it.
            is_shared = is_shared or id(value) in shared
            if is_shared and not nodes.is_node(value):
                continue
            if (contents := self._read(value)) is not None:
                self._holders[id(value)] = _HolderBefore(value, path, contents, is_shared, owner)
                pending += [
                    (each, (*path, key), is_shared, value)
                    for key, each in contents.items()
                    if type(each) not in SCALARS and key is not CLASS
                ]

    def outcome(self, result: Tree, *, keeps_identity: bool = True) -> Tree:
        """An `Edited`, or the result itself if the function left its arguments as they were.

        With `keeps_identity`, a holder that the function returns becomes the caller's own again,
        unless an array in it was written in place. The write would then be lost, so it is copied.
        """
        changes, values, replaced = self._changes()
        if not changes and (not keeps_identity or self._is_all_new(result)):
            return result
        can_be_the_callers = functools.cache(self._can_be_the_callers)

        def is_the_callers(node: object) -> bool:
            return id(node) in self._holders and can_be_the_callers(id(node))

        leaves, structure = trees.flatten(
            [*values, result], refused=None, is_leaf=is_the_callers, opens_sparse=True
        )
        if not changes and not any(map(is_the_callers, leaves)):
            return result
        in_edits = len(leaves) - structure.children[-1].num_leaves  # the result's leaves come last
        before = edits.leaves_by_path(replaced)
        sources: list[NewLeaf | Path] = []
        outputs: list[TreeLeaf] = []
        positions: dict[int, int] = {}  # of the new arrays, each of which travels once
        for index, (leaf, path) in enumerate(zip(leaves, structure.paths(), strict=True)):
            if is_the_callers(leaf):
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
                sources.append(NewLeaf(position, alike))
        return Edited(EditPlan(changes, structure, sources), outputs)

    def _is_all_new(self, result: Tree) -> bool:
        """Whether the result is a leaf, or a flat container of leaves that is no argument's."""
        if type(result) not in CONTAINERS:
            return type(result) in LEAF_CLASSES
        items = result.values() if type(result) is dict else result
        return id(result) not in self._holders and LEAF_CLASSES.issuperset(map(type, items))

    def _changes(self) -> tuple[list[Edit], list[list[Tree]], list[list[Tree]]]:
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
        # A change to a shared holder has reached the caller already. But if the function has left
        # the guest's arrays in one, those changes are undone, to be made again with the host's.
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

    def _can_be_the_callers(self, key: int) -> bool:
        """Whether the caller's container, once it is edited, will hold all that this copy holds."""
        holder = self._holders[key]
        if issubclass(type(holder.value), tuple):
            return False
        if self._has_sparse and any(sparse.arrays_in(edits.flatten_untied(holder.value)[1])):
            return False

        def is_written(array: Array) -> bool:
            return id(array) in self._arrays and not self._is_unwritten(array)

        return nodes.find(holder.value, is_written) is None


def can_be_edited(structure: Structure, leaves: Collection[TreeLeaf]) -> bool:
    """Whether `(args, kwargs)` has any container or object among the arguments."""
    args, kwargs, *_ = structure.children
    is_flat = all(each is LEAF for each in (*args.children, *kwargs.children))
    return not (is_flat and LEAF_CLASSES.issuperset(map(type, leaves)))


def _hold_the_same(old: Contents, now: Contents) -> bool:
    return all(map(operator.is_, old.values(), now.values())) and list(old) == list(now)


def _difference(holder: _HolderBefore, now: Contents) -> Edit | None:
    """The edit that gives the holder these contents, or None if none is needed."""
    old = holder.contents
    keys = objects.differences(old, now)
    if keys and holder.path[-1:] == (DICT,):  # a new cached property is no edit
        cached = [key for key in keys if key not in old and instances.is_cached(holder.owner, key)]
        now = {key: each for key, each in now.items() if key not in cached}
    # A number or a string that was replaced by an equal one is as it was.
    keys = [key for key in keys if not _is_same_scalar(old.get(key, now), now.get(key, old))]
    assigned = tuple(key for key in keys if key in now)
    removed = tuple(key for key in keys if key in old and key not in now)
    implied = [key for key in old | now if key in now]
    order = None if implied == list(now) else tuple(now)
    return Edit(holder.path, assigned, removed, order) if assigned or removed or order else None


def _is_same_scalar(old: object, new: object) -> bool:
    return type(old) is type(new) and type(old) in SCALARS and repr(old) == repr(new)


def _dtype(array: TreeLeaf) -> str:
    owner = adapter_of(array)
    return str(array.dtype if owner is None else owner.native_dtype_of(array))

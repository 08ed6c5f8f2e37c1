"""A module's state as `apply` takes and returns it: all that its forward changes, by name.

A name such as `cell.hidden` stands for what is assigned to that attribute or item. With `[:]` after
it, it stands for the contents of a tensor or a container that was changed in place.
"""

import collections
import itertools
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from gradbridge.adapters._arrays import nodes, objects, trees
from gradbridge.adapters._arrays.objects import ABSENT, Contents, Reach
from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._contract.models import Attribute, NodeParts, Number, State, Text
from gradbridge.adapters._contract.types import Tree, TreeLeaf
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.module_copies import (
    HOOKS,
    ModuleCopy,
    Template,
    WatchedContainer,
    dotted,
)
from gradbridge.adapters._torch.module_overlaps import Tensors
from gradbridge.adapters._torch.module_ties import Ties
from gradbridge.adapters._torch.module_views import with_strides_of
from gradbridge.adapters._torch.parameters import has_same_values, is_inexact, versions

IN_PLACE = "[:]"
_DEFAULT_REMEDY = "Keep state in tensors, numbers and strings, and use torch's default generator."
_VALUE_TYPES = (*objects.SCALARS, torch.device, torch.dtype)  # compared by value, not identity


class StatefulCopy(ModuleCopy):
    """A copy of a module that starts from some state, and reports the state that it ends with.

    `params` must be in the order of the template's.
    """

    def __init__(
        self, template: Template, params: State, state: State, swaps: dict[int, Any]
    ) -> None:
        self._params, self._given, self.ties = params, state, Ties(state)
        rest = dict(self.ties.values)
        # Each of the template's buffers and plain tensors, by the name that its values go under.
        own: Tensors = {}
        for name, buffer in template.buffers.items():
            # After an assignment, the buffer's old tensor may live on under its other names.
            was_assigned = name + IN_PLACE in state or not torch.is_tensor(state[name])
            own[name + IN_PLACE if was_assigned else name] = buffer
        own |= {template.paths[id(x)] + IN_PLACE: x for x in template.plain_tensors}
        clones = {}
        for name, tensor in own.items():
            given = rest.pop(name, tensor)
            if name.removesuffix(IN_PLACE) in template.bases:
                given = with_strides_of(tensor, given)
            clones[name] = _clone_like(given, tensor)
        assigned = {name: _unpacked(value) for name, value in rest.items()}
        names = {id(x): name for name, x in own.items()} if template.overlaps else {}
        initial = {names[id(x)]: placement for x, placement in template.overlaps}
        clones, assigned = self.ties.restore(clones, assigned, initial)
        tensors = swaps | dict(
            zip(map(id, template.parameters.values()), params.values(), strict=True)
        )
        tensors |= {id(own[name]): each for name, each in clones.items()}
        # What each buffer is before any assignment.
        self._originals = {name: tensors[id(x)] for name, x in template.buffers.items()}
        # Each plain tensor, with its values and its version at the start.
        self._plain_tensors = {
            name: (x, x.detach().clone() if name in self.ties.placed else own[name], versions([x]))
            for name, x in clones.items()
            if name.removesuffix(IN_PLACE) not in template.buffers
        }
        super().__init__(template, tensors)
        for name, value in assigned.items():
            self._restore(name, value)

    def _restore(self, name: str, value: Tree) -> None:
        """Put back an attribute, an item or a container's contents that an earlier call changed."""
        path, _, step = name.rpartition(".")
        if name.endswith(IN_PLACE):
            if (container := self.holders.get(name.removesuffix(IN_PLACE))) is not None:
                now = self.contents(container)
                slots = {key: x for key, x in now.items() if type(key) is Attribute}
                items = dict(value if isinstance(value, dict) else enumerate(value))
                return objects.write(container.holder, now, slots | items)
        elif path in self.parts:
            own = vars(self.parts[path])
            if not (step in own["_parameters"] or step in own["_modules"]):
                (own["_buffers"] if step in own["_buffers"] else own)[step] = value
                return None
        elif (container := self.holders.get(path)) is not None:
            now = self.contents(container)
            keys = {dotted("", x): x for x in now if _has_own_name(container, x)}
            if step in keys or isinstance(container.holder, dict):
                return objects.write(container.holder, now, now | {keys.get(step, step): value})
        raise BridgeValueError(
            f"The buffers have the unknown name {name!r}. Pass those that wrap_module or the last "
            "call of apply returned."
        )

    def state(self) -> State:
        """The state now. It has every name that was given, unless forward deleted that."""
        for saved in self.template.saved:
            if not saved.is_current():
                saved.roll_back()
                raise self._cannot_carry(f"changed a {type(saved.value).__name__}")
        found: State = {}
        own: Tensors = {}  # the template's tensors that the module still holds
        assigned: State = {}
        for name, original in self._originals.items():
            path, _, step = name.rpartition(".")
            if (now := vars(self.parts[path])["_buffers"].get(step)) is original:
                found[name] = own[name] = now
                continue
            assigned[name] = now
            if name in self.template.aliased:
                found[name + IN_PLACE] = own[name + IN_PLACE] = original
        containers = list(self.changed_containers())
        changes = dict(each for container in containers for each in self._changes(container))
        if any(container.kind in HOOKS for container in containers):
            changes = self._without_hook_flags(containers, changes)
        assigned |= changes
        for name, (clone, start, version) in self._plain_tensors.items():
            if name in self._given or versions([clone]) != version or not _is_equal(start, clone):
                found[name] = clone
            if not (assigned and self._was_replaced(name, assigned)):
                own[name] = clone
        packed = {name: self._packed(name, value) for name, value in assigned.items()}
        self._refuse_shared_containers(assigned)
        return found | packed | self.ties.placements(own, packed)

    def _was_replaced(self, name: str, assigned: State) -> bool:
        """Whether something else now stands at the only place of this plain tensor."""
        paths = itertools.accumulate(name.removesuffix(IN_PLACE).split("."), dotted)
        is_replaced = any(path in assigned or path + IN_PLACE in assigned for path in paths)
        return is_replaced and name.removesuffix(IN_PLACE) not in self.template.at_several_places

    def _refuse_shared_containers(self, assigned: State) -> None:
        """Raise if one new list, dict or object stands at two places, as it would return as two."""
        seen: dict[int, object] = {}
        for name, value in assigned.items():
            opened: list[tuple[Tree, NodeParts]] = []
            trees.flatten(value, refused=None, ties=False, opened=opened)
            for node in (node for node, _ in opened if not isinstance(node, tuple)):
                if id(node) in seen:
                    what = f"left a {type(node).__name__} both in {name} and at another place"
                    raise self._cannot_carry(what, "Give each place a copy of its own.")
                seen[id(node)] = node

    def _changes(self, container: WatchedContainer) -> Iterator[tuple[str, object]]:
        """A container's entries that are state: those that this call or an earlier one changed."""
        if container.kind in HOOKS:
            return
        before, now = container.before, self.contents(container)
        keys = [
            key
            for key in before | now
            if not _is_same(before.get(key, ABSENT), now.get(key, ABSENT))
            or (_has_own_name(container, key) and dotted(container.path, key) in self._given)
        ]
        if container.kind:
            keys = self._changed_attributes(container, keys, now)
        elif container.path + IN_PLACE in self._given or not all(
            key in now and _has_own_name(container, key) for key in keys
        ):
            items = {key: x for key, x in now.items() if type(key) is not Attribute}
            # JAX would sort a plain dict's keys, and the module may depend on their order.
            is_dict = isinstance(container.holder, dict)
            whole = collections.OrderedDict(items) if is_dict else list(items.values())
            yield container.path + IN_PLACE, whole
            keys = [key for key in keys if type(key) is Attribute]
        yield from ((dotted(container.path, key), now.get(key, ABSENT)) for key in keys)

    def _changed_attributes(
        self, container: WatchedContainer, keys: list[Any], now: Contents
    ) -> list[Hashable]:
        """The changed attributes of a module that must join `buffers`.

        Registered buffers are there already, and a weight that a hook recomputes is no state.
        Raises for a change that `buffers` cannot express.
        """
        for key in keys:
            name = dotted(container.path, key)
            if container.kind not in ("__dict__", "_buffers"):
                raise self._cannot_carry(
                    f"set its parameter or submodule {name}", "Set it in __init__."
                )
            if key not in now:
                raise self._cannot_carry(f"deleted {name}", "Set it to None.")
            if container.kind == "_buffers" and key not in container.before:
                raise self._cannot_carry(f"added the buffer {name}", "Register it in __init__.")
        recomputed = private.recomputing_hooks(self.parts[container.path])
        buffers = self.template.buffers
        return [x for x in keys if x not in recomputed and dotted(container.path, x) not in buffers]

    def _without_hook_flags(self, containers: list[WatchedContainer], changes: State) -> State:
        """The changes, less the flag by which a forward notes that it has installed its hooks.

        Hugging Face's models do that. A hook is no array, so each call installs them again.
        """
        new = {name: x for name, x in changes.items() if name not in self._given}
        hooks = [container for container in containers if container.kind in HOOKS]
        only_added = all(
            container.before.items() <= container.holder.items() for container in hooks
        )
        if not (only_added and new and all(each is True for each in new.values())):
            where = hooks[0].path or "itself"
            raise self._cannot_carry(f"changed the hooks of {where}", "Register hooks in __init__.")
        return {name: x for name, x in changes.items() if name not in new}

    def _packed(self, name: str, value: Tree) -> Tree:
        """The value as a tree of tensors, from which `_unpacked` makes it again."""

        def packed(leaf: TreeLeaf) -> TreeLeaf:
            if type(leaf) in (bool, int, float):
                return Number(torch.tensor(Number.encoded(leaf)))
            if type(leaf) is str:
                return Text({leaf: None})
            if leaf is not None and not torch.is_tensor(leaf):
                raise self._cannot_carry(f"put a {type(leaf).__name__} in {name}")
            return leaf

        if type(value) not in (bool, int, float) and value is not None:
            own = [*self.parts.values(), *(container.holder for container in self.holders.values())]
            stops = set(map(id, own))
            leaves = Reach([[value]], is_leaf=lambda x: id(x) in stops or callable(x)).leaves
            if not stops.isdisjoint(leaves):
                raise self._cannot_carry(f"made {name} refer to another part of itself")
            bases = {id(private.base(x)) for x in leaves.values() if torch.is_tensor(x)}
            if not bases.isdisjoint(id(private.base(x)) for x in self._params.values()):
                raise self._cannot_carry(f"put a parameter or a view of one in {name}")
            nodes.register_result_classes(value, None)
        return trees.map_leaves(packed, tuple(value) if type(value) is torch.Size else value)

    def refuse_written(self, guarded: Iterable[str]) -> None:
        """Raise for any of these tensors, whose write another should have seen."""
        for name in guarded:
            what = f"wrote to {name}, whose memory is shared under another dtype or layout,"
            raise self._cannot_carry(what, "Give it memory of its own, with clone().")

    def _cannot_carry(self, what: str, remedy: str = _DEFAULT_REMEDY) -> BridgeRuntimeError:
        """The error for a change that `apply` cannot return."""
        return BridgeRuntimeError(
            f"{type(self.module).__name__} {what} in its forward. That cannot be returned in "
            f"buffers, so the next call of apply would not see it. {remedy} If only the first call "
            "does so, make that call before wrapping the module."
        )


def _clone_like(given: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """A copy that the module may update in place. A host may have changed an integer's width."""
    return given.clone() if is_inexact(given) else given.to(own.dtype, copy=True)


def _unpacked(value: Tree) -> Tree:
    def unpacked(leaf: TreeLeaf) -> TreeLeaf:
        if _is_packed(leaf):
            return leaf.item()
        return leaf.clone() if torch.is_tensor(leaf) else leaf

    return trees.map_leaves(unpacked, value, refused=None, is_leaf=_is_packed)


def _is_packed(value: object) -> bool:
    return type(value) in (Number, Text)


def _has_own_name(container: WatchedContainer, key: Hashable) -> bool:
    """Whether a dotted name can lead to this entry."""
    if type(key) is str:
        return "." not in key
    is_sequence = isinstance(container.holder, list | collections.deque)
    return type(key) is Attribute or (is_sequence and key in container.before)


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    # torch's recurrent layers rebuild their lists of weights and of weak references in each call,
    # which is no change of state.
    if type(old) in (list, tuple, torch.Size):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return type(old) is weakref.ref or (type(old) in _VALUE_TYPES and old == new)


def _is_equal(own: torch.Tensor, clone: torch.Tensor) -> bool:
    """Compare values, as a write through `.data` or by BatchNorm's kernel leaves no other trace."""
    return own.layout is not torch.strided or own.is_meta or has_same_values(own, clone)

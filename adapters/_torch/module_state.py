"""A module's state as `apply` takes and returns it: all that its forward changes, by name.

A name such as `cell.hidden` stands for what is assigned to that attribute or item. With `[:]` after
it, it stands for the contents of a tensor or a container that was changed in place.
"""

import collections
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from gradbridge.adapters._arrays import nodes, objects, trees
from gradbridge.adapters._arrays.objects import ABSENT, Contents, Reach
from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeValueError
from gradbridge.adapters._contract.models import Attribute, Number, State
from gradbridge.adapters._contract.types import Tree, TreeLeaf
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.module_copies import (
    HOOKS,
    ModuleCopy,
    Table,
    Template,
    dotted,
)
from gradbridge.adapters._torch.parameters import versions

IN_PLACE = "[:]"
_KEEP = "Keep state in tensors and numbers, and draw from torch's default generator."
_VALUES = (*objects.SCALARS, torch.device, torch.dtype)  # of which equal ones are the same


class StatefulCopy(ModuleCopy):
    """A copy of a module that starts from some state, and reports the state that it ends with."""

    def __init__(
        self, template: Template, params: State, state: State, swaps: dict[int, Any]
    ) -> None:
        self._params, self._given = params, state
        tensors = swaps | {id(template.parameters[name]): each for name, each in params.items()}
        rest = dict(state)
        self._originals: dict[str, torch.Tensor] = {}  # what each buffer is before any assignment
        for name, own in template.buffers.items():
            is_detached = name + IN_PLACE in state or not torch.is_tensor(state[name])
            given = rest.pop(name + IN_PLACE, own) if is_detached else rest.pop(name)
            tensors[id(own)] = self._originals[name] = _clone_like(given, own)
        self._constants: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        for own in template.constants:
            name = template.paths[id(own)] + IN_PLACE
            tensors[id(own)] = _clone_like(rest.pop(name, own), own)
            self._constants[name] = own, tensors[id(own)]
        super().__init__(template, tensors)
        for name, value in rest.items():
            self._restore(name, _unpacked(value))

    def _restore(self, name: str, value: Tree) -> None:
        path, _, step = name.rpartition(".")
        if name.endswith(IN_PLACE):
            if (table := self.holders.get(name.removesuffix(IN_PLACE))) is not None:
                now = self.contents(table)
                slots = {key: x for key, x in now.items() if type(key) is Attribute}
                items = dict(value if isinstance(value, dict) else enumerate(value))
                return objects.write(table.holder, now, slots | items)
        elif path in self.parts:
            own = vars(self.parts[path])
            if not (step in own["_parameters"] or step in own["_modules"]):
                (own["_buffers"] if step in own["_buffers"] else own)[step] = value
                return None
        elif (table := self.holders.get(path)) is not None:
            now = self.contents(table)
            keys = {dotted("", x): x for x in now if _has_own_name(table, x)}
            if step in keys or isinstance(table.holder, dict):
                return objects.write(table.holder, now, now | {keys.get(step, step): value})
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
        for name, original in self._originals.items():
            path, _, step = name.rpartition(".")
            found[name] = now = vars(self.parts[path])["_buffers"].get(step)
            if now is not original:
                found[name] = self._packed(name, now)
                if name in self.template.aliased:
                    found[name + IN_PLACE] = original
        for name, (own, clone) in self._constants.items():
            if name in self._given or any(versions([clone])) or not _is_equal(own, clone):
                self._refuse_shared_memory(name, own)
                found[name] = clone
        tables = list(self.changed_tables())
        changes = dict(each for table in tables for each in self._changes(table))
        if any(table.kind in HOOKS for table in tables):
            changes = self._without_installation(tables, changes)
        return found | {name: self._packed(name, value) for name, value in changes.items()}

    def _changes(self, table: Table) -> Iterator[tuple[str, object]]:
        """The names and values of what a holder has that the template lacks, or was given."""
        if table.kind in HOOKS:
            return
        before, now = table.before, self.contents(table)
        keys = [
            key
            for key in before | now
            if not _is_same(before.get(key, ABSENT), now.get(key, ABSENT))
            or (_has_own_name(table, key) and dotted(table.path, key) in self._given)
        ]
        if table.kind:
            keys = self._carried_in_module(table, keys, now)
        elif table.path + IN_PLACE in self._given or not all(
            key in now and _has_own_name(table, key) for key in keys
        ):
            items = {key: x for key, x in now.items() if type(key) is not Attribute}
            # JAX sorts a plain dict.
            is_dict = isinstance(table.holder, dict)
            whole = collections.OrderedDict(items) if is_dict else list(items.values())
            yield table.path + IN_PLACE, whole
            keys = [key for key in keys if type(key) is Attribute]
        yield from ((dotted(table.path, key), now.get(key, ABSENT)) for key in keys)

    def _carried_in_module(self, table: Table, keys: list[Any], now: Contents) -> list[Hashable]:
        """Those of the changed keys in one of a module's own dicts that need a name of theirs."""
        for key in keys:
            name = dotted(table.path, key)
            if table.kind not in ("__dict__", "_buffers"):
                raise self._cannot_carry(f"set its parameter or submodule {name}", "Set it in")
            if key not in now:
                raise self._cannot_carry(f"deleted {name}", "Set it to None, or leave it out of")
            if table.kind == "_buffers" and key not in table.before:
                raise self._cannot_carry(f"added the buffer {name}", "Register it, as None, in")
        recomputed = private.recomputing_hooks(self.parts[table.path])
        buffers = self.template.buffers
        return [x for x in keys if x not in recomputed and dotted(table.path, x) not in buffers]

    def _without_installation(self, tables: list[Table], changes: State) -> State:
        """The changes, less the flag by which a forward notes that it has installed its hooks.

        Hugging Face's models do that. A hook is no array, so each call installs them again.
        """
        new = {name: x for name, x in changes.items() if name not in self._given}
        hooks = [table for table in tables if table.kind in HOOKS]
        only_added = all(table.before.items() <= table.holder.items() for table in hooks)
        if not (only_added and new and all(each is True for each in new.values())):
            where = hooks[0].path or "itself"
            raise self._cannot_carry(f"changed the hooks of {where}", "Register hooks in")
        return {name: x for name, x in changes.items() if name not in new}

    def _packed(self, name: str, value: Tree) -> Tree:
        """The value as a tree of tensors, from which `_unpacked` makes it again."""

        def packed(leaf: TreeLeaf) -> TreeLeaf:
            if type(leaf) in (bool, int, float):
                return Number(torch.tensor(Number.encoded(leaf)))
            if leaf is not None and not torch.is_tensor(leaf):
                raise self._cannot_carry(f"put a {type(leaf).__name__} in {name}")
            return leaf

        if type(value) not in (bool, int, float) and value is not None:
            own = [*self.parts.values(), *(table.holder for table in self.holders.values())]
            stops = set(map(id, own))
            leaves = Reach([[value]], is_leaf=lambda x: id(x) in stops or callable(x)).leaves
            if not stops.isdisjoint(leaves):
                raise self._cannot_carry(f"made {name} refer to another part of itself")
            bases = {id(private.base(x)) for x in leaves.values() if torch.is_tensor(x)}
            if not bases.isdisjoint(id(private.base(x)) for x in self._params.values()):
                raise self._cannot_carry(f"put a parameter or a view of one in {name}")
            nodes.register_result_classes(value, None)
        return trees.map_leaves(packed, tuple(value) if type(value) is torch.Size else value)

    def _refuse_shared_memory(self, name: str, written: torch.Tensor) -> None:
        """Clones do not share the memory that their originals do."""
        others = (x for x in self.template.constants if x is not written and private.has_storage(x))
        if private.has_storage(written) and any(
            x.untyped_storage() is written.untyped_storage() for x in others
        ):
            what = f"wrote to {name}, whose memory another attribute shares,"
            raise self._cannot_carry(what, "Register it as a buffer in")

    def _cannot_carry(self, what: str, remedy: str = "") -> BridgeRuntimeError:
        remedy = f"{remedy} __init__." if remedy else _KEEP
        return BridgeRuntimeError(
            f"{type(self.module).__name__} {what} in its forward. That cannot be returned in "
            f"buffers, so the next call of apply would not see it. {remedy} If only the first call "
            "does so, make that call before wrapping the module."
        )


def _clone_like(given: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """A copy that the module may update in place. A host may have changed an integer's width."""
    return given.clone() if is_inexact(given) else given.to(own.dtype, copy=True)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _unpacked(value: Tree) -> Tree:
    def unpacked(leaf: TreeLeaf) -> TreeLeaf:
        if type(leaf) is Number:
            return leaf.item()
        return leaf.clone() if torch.is_tensor(leaf) else leaf

    return trees.map_leaves(unpacked, value, refused=None, is_leaf=lambda x: type(x) is Number)


def _has_own_name(table: Table, key: Hashable) -> bool:
    """Whether a dotted name can lead to this entry."""
    if type(key) is str:
        return "." not in key
    is_sequence = isinstance(table.holder, list | collections.deque)
    return type(key) is Attribute or (is_sequence and key in table.before)


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    # torch's recurrent layers list their weights anew, and their weak references to those.
    if type(old) in (list, tuple, torch.Size):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return type(old) is weakref.ref or (type(old) in _VALUES and old == new)


def _is_equal(own: torch.Tensor, clone: torch.Tensor) -> bool:
    """Only the values show a write through `.data`, or by BatchNorm's kernel."""
    return own.layout is not torch.strided or own.is_meta or torch.equal(own, clone)

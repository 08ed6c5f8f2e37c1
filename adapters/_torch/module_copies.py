"""The shallow copy of a module that each run of `apply` gets, built around that run's tensors.

Swapping the tensors into one module would need a lock, since XLA runs calls side by side, and a
checkpointed layer would find the wrong ones there by the time of its backward.
"""

import collections
import copy
import gc
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.hooks import RemovableHandle

from gradbridge.adapters._arrays.objects import (
    CLASS,
    DICT,
    PARTS,
    Contents,
    Reach,
    differences,
    is_code,
)
from gradbridge.adapters._calls import saved_values
from gradbridge.adapters._calls.replicas import Replica
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.models import Attribute
from gradbridge.adapters._contract.types import Tree
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.audit import ONLY_READS
from gradbridge.adapters._torch.module_overlaps import Placement
from gradbridge.adapters._torch.module_views import View
from gradbridge.adapters._torch.parameters import ParameterTable, exhaust

_TORCH_ATTRIBUTES = frozenset(vars(torch.nn.Module()))  # the attributes that every module has
# The dicts of forward and backward hooks, and those of their options, such as `with_kwargs`.
HOOKS = sorted(
    x for x in _TORCH_ATTRIBUTES if x.startswith(("_forward", "_backward")) and "hooks" in x
)
_HOOK_OPTIONS = [name for name in HOOKS if not name.endswith("hooks")]
# A *table* is one of the dicts in which torch keeps a module's parameters, buffers, submodules or
# hooks. Each copy needs its own, of these classes.
_TABLES: dict[str, Callable[..., dict[Any, Any]]] = {
    **dict(zip(private.MODULE_MEMBERS, (ParameterTable, dict, dict), strict=True)),
    **dict.fromkeys(HOOKS, collections.OrderedDict),
}


class _ClosedTable(collections.OrderedDict[Hashable, object]):
    """Stands for every empty table of a copy whose forward is known to add no entry to any."""

    def __setitem__(self, key: Hashable, value: object) -> NoReturn:
        raise BridgeRuntimeError(
            "The module adds a hook, a layer or a tensor to itself in its forward, which it did "
            "not do when it was traced. Add that in __init__, or in every forward."
        )


_CLOSED_TABLES = dict.fromkeys(_TABLES, _ClosedTable())


class CopyPlan:
    """How all submodules are copied, as columns that a few loops in C run through.

    A copy's *dicts* are the `__dict__` of each submodule, and then each new table. Hook options are
    keyed by the hook's unique id, so all submodules that have none share one table of each kind.
    With `is_closed`, a copy has no empty table of its own, which spares most of its allocations.
    """

    def __init__(
        self, parts: Collection[torch.nn.Module], copied: Collection[int], *, is_closed: bool
    ) -> None:
        self._sources = sources = [each.__dict__ for each in parts]
        self._is_closed = is_closed
        tables = [
            (number, name)
            for number, source in enumerate(sources)
            for name in _TABLES
            if source[name] or not (is_closed or name in _HOOK_OPTIONS)
        ]
        # The tables with entries come first, so that the others can be checked all at once.
        tables.sort(key=lambda each: not sources[each[0]][each[1]])
        self._classes = [_TABLES[name] for _, name in tables]
        links = [(number, name, at) for at, (number, name) in enumerate(tables, len(sources))]
        filled = [sources[number][name] for number, name in tables if sources[number][name]]
        self.filled = slice(len(sources) + len(filled))  # the dicts that start with entries
        self.empty = slice(self.filled.stop, None)
        self.keys = list(itertools.chain(*sources, *filled))
        numbered = enumerate(filled, len(sources))
        entries = [(at, key, x) for at, table in numbered for key, x in table.items()]
        entries += [
            (at, name, x)
            for at, each in enumerate(sources)
            for name, x in each.items()
            if id(x) in copied
        ]
        # Each is the number of a dict, a key, and another dict's number or the template's value.
        self._links, self._entries = _columns(links), _columns(entries)

    def dicts(
        self, copy_of: Callable[[Sequence[object]], Iterable[object]]
    ) -> list[dict[Any, Any]]:
        """A copy's dicts. `copy_of` gives what takes the place of each of some objects."""
        shared = _CLOSED_TABLES if self._is_closed else {x: _TABLES[x]() for x in _HOOK_OPTIONS}
        dicts = list(map(operator.or_, self._sources, itertools.repeat(shared)))
        dicts += map(operator.call, self._classes)
        numbered = dicts.__getitem__
        holders, names, tables = self._links
        exhaust(map(operator.setitem, map(numbered, holders), names, map(numbered, tables)))
        holders, keys, values = self._entries
        exhaust(map(operator.setitem, map(numbered, holders), keys, copy_of(values)))
        return dicts


def _columns(rows: Sequence[tuple[int, Hashable, object]]) -> list[list[Any]]:
    return [[row[column] for row in rows] for column in range(3)]


class Template:
    """A module that never runs, and all that has to be known to copy it quickly.

    Args:
        module: The module.
        shared: Objects among its attributes that every copy shares.
        views: The tensors that are made anew from each copy's tensors.
        overlaps: The other tensors that share memory.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        shared: Sequence[object],
        views: Sequence[View],
        overlaps: Sequence[tuple[torch.Tensor, Placement]],
    ) -> None:
        self.module, self.shared, self.views, self.overlaps = module, shared, views, overlaps
        self.parts = dict(module.named_modules())
        rebuilt = {id(each.tensor) for each in views}
        self.parameters = {k: x for k, x in module.named_parameters() if id(x) not in rebuilt}
        named = rebuilt.union(map(id, self.parameters.values()))
        self.buffers = {k: x for k, x in module.named_buffers() if id(x) not in named}
        members = [*self.parts.values(), *self.parameters.values(), *self.buffers.values()]
        attributes = {path: attributes_of(part) for path, part in self.parts.items()}
        values = [each for found in attributes.values() for each in found.values()]
        self.reach = _copyable(values, members, shared)
        fixed = set(map(id, [*members, *shared, *(each.tensor for each in views)]))
        # The tensors that are neither parameters nor buffers. Each copy gets clones of them.
        self.plain_tensors: list[torch.Tensor] = [
            x
            for key, x in self.reach.leaves.items()
            if type(x) is torch.Tensor and key not in fixed
        ]
        # NumPy's arrays and random generators, which every copy shares and none may change.
        others = (x for x in self.reach.leaves.values() if not isinstance(x, torch.Tensor))
        self.saved = list(filter(None, (saved_values.save(x, thorough=True) for x in others)))
        self.mutable = [
            key
            for key, (holder, _) in self.reach.holders.items()
            if type(holder) not in PARTS and not isinstance(holder, tuple)
        ]
        self.paths = self._name_objects(attributes)
        copied = {*self.reach.holders, *self.reach.leaves, *fixed}
        self._open_plan = CopyPlan(self.parts.values(), copied, is_closed=False)
        self._closed_plan = CopyPlan(self.parts.values(), copied, is_closed=True)
        self.adds_hooks = False  # some forward has registered a hook, if only for a moment
        self.classes = list(map(type, self.parts.values()))
        slots = (x for part in self.parts.values() for x in vars(part)["_buffers"].values())
        uses = collections.Counter(map(id, slots))
        self.bases = {each.base for each in views}
        # The buffers whose tensor can also be reached by another way than its name.
        self.aliased = {
            name
            for name, x in self.buffers.items()
            if uses[id(x)] > 1
            or id(x) in self.reach.leaves
            or name in self.bases
            or any(x is each for each, _ in overlaps)
        }
        several = _at_several_places(values, self.reach)
        self.at_several_places = {path for key, path in self.paths.items() if key in several}

    def plan(self) -> CopyPlan:
        """The plan for a run that starts now. Only a trial can show that it will add nothing."""
        return self._closed_plan if ONLY_READS.get() and not self.adds_hooks else self._open_plan

    def _name_objects(self, attributes: Mapping[str, Mapping[str, object]]) -> dict[int, str]:
        """By `id`, a unique path such as `cell.counts` for each container and plain tensor."""
        wanted = {*self.reach.holders, *map(id, self.plain_tensors)}
        pending = collections.deque(
            (dotted(path, name), each)
            for path, found in attributes.items()
            for name, each in found.items()
        )
        paths: dict[int, str] = {}
        taken = {*self.parts, *self.buffers}
        while pending:
            path, value = pending.popleft()
            if id(value) not in wanted or id(value) in paths:
                continue
            holder = self.reach.holders.get(id(value))
            contents = {} if holder is None else holder.contents
            if DICT in contents and id(contents[DICT]) not in paths:
                # An object's attributes are in its dict, which therefore gets the plain path.
                pending.extendleft([(path, value), (path, contents[DICT])])
                if id(contents[DICT]) in wanted and contents[DICT] is not value:
                    continue
            pending += ((dotted(path, key), x) for key, x in contents.items() if key != CLASS)
            while path in taken:
                path += "'"
            paths[id(value)] = path
            taken.add(path)
        return paths


class WatchedContainer(NamedTuple):
    """A container in a copy, with its contents at the time when the copy was made."""

    path: str
    kind: str  # a table's name, "__dict__" for a module's attributes, or "" for a user's container
    holder: Any
    before: Contents


class ModuleCopy:
    """A module that shares nothing mutable with its template.

    Args:
        template: What it copies.
        swaps: By `id`, what takes the place of each parameter, buffer and plain tensor, and of
            any class, function or shared object that is to be another.
    """

    def __init__(self, template: Template, swaps: dict[int, Any]) -> None:
        self.template = template
        classes = map(swaps.get, map(id, template.classes), template.classes)
        self.parts: dict[str, torch.nn.Module]
        self.parts = dict(zip(template.parts, map(object.__new__, classes), strict=True))
        swaps.update(zip(map(id, template.parts.values()), self.parts.values(), strict=True))
        for view in template.views:
            base = template.parameters.get(view.base, template.buffers.get(view.base))
            swaps[id(view.tensor)] = view.rebuilt_on(swaps[id(base)])
        self._swaps = swaps
        self._replica = replica = Replica(
            template.reach, {}, template.mutable, swaps if template.reach.holders else {}
        )
        self._plan = plan = template.plan()
        dicts = plan.dicts(self._copies_of)
        exhaust(map(object.__setattr__, self.parts.values(), itertools.repeat("__dict__"), dicts))
        self._filled, self._empty = dicts[plan.filled], dicts[plan.empty]
        self._values = gc.get_referents(*self._filled)
        self.module = self.parts[""]
        self.holders = {
            path: WatchedContainer(path, "", *holder)
            for original, holder in replica.filled
            if not isinstance(original, tuple) and (path := template.paths[id(original)])
        }

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        """Run the copy's forward."""
        hooks_before = RemovableHandle.next_id  # which counts every hook that torch has registered
        out = self.module(*args, **kwargs)
        self.template.adds_hooks |= RemovableHandle.next_id != hooks_before
        return out

    def _copies_of(self, values: Collection[object]) -> Iterable[object]:
        """What this copy has in the place of each of the template's objects."""
        if self.template.reach.holders:
            return map(self._replica.of, values)
        return map(self._swaps.get, map(id, values), values)

    def changed_containers(self) -> Iterator[WatchedContainer]:
        """Each container whose contents the forward may have changed."""
        yield from self.holders.values()
        # Most forwards change no attribute or table. A few loops that run in C show that quickly.
        same_keys = list(itertools.chain.from_iterable(self._filled)) == self._plan.keys
        is_same = same_keys and all(
            map(operator.is_, gc.get_referents(*self._filled), self._values)
        )
        if is_same and not any(self._empty):
            return
        for (path, twin), part in zip(
            self.parts.items(), self.template.parts.values(), strict=True
        ):
            own: dict[Any, Any] = vars(twin)
            source = vars(part)
            before: Contents = dict(zip(source, self._copies_of(source.values()), strict=True))
            before |= {name: own[name] for name in _TABLES}
            if differences(before, own):
                yield WatchedContainer(path, "__dict__", own, before)
            for name in (name for name in _TABLES if own[name] or source[name]):
                before = dict(
                    zip(source[name], self._copies_of(source[name].values()), strict=True)
                )
                if differences(before, dict(own[name])):
                    yield WatchedContainer(path, name, own[name], before)

    def contents(self, container: WatchedContainer) -> Contents:
        """What the container holds now."""
        return (
            dict(container.holder)
            if container.kind
            else self.template.reach.contents(container.holder) or {}
        )


def attributes_of(module: torch.nn.Module) -> dict[str, object]:
    """The module's plain attributes and hooks, without its parameters, buffers and submodules."""
    own = vars(module)
    hooks = {f"{name}.{i}": x for name in HOOKS for i, x in enumerate(own[name].values())}
    return {name: x for name, x in own.items() if name not in _TORCH_ATTRIBUTES} | hooks


def dotted(path: str, step: Hashable) -> str:
    name = step.name if type(step) is Attribute else str(step)
    return f"{path}.{name}" if path else name


def _copyable(values: list[object], members: Iterable[object], shared: Iterable[object]) -> Reach:
    """What the values lead to, as far as `copy.deepcopy` would copy it.

    So it ends at functions, classes, enums and whatever else is its own copy.
    """
    kept = set(map(id, shared))
    stops = {*kept, *map(id, members)}
    whole = Reach([values], is_leaf=lambda x: id(x) in stops or is_code(x))
    memo = {key: x if key in kept else _stand_in(x) for key, x in whole.leaves.items()}
    copy.deepcopy(values, memo)

    def is_leaf(value: object) -> bool:
        is_copied = type(value) in (dict, tuple) or memo.get(id(value), value) is not value
        return id(value) in stops or not is_copied or hasattr(value, "__del__")

    found = Reach([values], is_leaf=lambda x: x is not values and is_leaf(x))
    found.holders.pop(id(values), None)
    return found


def _at_several_places(values: list[object], reach: Reach) -> set[int]:
    """The `id` of each object to which more than one path leads from the values."""
    held = (x for holder in reach.holders.values() for x in holder.contents.values())
    uses = collections.Counter(map(id, [*values, *held]))
    pending, found = [key for key, count in uses.items() if count > 1], set[int]()
    while pending:
        if (key := pending.pop()) not in found and key in reach.holders:
            pending += map(id, reach.holders[key].contents.values())
        found.add(key)
    return found


def _stand_in(leaf: object) -> object:
    """A cheap stand-in for a tensor or a module, which makes `deepcopy` copy whatever holds it."""
    if isinstance(leaf, torch.nn.Module):
        vars(twin := object.__new__(type(leaf))).update(vars(leaf))
        return twin
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf

"""One object of a tree: what it holds, and how it is rebuilt without running its constructor."""

import collections
import dataclasses
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from gradbridge.adapters._arrays import objects, sparse, unknown
from gradbridge.adapters._arrays.objects import SCALARS
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.classes import is_builtin, is_lasting, per_class
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.models import Attribute, NodeParts, Pytrees
from gradbridge.adapters._contract.sparse import SparseKind
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf
from gradbridge.adapters._keras import held_array

CONTAINERS = (dict, list, tuple)

ATOMS: set[type] = set(SCALARS)  # classes that hold nothing, to which those of arrays are added
MAY_BE_SPARSE: dict[type, SparseKind] = {}  # those of them that a library's sparse arrays share
# Classes that `adopt` has met, with the attributes that held arrays.
ADOPTED: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


class Sealed:
    """Base of our own leaves, which hide no array that has to cross, and so are never searched."""

    __slots__ = ()


CODE = (type, types.ModuleType, types.FunctionType, Sealed, *objects.PARTS)


def is_array(leaf: TreeLeaf) -> bool:
    """Whether this is a Tensor, or an array of any library, with an adapter or without."""
    cls = type(leaf)
    if cls in ATOMS:
        return cls not in SCALARS
    owner = registry.adapter_of(leaf)
    found = owner is not None or hasattr(cls, "__dlpack__")
    if found and is_lasting(cls):
        if owner is not None and owner.sparse is not None and owner.sparse.shares_classes:
            MAY_BE_SPARSE[cls] = owner.sparse
        ATOMS.add(cls)
    return found or (cls not in CONTAINERS and unknown.is_recording(leaf))


def find(root: object, wanted: Callable[[Array], bool], *, in_objects: bool = False) -> Array:
    """A wanted array in a tree, or None. With `in_objects`, it looks into the tree's leaves too."""
    pending: list[Collection[Any]] = [[root]]
    seen: dict[int, object] = {}
    while pending:
        values = pending.pop()
        if SCALARS.issuperset(map(type, values)):
            continue
        for each in values:
            if is_array(each):
                if wanted(each):
                    return each
            elif type(each) not in SCALARS and id(each) not in seen:
                seen[id(each)] = each
                if (array := held_array(each)) is not each:
                    pending.append([array])
                elif (held := _contents(each)) is not None:
                    pending.append(held)
                elif (kind := sparse.kind_of(each)) is not None:
                    pending.append([kind.take_apart(each).values])
                elif in_objects:
                    pending.append(_visible(each))
    return None


def is_node(value: object) -> bool:
    """Whether a tree can open the object."""
    return _is_record(value) or _contents(value) is not None


def is_hollow(value: object) -> bool:
    """Whether this is a registered pytree that can change, and that has no leaves at all.

    Its library would rebuild it, and may rely on that: the state of an NNX module notes the level
    of tracing at which it was built, and allows changes only there.
    """
    if _is_record(value) and value.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return False
    return (parts := _registered(value)) is not None and all(map(is_hollow, parts.children))


def is_namedtuple(value: object) -> bool:
    return issubclass(type(value), tuple) and hasattr(type(value), "_fields")


def _visible(value: object) -> Collection[object]:
    """What an object holds as data. A callable's private attributes are its own business."""
    if isinstance(value, CODE):
        return ()
    if isinstance(value, set | frozenset):
        return value
    state = attributes(value)
    return [each for name, each in state.items() if name[:1] != "_" or not callable(value)]


def take_apart(node: Any) -> NodeParts:
    """The parts of a node."""
    if (cls := type(node)) is dict:
        return _by_keys(node)
    if cls is list or cls is tuple:
        return NodeParts(node, range(len(node)), TUPLE if cls is tuple else _LIST)
    if cls is collections.deque:
        return NodeParts(node, range(len(node)), _Deque(node.maxlen))
    fields, state = _fields(cls), attributes(node) if _is_record(node) else {}
    layout = *state, *map(type, state.values())
    if fields and layout in (splits := _splits(cls)):
        return _by_attributes(node, *splits[layout])
    registered = _registered(node)
    if isinstance(node, CONTAINERS) and (registered is None or fields):
        return _by_attributes(node)
    if registered is None:
        if isinstance(node, Mapping) and not attributes(node):
            return NodeParts(list(node.values()), list(node), _FromItems(type(node), tuple(node)))
        return _by_attributes(node, fields)
    # A library would rebuild a dataclass through `__init__`, so it only says which fields are data.
    if not fields or (data := _names_of(registered, state)) is None:
        return registered
    _splits(cls)[layout] = split = frozenset(data), frozenset(fields) - set(data)
    return _by_attributes(node, *split)


@per_class
def _splits(cls: type) -> dict[Hashable, tuple[frozenset[str], frozenset[str]]]:
    """A registered dataclass's data and static fields, by its attributes' names and classes."""
    return {}


def link_back(node: object, parts: NodeParts) -> str | None:
    """An attribute that would still lead to this node in a rebuilt one, as a bound method does."""
    if type(parts.rebuilder) is not _Blank:
        return None
    for name, value in attributes(node).items():
        if type(value) not in ATOMS and find(value, is_array) is None and _leads_to(value, node):
            return name
    return None


def _leads_to(start: object, node: object) -> bool:
    roots, known = [start], 0
    while len(roots) > known:
        known, reach = len(roots), objects.Reach(roots)
        if id(node) in reach.holders or id(node) in reach.leaves:
            return True
        # A compiled function is a leaf to that walk, but reads what its source function reads.
        compiled = (each for each in reach.leaves.values() if callable(each))
        roots = [start, *filter(None, (getattr(each, "__wrapped__", None) for each in compiled))]
    return False


def adopt(tree: Tree, host: Pytrees | None) -> None:
    """Make a node, here and in `host`, of each class through which a model returns its arrays."""
    pending, seen = [tree], {}
    while pending:
        value = pending.pop()
        if is_array(value) or id(value) in seen or find(value, is_array, in_objects=True) is None:
            continue
        seen[id(value)] = value
        if (held := _contents(value)) is None and callable(value):
            continue
        state, cls = attributes(value), type(value)
        pending += state.values() if held is None else held
        if is_builtin(cls) or hasattr(cls, "_fields") or (host and _is_known(value, host)):
            continue
        if held is None or host is not None:
            data = {k for k, x in state.items() if find(x, is_array, in_objects=True) is not None}
            ADOPTED.setdefault(cls, set()).update(data)
        if host is not None:
            host.register(cls, lambda node: _by_attributes(node, ADOPTED[type(node)]))


def _is_known(value: object, pytrees: Pytrees) -> bool:
    return type(value) not in ADOPTED and pytrees.take_apart(value) is not None


def _by_attributes(
    node: Any, data: Collection[str] = (), static: Collection[str] = ()
) -> NodeParts:
    """The children are the object's items, its `data`, and any other attribute that has arrays."""
    items, is_own_dict = _items(node), getattr(node, "__dict__", None) is node
    state = {} if is_own_dict else attributes(node)
    names, mirrors, kept, data = [], [], {}, set(data)
    for name, value in state.items():
        if name in items and items[name] is value:
            mirrors.append(name)
        elif name in data or (name not in static and find(value, is_array) is not None):
            names.append(name)
        else:
            kept[name] = value
    rebuilder = _Blank(type(node), tuple(items), tuple(names), tuple(mirrors), kept, is_own_dict)
    children = [*items.values(), *(state[name] for name in names)]
    steps = [*items, *map(Attribute, names)]
    return NodeParts(children, steps, rebuilder, [*items, *kept.values()])


def _by_keys(node: dict[Hashable, Tree]) -> NodeParts:
    """A dict's items in the order of their keys, so that equal dicts have their leaves alike."""
    order = tuple(node)
    try:
        keys = tuple(sorted(order))  # type: ignore[type-var]
    except TypeError:
        keys = order
    return NodeParts(list(map(node.__getitem__, keys)), keys, _Dict(keys, order), keys)


class _Dict(NamedTuple):
    keys: tuple[Hashable, ...]
    order: tuple[Hashable, ...]  # in which they were inserted

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        node = dict.fromkeys(self.order)
        node.update(zip(self.keys, children, strict=True))
        return node


class _Sequence(NamedTuple):
    unflatten: Callable[[Sequence[Tree]], Tree]


class _Deque(NamedTuple):
    maxlen: int | None

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        return collections.deque(children, self.maxlen)


TUPLE, _LIST = _Sequence(tuple), _Sequence(list)


@dataclasses.dataclass(frozen=True, eq=False)
class _Blank:
    """An object without its children: first the items under `keys`, then the attributes `names`."""

    cls: type[Any]
    keys: tuple[Hashable, ...]
    names: tuple[str, ...]
    mirrors: tuple[str, ...]  # attributes that repeat the item of that name
    kept: dict[str, Any]  # the other attributes
    is_own_dict: bool  # it has set `self.__dict__ = self`

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        items = dict(zip(self.keys, children, strict=False))
        node = self._holding(items)
        state = self.kept | dict(zip(self.names, children[len(items) :], strict=True))
        state |= {name: items[name] for name in self.mirrors}
        if state and not _has_member(self.cls, types.MemberDescriptorType):
            vars(node).update(state)
        else:
            for name, value in state.items():
                set_attribute(node, name, value)
        if self.is_own_dict:
            object.__setattr__(node, "__dict__", node)
        return node

    def _holding(self, items: dict[Hashable, Tree]) -> Any:
        base: Any = objects.builtin_base(self.cls)
        try:
            if issubclass(base, tuple):
                return base.__new__(self.cls, items.values())
            node = base.__new__(self.cls)
        except TypeError as error:
            raise _cannot_rebuild(self.cls) from error
        if issubclass(base, list):
            base.extend(node, items.values())
        elif issubclass(base, dict):
            for key, item in items.items():
                base.__setitem__(node, key, item)
        return node

    def _layout(self) -> tuple[Any, ...]:
        return self.cls, self.keys, self.names, self.mirrors, tuple(self.kept), self.is_own_dict

    def __hash__(self) -> int:
        return hash(self._layout())

    def __eq__(self, other: object) -> bool:
        alike = type(other) is _Blank and self._layout() == other._layout()
        return alike and all(map(is_equal, self.kept.values(), vars(other)["kept"].values()))


@dataclasses.dataclass(frozen=True)
class _FromItems:
    """A mapping that is written in C, and so has no attributes to copy."""

    cls: type[Any]
    keys: tuple[Hashable, ...]

    def unflatten(self, children: Sequence[Tree]) -> Tree:
        try:
            return self.cls(dict(zip(self.keys, children, strict=True)))
        except TypeError as error:
            raise _cannot_rebuild(self.cls) from error


def is_equal(first: object, second: object) -> bool:
    """Equality for objects of any kind, some of which answer `==` with an array."""
    try:
        return first is second or (type(first) is type(second) and bool(first == second))
    except (TypeError, ValueError, RuntimeError):
        return False


def _cannot_rebuild(cls: type) -> BridgeTypeError:
    return BridgeTypeError(
        f"A {cls.__name__} cannot be rebuilt from its items. Pass a plain dict, list or tuple."
    )


def _contents(value: Any) -> Collection[Any] | None:
    """All that a node holds, or None for an object that is no node."""
    if type(value) in (list, tuple, collections.deque):
        return value
    if type(value) is dict:
        return value.values()
    if isinstance(value, CONTAINERS) or _is_record(value) or type(value) in ADOPTED:
        return [*_items(value).values(), *attributes(value).values()]
    if (registered := _registered(value)) is not None:
        return registered.children
    if isinstance(value, Mapping):  # its attributes, since its items may be read from a disk
        return list((attributes(value) or value).values())
    return None


def _registered(value: object) -> NodeParts | None:
    if type(value) in ADOPTED:
        return None
    for adapter in registry.in_use():
        if adapter.pytrees is not None and (parts := adapter.pytrees.take_apart(value)) is not None:
            return parts
    return None


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(type(value))


@per_class
def _fields(cls: type) -> list[str]:
    return [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def _items(value: Any) -> dict[Hashable, Tree]:
    """What a built-in container stores, whichever methods its subclass overrides."""
    if not isinstance(value, CONTAINERS):
        return {}
    base: Any = objects.builtin_base(type(value))
    return dict(base.items(value) if isinstance(value, dict) else enumerate(base.__iter__(value)))


def attributes(value: object) -> dict[str, Any]:
    """The object's `__dict__` and slots. What it has cached would go stale, and is left out."""
    state: Any = object.__getstate__(value)
    own, slots = state if type(state) is tuple else (state, {})
    if isinstance(value, collections.defaultdict):
        slots = slots | {"default_factory": value.default_factory}
    found = dict(dict.items(own or {}))
    may_cache = _has_member(type(value), functools.cached_property)
    if may_cache or not {str}.issuperset(map(type, found)):
        found = {k: x for k, x in found.items() if type(k) is str and not is_cached(value, k)}
    return slots | found


@per_class
def _has_member(cls: type, kind: type) -> bool:
    """Whether the class has a descriptor of this kind. Most have none, which saves many lookups."""
    members = itertools.chain.from_iterable(vars(base).values() for base in cls.__mro__[:-1])
    return any(issubclass(each, kind) for each in set(map(type, members)))


def is_cached(value: object, name: Hashable) -> bool:
    """Whether the object's attribute of this name is a `functools.cached_property`."""
    return isinstance(getattr(type(value), str(name), None), functools.cached_property)


def set_attribute(node: object, name: str, value: object) -> None:
    """Store an attribute, even in a frozen object. None of the object's methods runs."""
    slot = getattr(type(node), name, None)
    if type(slot) is types.MemberDescriptorType:
        slot.__set__(node, value)
    else:
        vars(node)[name] = value


def _names_of(registered: NodeParts, state: dict[str, Any]) -> list[str] | None:
    """The attribute that each child is, or None if one of them is none."""
    names, unused = [], dict(state)
    for step, child in zip(registered.steps, registered.children, strict=True):
        if type(step) is Attribute:
            name = step.name
        else:
            name = next((key for key, each in unused.items() if each is child), "")
        if unused.pop(name, objects.ABSENT) is not child:
            return None
        names.append(name)
    return names

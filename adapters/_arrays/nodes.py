"""The nodes of a tree: which objects are nodes, and what the children of each are.

A node is a container, a mapping, a dataclass, or a class that a library has registered as a pytree.
"""

import collections
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cached_property
from typing import NamedTuple, cast

from gradbridge.adapters._arrays import instances, objects, rebuilders, sparse
from gradbridge.adapters._arrays.instances import attributes, is_dataclass_instance
from gradbridge.adapters._arrays.leaf_kinds import CONTAINERS, LEAF_CLASSES, OpaqueLeaf, is_array
from gradbridge.adapters._arrays.objects import SCALARS
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.classes import is_builtin, per_class
from gradbridge.adapters._contract.models import Attribute, NodeParts, Pytrees
from gradbridge.adapters._contract.types import Array, Tree
from gradbridge.adapters._keras import held_array

# The classes that `register_result_classes` has made nodes, with the attributes that held arrays.
RESULT_CLASSES: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()

# Objects that hold no data of a tree's, and so are never searched.
NOT_DATA = (type, types.ModuleType, types.FunctionType, OpaqueLeaf, *objects.PARTS)


def find(root: object, wanted: Callable[[Array], bool], *, in_objects: bool = False) -> Array:
    """Any array in the tree for which `wanted` is true, or None.

    With `in_objects`, the attributes of leaves that are no arrays are searched too.
    """
    pending: list[Collection[object]] = [[root]]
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
                    pending.append(_data_of(each))
    return None


def is_node(value: object) -> bool:
    """Whether a tree can open the object."""
    return is_dataclass_instance(value) or _contents(value) is not None


def is_leafless_pytree(value: object) -> bool:
    """Whether this is a registered pytree that can change, and that has no leaves at all.

    A tree opens such a node, because its library would rebuild it and may rely on that. An NNX
    module notes the level of tracing at which it was built, and allows changes only at that level.
    """
    if is_dataclass_instance(value) and value.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return False
    return (parts := _registered_parts(value)) is not None and all(
        map(is_leafless_pytree, parts.children)
    )


def is_namedtuple(value: object) -> bool:
    return issubclass(type(value), tuple) and hasattr(type(value), "_fields")


def _data_of(value: object) -> Collection[object]:
    """What a leaf holds. A callable's private attributes, such as a module's weights, stay out."""
    if isinstance(value, NOT_DATA):
        return ()
    if isinstance(value, set | frozenset):
        return value
    state = attributes(value)
    return [each for name, each in state.items() if name[:1] != "_" or not callable(value)]


def take_apart(node: Tree) -> NodeParts:
    """The node's children, and how to rebuild it around others."""
    if (cls := type(node)) is dict:
        return _dict_parts(node)
    if cls is list or cls is tuple:
        return NodeParts(
            node, range(len(node)), rebuilders.TUPLE if cls is tuple else rebuilders.LIST
        )
    if cls is collections.deque:
        return NodeParts(node, range(len(node)), rebuilders.DequeRebuilder(node.maxlen))
    fields, state = (
        instances.field_names(cls),
        attributes(node) if is_dataclass_instance(node) else {},
    )
    signature = *state, *map(type, state.values())
    if fields and signature in (splits := _field_splits(cls)):
        return _instance_parts(node, *splits[signature])
    registered = _registered_parts(node)
    if isinstance(node, CONTAINERS) and (registered is None or fields):
        return _instance_parts(node)
    if registered is None:
        if isinstance(node, Mapping) and not attributes(node):
            return NodeParts(
                list(node.values()),
                list(node),
                rebuilders.MappingRebuilder(type(node), tuple(node)),
            )
        return _instance_parts(node, fields)
    # A library would rebuild a registered dataclass through `__init__`, which runs `__post_init__`
    # again. So the registration is used only to tell the data fields from the static ones.
    if not fields or (data := _attribute_names(registered, state)) is None:
        return registered
    _field_splits(cls)[signature] = split = frozenset(data), frozenset(fields) - set(data)
    parts = _instance_parts(node, *split)
    _note_layout(node, signature, parts)
    return parts


class _DataclassLayout(NamedTuple):
    """How a registered dataclass comes apart, if its attributes' names and classes decide that."""

    children: tuple[str, ...]
    steps: tuple[Attribute, ...]
    static: list[str]
    nested: list[str]  # the children that are neither arrays nor scalars


@per_class
def _layouts(cls: type) -> dict[Hashable, _DataclassLayout]:
    return {}


def _note_layout(node: Tree, signature: Hashable, parts: NodeParts) -> None:
    """Note the layout of an object that holds an array itself, and no static object."""
    cls, state = type(node), attributes(node)
    rebuilder = cast(rebuilders.InstanceRebuilder, parts.rebuilder)
    if any(instances.has_descriptor(cls, x) for x in (types.MemberDescriptorType, cached_property)):
        return
    arrays = [name for name, x in state.items() if is_array(x) and type(x) in LEAF_CLASSES]
    nested = [name for name, x in state.items() if type(x) not in LEAF_CLASSES]
    if arrays and rebuilder.static.keys().isdisjoint(nested):
        steps = tuple(map(Attribute, rebuilder.names))
        _layouts(cls)[signature] = _DataclassLayout(
            rebuilder.names, steps, list(rebuilder.static), nested
        )


def known_parts(node: Tree) -> NodeParts | None:
    """A shortcut for an object like one that was taken apart before, such as a simulator's state.

    It holds arrays, and has no `self_reference`. Any other object gives None.
    """
    if (layout := _known_layout(node)) is None:
        return None
    value_of = vars(node).__getitem__
    static = dict(zip(layout.static, map(value_of, layout.static), strict=True))
    rebuilder = rebuilders.InstanceRebuilder(type(node), (), layout.children, (), static, False)
    children = list(map(value_of, layout.children))
    return NodeParts(children, layout.steps, rebuilder, list(static.values()))


def _known_layout(node: Tree) -> _DataclassLayout | None:
    if not (layouts := _layouts(type(node))):
        return None
    state = vars(node)
    layout = layouts.get((*state, *map(type, state.values())))
    return layout if layout and all(_known_layout(state[x]) for x in layout.nested) else None


@per_class
def _field_splits(cls: type) -> dict[Hashable, tuple[frozenset[str], frozenset[str]]]:
    """A cache of a registered dataclass's data and static fields, by its attributes' signature."""
    return {}


def self_reference(node: object, parts: NodeParts) -> str | None:
    """The name of an attribute that leads back to the node, as a bound method does, or None."""
    if type(parts.rebuilder) is not rebuilders.InstanceRebuilder:
        return None
    for name, value in attributes(node).items():
        if (
            type(value) not in LEAF_CLASSES
            and find(value, is_array) is None
            and _leads_to(value, node)
        ):
            return name
    return None


def _leads_to(start: object, node: object) -> bool:
    roots, known = [start], 0
    while len(roots) > known:
        known, reach = len(roots), objects.Reach(roots)
        if id(node) in reach.holders or id(node) in reach.leaves:
            return True
        # `Reach` does not enter a compiled function, which reads what its source function reads.
        compiled = (each for each in reach.leaves.values() if callable(each))
        roots = [start, *filter(None, (getattr(each, "__wrapped__", None) for each in compiled))]
    return False


def register_result_classes(tree: Tree, host: Pytrees | None) -> None:
    """Make a node of each plain class in which a model has returned arrays, such as a KV cache.

    Each class is also registered with the host's pytrees, so that its `jit` can return one.
    """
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
        if (
            is_builtin(cls)
            or hasattr(cls, "_fields")
            or (host and _is_registered_with(value, host))
        ):
            continue
        if held is None or host is not None:
            data = {k for k, x in state.items() if find(x, is_array, in_objects=True) is not None}
            RESULT_CLASSES.setdefault(cls, set()).update(data)
        if host is not None:
            host.register(cls, lambda node: _instance_parts(node, RESULT_CLASSES[type(node)]))


def _is_registered_with(value: object, pytrees: Pytrees) -> bool:
    return type(value) not in RESULT_CLASSES and pytrees.take_apart(value) is not None


def _instance_parts(
    node: Tree, data: Collection[str] = (), static: Collection[str] = ()
) -> NodeParts:
    """An instance, whose children are its items and the attributes that hold arrays.

    The attributes named in `data` are children in any case, and those in `static` never are.
    """
    items, is_own_dict = instances.items(node), getattr(node, "__dict__", None) is node
    state = {} if is_own_dict else attributes(node)
    names, aliases, others, data = [], [], {}, set(data)
    for name, value in state.items():
        if name in items and items[name] is value:
            aliases.append(name)
        elif name in data or (name not in static and find(value, is_array) is not None):
            names.append(name)
        else:
            others[name] = value
    rebuilder = rebuilders.InstanceRebuilder(
        type(node), tuple(items), tuple(names), tuple(aliases), others, is_own_dict
    )
    children = [*items.values(), *(state[name] for name in names)]
    steps = [*items, *map(Attribute, names)]
    return NodeParts(children, steps, rebuilder, [*items, *others.values()])


def _dict_parts(node: dict[Hashable, Tree]) -> NodeParts:
    """A dict's items in the order of their keys, so that equal dicts list their leaves alike."""
    order = tuple(node)
    try:
        keys = tuple(sorted(order))  # type: ignore[type-var]
    except TypeError:
        keys = order
    return NodeParts(
        list(map(node.__getitem__, keys)), keys, rebuilders.DictRebuilder(keys, order), keys
    )


def _contents(value: Tree) -> Collection[Tree] | None:
    """All that a node holds, or None for an object that is no node."""
    if type(value) in (list, tuple, collections.deque):
        return value
    if type(value) is dict:
        return value.values()
    if (
        isinstance(value, CONTAINERS)
        or is_dataclass_instance(value)
        or type(value) in RESULT_CLASSES
    ):
        return [*instances.items(value).values(), *attributes(value).values()]
    if (registered := _registered_parts(value)) is not None:
        return registered.children
    if isinstance(value, Mapping):  # its attributes, since its items may be read from a disk
        return list((attributes(value) or value).values())
    return None


def _registered_parts(value: object) -> NodeParts | None:
    if type(value) in RESULT_CLASSES:
        return None
    for adapter in registry.in_use():
        if adapter.pytrees is not None and (parts := adapter.pytrees.take_apart(value)) is not None:
            return parts
    return None


def _attribute_names(registered: NodeParts, state: dict[str, Tree]) -> list[str] | None:
    """The name of the attribute that holds each child, or None if some child is no attribute."""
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

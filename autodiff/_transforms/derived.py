"""Gradients for the fields from which a dataclass's `__post_init__` derived other values.

A tree is rebuilt without its constructors, so a derived value would be cut off from the tracked
fields. A scratch instance is therefore constructed from them. The function still sees the
stored value, and that value's gradient also flows back through the new one.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from gradbridge.adapters._arrays import instances, objects, trees
from gradbridge.adapters._arrays.dtypes import INEXACT, NARROW
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Tree, TreeLeaf
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.graph import Node
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._tensor import Result, Tensor, is_tracked
from gradbridge.autodiff._transforms.numbers import in_double
from gradbridge.autodiff._transforms.overwritten import overwritten_fields
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import as_value

Record = Any  # an instance of a dataclass

_REMEDY = (
    "Build the object inside the function, or make that value a functools.cached_property, or a "
    "field that is passed in and stored as it is. After a change to a field, build the object anew."
)


def followed(
    structure: trees.Structure, leaves: Sequence[TreeLeaf], given: Sequence[TreeLeaf]
) -> tuple[Tree, set[int]]:
    """Build the tree of the tracked `leaves`, with each derived value connected to its fields.

    `given` has the caller's own leaves, for which `leaves` stand. Beside the tree, this returns the
    `id` of each leaf that was derived from others.
    """
    # An outer transformation reaches a derived value through the caller's own. It must not also
    # reach it through the new one, so what the caller's fields give is subtracted.
    outer: list[Tree] = []

    def note(part: trees.Structure, children: list[Tree]) -> Tree:
        outer.append(part.rebuilt(children))
        return outer[-1]

    if any(map(is_tracked, given)):
        structure.unflatten(given, note)
    originals, derived = iter(outer), set[int]()

    def build(part: trees.Structure, children: list[Tree]) -> Tree:
        node, original = part.rebuilt(children), next(originals, None)
        if _may_derive(node):
            for name, value in _replacements(node, original, derived).items():
                instances.set_attribute(node, name, value)
        return node

    return structure.unflatten(leaves, build), derived


def refreshed(tree: Tree) -> Tree:
    """The tree, in which each value that is derived from a tracked field has been computed anew."""

    def build(part: trees.Structure, children: list[Tree]) -> Tree:
        node = part.rebuilt(children)
        if _may_derive(node) and isinstance(scratch := _constructed(node), dict):
            for name in _derived_names(node, scratch):
                instances.set_attribute(node, name, scratch[name])
        return node

    leaves, structure = trees.flatten(tree, opens_sparse=True)
    return structure.unflatten(leaves, build)


def _may_derive(node: object) -> bool:
    """Whether this is a dataclass with a `__post_init__`, which could read a tracked field."""
    has_hook = hasattr(type(node), "__post_init__") and dataclasses.is_dataclass(node)
    return has_hook and bool(_sources(node))


def _arguments(node: Record) -> dict[str, Tree]:
    """The fields that `__init__` takes."""
    state = instances.attributes(node)
    return {x.name: state[x.name] for x in dataclasses.fields(node) if x.init and x.name in state}


def _sources(node: Record) -> list[Tensor]:
    return _tracked_leaves(_arguments(node))


def _tracked_leaves(tree: Tree) -> list[Tensor]:
    return list(filter(is_tracked, trees.flatten(tree, refused=None, opens_sparse=True)[0]))


def _constructed(node: Record, **changed: Tree) -> dict[str, Tree] | Exception:
    """The attributes of a scratch instance with the node's fields, or the constructor's error."""
    from gradbridge.autodiff._transforms.differentiable.transform import differentiable  # slow

    cls, arguments = type(node), _arguments(node) | changed
    if inspect.signature(cls.__init__).parameters.keys() - {"self"} != arguments.keys():
        return TypeError("its __init__ takes other arguments than the fields")
    # It may count its instances, or add itself to a list, which is undone afterwards.
    reach = objects.Reach([cls.__post_init__, cls, *arguments.values()])
    try:
        scratch = differentiable(cls)(**trees.map_leaves(_own_copy, arguments, refused=None))
    except Exception as error:  # it insists on plain arrays, say
        return error
    finally:
        for holder, before in reach.holders.values():
            if objects.differences(now := reach.contents(holder) or {}, before):
                objects.write(holder, now, before)
    return instances.attributes(scratch)


def _derived_names(node: Record, scratch: dict[str, Tree]) -> list[str]:
    """The attributes that the scratch instance has computed from any other tracked field."""
    sources, arguments = _sources(node), _arguments(node)

    def is_derived(name: str) -> bool:
        own = {each._node for each in _tracked_leaves(arguments.get(name))}
        return not _sources_of(scratch.get(name), sources) <= own

    return list(filter(is_derived, instances.attributes(node)))


def _replacements(node: Record, original: Record | None, derived: set[int]) -> dict[str, Tree]:
    """Each derived attribute, joined to its fields or else raising if a gradient reaches it.

    `original` is the caller's object, if an outer transformation tracks the tree. `derived` gets
    the `id` of each leaf that is nothing but a function of the fields.
    """
    state, arguments, scratch = instances.attributes(node), _arguments(node), _constructed(node)

    def refused(name: str, problem: str) -> Tree:
        message = f"{type(node).__name__}.{name} {problem}, so its gradient cannot reach the fields"
        return _cut_off(state[name], _sources(node), f"{message}. {_REMEDY}")

    if isinstance(scratch, Exception):
        problem = f"may come from __post_init__, which cannot run again ({scratch!r})"
        tracked = [name for name, value in arguments.items() if _tracked_leaves(value)]
        doubtful = state.keys() - arguments.keys() | overwritten_fields(type(node), tracked)
        return {name: refused(name, problem) for name in doubtful}

    outer = _constructed(original) if _may_derive(original) else {}
    found = {}
    for name in _derived_names(node, scratch):
        new: dict[str, Tree] | Exception = scratch
        counted = outer
        own = _tracked_leaves(arguments.get(name))
        if _sources_of(scratch[name], _sources(node)) & {each._node for each in own}:
            # As in `self.x = clip(self.x, self.limit)`. The stored value has its own gradient, so
            # the new one may add only that of the other fields.
            new = _with_constant_field(node, name)
            counted = _with_constant_field(original, name) if _may_derive(original) else {}
        else:
            derived.update(map(id, _tracked_leaves(state[name])))
        if isinstance(new, dict) and _have_same_numbers(state[name], new[name]):
            again = counted.get(name) if isinstance(counted, dict) else None
            found[name] = _joined(state[name], new[name], again)
        else:
            problem = "is not what __post_init__ derives from the fields as they are now"
            found[name] = refused(name, problem)
    problem = "may have been passed in, or filled in by __post_init__ from the other fields"
    return {name: refused(name, problem) for name in _maybe_filled_in(node, found)} | found


def _with_constant_field(node: Record, name: str) -> dict[str, Tree] | Exception:
    def constant(leaf: TreeLeaf) -> TreeLeaf:
        return leaf.detach() if type(leaf) is Tensor else leaf

    field = trees.map_leaves(constant, _arguments(node)[name], refused=None)
    return _constructed(node, **{name: field})


def _maybe_filled_in(node: Record, settled: Collection[str]) -> Iterator[str]:
    """The fields that hold just what `__post_init__` computes from others when they are left out.

    Nothing in the object says whether the caller passed that value, and the gradients differ.
    """
    arguments, defaults = _arguments(node), {}
    trials: list[dict[str, Tree]] = []
    for field in dataclasses.fields(node):
        if field.name in settled or not _tracked_leaves(arguments.get(field.name)):
            continue
        if field.default is None or re.search(r"\b(None|Optional)\b", str(field.type)):
            trials.append({field.name: None})
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    for left_out in filter(None, [*trials, defaults]):
        if isinstance(scratch := _constructed(node, **left_out), dict):
            for name in left_out:
                value = scratch.get(name)
                if _sources_of(value, _sources(node)) and _have_same_numbers(
                    arguments[name], value
                ):
                    yield name


def _joined(stored: Tree, new: Tree, counted: Tree) -> Tree:
    """The stored value, whose gradient also goes to `new`, and is taken from `counted`."""
    leaves, structure = trees.flatten(stored, refused=None)
    others = trees.flatten_up_to(structure, new)
    outer = [None] * len(leaves) if counted is None else trees.flatten_up_to(structure, counted)

    def join(old: TreeLeaf, fresh: TreeLeaf, again: TreeLeaf) -> TreeLeaf:
        if type(old) is not Tensor or type(fresh) is not Tensor:
            return fresh if any(map(is_tracked, _numbers(fresh))) else old
        if is_tracked(again):
            return _attached([old, fresh, again], lambda grad: [grad, grad, -grad])
        return _attached([old, fresh], lambda grad: [grad, grad])

    return structure.unflatten(map(join, leaves, others, outer))


def _cut_off(stored: Tree, sources: Sequence[Tensor], message: str) -> Tree:
    """The stored value, which raises if a gradient comes to it."""

    def refuse(grad: Operand) -> NoReturn:
        raise BridgeValueError(message)

    def guarded(leaf: TreeLeaf) -> TreeLeaf:
        if type(leaf) in (float, complex):
            leaf = Tensor(np.asarray(leaf)[()], NUMPY)
        if type(leaf) is Tensor:
            return _attached([leaf, *sources], refuse) if dtype_of(leaf) in INEXACT else leaf
        if _numbers(leaf):  # in an object, where no gradient would be seen
            raise BridgeTypeError(message)
        return leaf

    return trees.map_leaves(guarded, stored, refused=None)


def _attached(inputs: list[Tensor], pull: Callable[[Result], list[Result]]) -> Tensor:
    """The values of the first input, with this rule for the gradients of all."""
    data, adapter = inputs[0]._checked(), inputs[0]._adapter
    (result,) = attach("__post_init__", inputs, [data], adapter, lambda grads, _: pull(grads[0]))
    result._guards = inputs[0]._guards
    return result


def _numbers(value: object) -> list[Any]:
    """Each floating number and array that the value holds, in a fixed order."""
    holders = objects.Reach([[value]]).holders.values()
    return [each for holder in holders for each in holder.contents.values() if _is_floating(each)]


def _is_floating(value: object) -> bool:
    if type(value) is Tensor or (adapter_of(value) is not None and not trees.is_key(value)):
        return str(value.dtype).rpartition(".")[2] in INEXACT  # type: ignore[attr-defined]
    return type(value) in (float, complex)


def _have_same_numbers(stored: object, new: object) -> bool:
    first, second = _numbers(stored), _numbers(new)
    return len(first) == len(second) and all(map(_are_close, first, second))


def _are_close(*pair: Any) -> bool:
    arrays = [np.asarray(each) if type(each) in (float, complex) else each for each in pair]
    stored, new = map(in_double, arrays)
    tolerance = 1e-2 if any(dtype_of(each) in NARROW for each in arrays) else 1e-6
    floor = tolerance * abs(stored[np.isfinite(stored)]).max(initial=0)
    return stored.shape == new.shape and np.allclose(new, stored, tolerance, floor, equal_nan=True)


def _sources_of(value: object, sources: Sequence[Tensor]) -> set[Node]:
    """The nodes of those sources from which any number in the value was computed."""
    roots = [each._node for each in _numbers(value) if is_tracked(each)]
    ends = [each._node for each in sources if each._node is not None]
    parents = (x for node in backward.walk(roots, ends).nodes for x in node.parents)
    return set(ends).intersection([*roots, *parents])


def _own_copy(leaf: TreeLeaf) -> TreeLeaf:
    owner = adapter_of(leaf)
    if owner is None or owner.immutable or isinstance(leaf, np.generic):
        return as_value(leaf)
    return leaf.copy() if owner is NUMPY else owner.clone(leaf)

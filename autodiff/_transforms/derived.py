"""Gradients for the fields from which a dataclass's `__post_init__` derived other values.

A tree is rebuilt without its constructors, so a derived value would be cut off from the tracked
fields. A scratch instance is therefore constructed from them. The function still sees the
stored value, and that value's gradient also flows back through the new one.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from gradbridge.adapters._arrays import nodes, objects, trees
from gradbridge.adapters._arrays.dtypes import INEXACT, NARROW
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Tree, TreeLeaf
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._tensor import Operand, Tensor, is_tracked
from gradbridge.autodiff._transforms.numbers import in_double
from gradbridge.autodiff._writes.calls import as_value

Record = Any  # an instance of a dataclass

_REMEDY = (
    "Make it a functools.cached_property, or a field that is passed in. After a change to a field, "
    "build the object anew, as dataclasses.replace does."
)


def followed(
    structure: trees.Structure, leaves: Sequence[TreeLeaf], given: Sequence[TreeLeaf]
) -> Tree:
    """Build the tree of the tracked `leaves`, with each derived value connected to its fields.

    `given` has the caller's own leaves, for which `leaves` stand.
    """
    # An outer transformation reaches a derived value through the caller's own. It must not also
    # reach it through the new one, so what the caller's fields give is subtracted.
    outer: list[Tree] = []

    def note(part: trees.Structure, children: list[Tree]) -> Tree:
        outer.append(part.rebuilt(children))
        return outer[-1]

    if any(map(is_tracked, given)):
        structure.unflatten(given, note)
    originals = iter(outer)

    def build(part: trees.Structure, children: list[Tree]) -> Tree:
        node, original = part.rebuilt(children), next(originals, None)
        if names := _derived_names(node):
            _follow(node, names, original)
        return node

    return structure.unflatten(leaves, build)


def refreshed(tree: Tree) -> Tree:
    """The tree, in which each value that is derived from a tracked field has been computed anew."""

    def build(part: trees.Structure, children: list[Tree]) -> Tree:
        node = part.rebuilt(children)
        if (names := _derived_names(node)) and isinstance(new := _rerun(node, names), dict):
            for name, value in new.items():
                nodes.set_attribute(node, name, value)
        return node

    leaves, structure = trees.flatten(tree, opens_sparse=True)
    return structure.unflatten(leaves, build)


def _derived_names(node: object) -> list[str]:
    """The attributes that `__post_init__` may have set, if it could have read a tracked field."""
    if not hasattr(type(node), "__post_init__") or not dataclasses.is_dataclass(node):
        return []
    missing = dataclasses.MISSING
    passed = {
        each.name
        for each in dataclasses.fields(node)
        if each.init and each.default is missing and each.default_factory is missing
    }
    names = [name for name in nodes.attributes(node) if name not in passed]
    return names if names and _sources(node) else []


def _arguments(node: Record) -> dict[str, Any]:
    """The fields that `__init__` takes."""
    state = nodes.attributes(node)
    return {x.name: state[x.name] for x in dataclasses.fields(node) if x.init and x.name in state}


def _sources(node: Record) -> list[Tensor]:
    return list(
        filter(is_tracked, trees.flatten(_arguments(node), refused=None, opens_sparse=True)[0])
    )


def _rerun(node: Record, names: Sequence[str]) -> dict[str, Any] | Exception:
    """Those of the named values that `__post_init__` derives from tracked fields, or its error."""
    from gradbridge.autodiff._transforms.differentiable.transform import (
        differentiable,
    )  # slow to load

    cls, arguments = type(node), _arguments(node)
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
    state = nodes.attributes(scratch)
    return {
        name: state[name]
        for name in names
        if (tracked := list(filter(is_tracked, _numbers(state.get(name)))))
        and not _depend_on(tracked, list(filter(is_tracked, _numbers(arguments.get(name)))))
    }


def _follow(node: Record, names: Sequence[str], original: Record | None) -> None:
    """Connect the named attributes to the fields, or else make a gradient for them raise.

    `original` is the caller's own instance, if an outer transform tracks it.
    """
    state, new = nodes.attributes(node), _rerun(node, names)
    outer = _rerun(original, names) if original is not None and _sources(original) else {}
    for name in names:
        where = f"{type(node).__name__}.{name}"
        if isinstance(new, Exception):
            if name in _arguments(node):
                continue
            problem = f"{where} may come from __post_init__, which cannot run again ({new!r})"
        elif name not in new:
            continue
        elif _have_same_numbers(state[name], new[name]):
            counted = outer.get(name) if isinstance(outer, dict) else None
            nodes.set_attribute(node, name, _joined(state[name], new[name], counted))
            continue
        else:
            problem = f"{where} is not what __post_init__ derives from the fields as they are now"
        message = f"{problem}, so its gradient cannot reach the fields. {_REMEDY}"
        nodes.set_attribute(node, name, _cut_off(state[name], _sources(node), message))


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


def _attached(inputs: list[Tensor], pull: Callable[[Operand], list[Operand]]) -> Tensor:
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


def _depend_on(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    roots: list[Any] = [each._node for each in results]
    ends: list[Any] = [each._node for each in inputs]
    parents = (x for node in backward.walk(roots, ends).nodes for x in node.parents) if ends else ()
    return not set(ends).isdisjoint([*roots, *parents])


def _own_copy(leaf: TreeLeaf) -> TreeLeaf:
    owner = adapter_of(leaf)
    if owner is None or owner.immutable or isinstance(leaf, np.generic):
        return as_value(leaf)
    return leaf.copy() if owner is NUMPY else owner.clone(leaf)

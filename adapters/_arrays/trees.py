"""Trees: an array, or any nesting of tuples, lists and dicts. Other objects are leaves."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import optree

from gradbridge.adapters._contract.errors import BridgeError, BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.types import Tree

Structure = Any  # optree.PyTreeSpec, whose generic trees no annotation of ours could satisfy

_NAMESPACE = "gradbridge"
_CONTAINERS = (dict, list, tuple)


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    """The leaves, None among them, and the structure whose `unflatten` puts leaves back."""
    try:
        while True:
            leaves, structure = optree.tree_flatten(tree, none_is_leaf=True, namespace=_NAMESPACE)
            unopened = {type(x) for x in leaves if isinstance(x, _CONTAINERS) and _holds_arrays(x)}
            if not unopened:
                return leaves, structure
            for subclass in unopened:
                _learn(subclass)
    except RecursionError:
        raise BridgeValueError(
            f"The tree contains itself, or is nested over {optree.MAX_RECURSION_DEPTH} levels "
            "deep. Pass its arrays in a flatter list or dict."
        ) from None


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """The same tree over `function`'s results. An error says which leaf it is about."""
    if not isinstance(tree, Iterable) or hasattr(tree, "__dlpack__"):
        return function(tree)
    leaves, structure = flatten(tree)
    results = []
    try:
        for leaf in leaves:
            results.append(function(leaf))
    except BridgeError as error:
        if path := "".join(f"[{key!r}]" for key in structure.paths()[len(results)]):
            error.args = (f"At {path}: {error}",)
        raise
    return structure.unflatten(results)


def _holds_arrays(container: Any) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return any(
        _holds_arrays(item) if isinstance(item, _CONTAINERS) else hasattr(type(item), "dtype")
        for item in items
    )


def _learn(subclass: type) -> None:
    """Have optree open a subclass of a container, which it would take for a leaf."""

    def take_apart(container: Any) -> tuple[Any, ...]:
        if isinstance(container, dict):
            return tuple(container.values()), tuple(container), tuple(container)
        return tuple(container), None

    def rebuild(keys: Any, items: Any) -> Any:
        try:
            rebuilt = subclass(items if keys is None else dict(zip(keys, items, strict=True)))
        except TypeError:
            rebuilt = None
        if rebuilt is None or len(rebuilt) != len(items):
            raise BridgeTypeError(
                f"A {subclass.__name__} cannot be rebuilt from its items. "
                "Pass a plain dict, list or tuple."
            )
        return rebuilt

    with contextlib.suppress(ValueError):  # another thread got there first
        optree.register_pytree_node(subclass, take_apart, rebuild, namespace=_NAMESPACE)

"""Finding the trainable leaves in a tree, both the tape's and torch's."""

import inspect
from collections.abc import ItemsView, Iterator, Mapping, ValuesView

from gradbridge.adapters._arrays import nodes, trees
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf
from gradbridge.autodiff._engine.graph import Leaf
from gradbridge.autodiff._tensor import SCALARS, Tensor


def trainable_leaves(tree: Tree, caller: str) -> list[Leaf | Array]:
    """Each leaf that takes a gradient, once: a `Leaf` of the tape, or a library's own array."""
    found = {id(leaf): leaf for leaf in _visit(tree, caller)}
    if not found:
        raise BridgeValueError(
            f"{caller} found no leaf that takes a gradient. Pass the parameters, not their "
            "gradients."
        )
    return list(found.values())


def _visit(tree: Tree, caller: str) -> Iterator[Leaf | Array]:
    for item in trees.flatten(tree, refused=None, opens_objects=False)[0]:
        if type(item) is Tensor:
            if type(item._node) is Leaf:
                yield item._node
            elif item._node is not None:
                raise _not_a_leaf("a Tensor that was computed from others", caller)
        elif (adapter := registry.adapter_of(item)) is not None:
            if adapter.autograd is None:
                raise _not_a_leaf(f"a plain {adapter.name} array", caller)
            if not adapter.autograd.is_leaf(item):
                raise _not_a_leaf(f"a {adapter.name} array that was computed from others", caller)
            if adapter.autograd.takes_gradient(item):
                yield item
        elif isinstance(item, Mapping):
            yield from _visit(list(item.values()), caller)
        elif nodes.is_node(item) and not isinstance(item, list | tuple):
            # A model holds constants and settings beside its parameters, so those are no error.
            inside = trees.flatten(item)[0]
            yield from _visit([each for each in inside if _may_be_trained(each)], caller)
        elif isinstance(item, Iterator):
            yield from _visit(_items_of(item, caller), caller)
        elif isinstance(item, ValuesView | ItemsView | list | tuple):
            yield from _visit(list(item), caller)
        elif type(item) not in SCALARS and not isinstance(item, str):
            raise _not_a_leaf(f"a {type(item).__name__}", caller)


def _may_be_trained(leaf: TreeLeaf) -> bool:
    """Whether this can have a `.grad`, or is a module, which must not be skipped in silence."""
    owner = registry.adapter_of(leaf)
    if owner is not None:
        return owner.autograd is not None
    return type(leaf) is Tensor or hasattr(type(leaf), "parameters")


def _items_of(iterator: Iterator[Tree], caller: str) -> list[Tree]:
    """The iterator's items. One that an earlier step used up would silently skip its leaves."""
    # A new generator may be empty for a good reason: a module without parameters.
    unstarted = (
        inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == "GEN_CREATED"
    )
    if not (items := list(iterator)) and not unstarted:
        raise BridgeValueError(
            f"{caller} was given an empty iterator. One such as model.parameters() serves only "
            "once, so make it anew at each step, or keep list(model.parameters())."
        )
    return items


def _not_a_leaf(found: str, caller: str) -> BridgeTypeError:
    return BridgeTypeError(
        f"{caller} works on the .grad of leaves, but was given {found}, which has none. Pass "
        "Tensors made by gb.tensor and torch parameters, such as [weights, model.parameters()]."
    )
